"""Families whose towers read squares of one size."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from tokenmill._images.layout import Grid, Layout, Placeholder, Run
from tokenmill._images.processor import CLIP_COLOURS, Floats, Processor, Size, Source, positive

_MAX_PADDED_SIDE = 8192


class _Squares(Processor):
    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        side = self.tower["side"]
        self.patch = math.isqrt(self.tower["patch_values"] // 3)
        self.side: int = source.config.get("vision_config", {}).get("image_size", side * self.patch)
        tokens = (side // self.tower["merge"]) ** 2
        self.run = Run(self.ids["image"], tokens, (1, side, side))

    def extent(self, size: Size) -> Grid:
        return self.only_extent()

    def only_extent(self) -> Grid:
        return self.run.grid

    def square_patches(self, image: Image.Image) -> Floats:
        if image.size != (self.side, self.side):
            raise ValueError(
                f"the image processor's settings give {image.width} x {image.height} pixels, and "
                f"the tower reads {self.side} x {self.side}"
            )
        return self.raster_patches(image, self.patch).reshape(-1, self.tower["patch_values"])


class Llava(_Squares):
    """Scaled, and cut to its centre."""

    defaults: ClassVar = {**CLIP_COLOURS, "do_center_crop": True}
    tokens: ClassVar = {"image": 32000}

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        self._kind = self.settings.get("image_processor_type", "")

    def layout(self, extent: Grid) -> Layout:
        return [self.run]

    def patches(self, image: Image.Image) -> list[Floats]:
        if self._kind.startswith("Llava") and self.settings.get("do_pad"):
            image = self._padded(image)
        image = self.resized(image, self._scaled_size(*image.size))
        if self.settings["do_center_crop"]:
            left, top = ((length - self.side) // 2 for length in image.size)
            image = image.crop((left, top, left + self.side, top + self.side))
        return [self.square_patches(image)]

    def _scaled_size(self, width: int, height: int) -> Size:
        size = self.settings.get("size", self.side)
        if isinstance(size, Mapping) and "height" in size:
            return size["width"], size["height"]
        short = size["shortest_edge"] if isinstance(size, Mapping) else size
        long = int(short * max(width, height) / min(width, height))
        return (short, long) if width <= height else (long, short)

    def _padded(self, image: Image.Image) -> Image.Image:
        if (side := max(image.size)) > _MAX_PADDED_SIDE:
            raise ValueError(f"this model takes sides of at most {_MAX_PADDED_SIDE} pixels")
        colour = tuple(int(mean * 255) for mean in self.settings["image_mean"])
        square = Image.new("RGB", (side, side), colour)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square


class Gemma3(_Squares):
    """Squashed to a square."""

    defaults: ClassVar = {"resample": Image.Resampling.BILINEAR, "do_pan_and_scan": False}
    tokens: ClassVar = {"image": 262144, "boi": 255999, "eoi": 256000}

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        if self.settings["do_pan_and_scan"]:
            raise ValueError("the image processor's do_pan_and_scan is not supported")

    @staticmethod
    def placeholders_of(ids: Mapping[str, int]) -> dict[str, Placeholder]:
        return {"image": Placeholder(ids["boi"])}

    def layout(self, extent: Grid) -> Layout:
        return ["\n\n", self.ids["boi"], self.run, self.ids["eoi"], "\n\n"]

    def patches(self, image: Image.Image) -> list[Floats]:
        return [self.square_patches(self.resized(image, (self.side, self.side)))]


class SmolVlm(_Squares):
    """Tiles row by row, and then the whole image. An extent without rows is the whole alone."""

    defaults: ClassVar = {"resample": Image.Resampling.LANCZOS, "do_image_splitting": True}
    adjustable = ("do_image_splitting", "size")
    tokens: ClassVar = {"image": 128257}

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        settings = {"size": {"longest_edge": 4 * self.side}, **self.settings, **adjusted}
        size, self._splits = settings["size"], settings["do_image_splitting"]
        if not (isinstance(size, Mapping) and set(size) == {"longest_edge"}):
            raise ValueError(f"size must be {{'longest_edge': pixels}}, not {size!r:.100}")
        if not isinstance(self._splits, bool):
            raise ValueError(f"do_image_splitting must be a bool, not {self._splits!r:.100}")
        self._longest = math.ceil(positive("size's longest_edge", size["longest_edge"], 4096))

    def extent(self, size: Size) -> Grid:
        columns, rows = (length // self.side for length in self._sizes(size)[1])
        return (1, rows, columns) if rows * columns > 1 else self.only_extent()

    def only_extent(self) -> Grid:
        return 1, 0, 0

    def layout(self, extent: Grid) -> Layout:
        _, rows, columns = extent
        edge = "<fake_token_around_image>"
        layout: Layout = []
        line_end = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                layout += [f"{line_end}{edge}<row_{row}_col_{column}>", self.run]
                line_end = "\n" * (column == columns)
        return [*layout, f"{line_end * 2}{edge}<global-img>", self.run, edge]

    def patches(self, image: Image.Image) -> list[Floats]:
        side, (_, rows, columns) = self.side, self.extent(image.size)
        for size in self._sizes(image.size):
            image = self.resized(image, size)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return list(map(self.square_patches, [*tiles, self.resized(image, (side, side))]))

    def _sizes(self, size: Size) -> tuple[Size, Size]:
        """With the longest edge as set, and then in whole tiles."""
        width, height = self._with_longest(size, self._longest)
        if size[0] >= size[1]:
            first = width, max(height + height % 2, 1)
        else:
            first = max(width + width % 2, 1), height
        if not self._splits:
            return first, (self.side, self.side)
        second = self._with_longest(first, self._whole_tiles(max(first)))
        return first, (self._whole_tiles(second[0]), self._whole_tiles(second[1]))

    def _whole_tiles(self, length: int) -> int:
        return max(math.ceil(length / self.side), 1) * self.side

    @staticmethod
    def _with_longest(size: Size, length: int) -> Size:
        ratio = size[0] / size[1]
        return (length, int(length / ratio)) if ratio >= 1 else (int(length * ratio), length)
