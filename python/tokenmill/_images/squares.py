"""Families whose towers read squares of one size."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from tokenmill._images.layout import Grid, Layout, Placeholder, Run
from tokenmill._images.processor import (
    CLIP_COLOURS,
    Processor,
    Size,
    Source,
    flag,
    positive,
    stated,
    tiles_of,
    whole,
)

_MAX_PADDED_SIDE = 8192


class _Squares(Processor):
    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        side = self.tower["side"]
        self.side: int = source.config.get("vision_config", {}).get("image_size", side * self.patch)
        tokens = (side // self.tower["merge"]) ** 2
        self.run = Run(self.ids["image"], tokens, (1, side, side))

    def extent(self, size: Size) -> Grid:
        return self.only_extent()

    def only_extent(self) -> Grid:
        return self.run.grid

    def in_whole_patches(self, image: Image.Image) -> Image.Image:
        if image.size != (self.side, self.side):
            raise ValueError(
                f"the image processor's settings give {image.width} x {image.height} pixels, and "
                f"the tower reads {self.side} x {self.side}"
            )
        side = self.tower["side"] * self.patch
        return image if side == self.side else image.crop((0, 0, side, side))


class Llava(_Squares):
    """Scaled, and cut to its centre."""

    defaults: ClassVar = {**CLIP_COLOURS, "do_center_crop": True}
    tokens: ClassVar = {"image": 32000}

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        self._kind = self.settings.get("image_processor_type", "")

    def layout(self, extent: Grid) -> Layout:
        return [self.run]

    def scaled(self, image: Image.Image) -> list[Image.Image]:
        if self._kind.startswith("Llava") and self.settings.get("do_pad"):
            image = self._padded(image)
        image = self.resized(image, self._scaled_size(*image.size))
        if self.settings["do_center_crop"]:
            left, top = ((length - self.side) // 2 for length in image.size)
            image = image.crop((left, top, left + self.side, top + self.side))
        return [self.in_whole_patches(image)]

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
    """Squashed to a square. With pan and scan, the extent counts a row or a column of crops."""

    _PAN_AND_SCAN: ClassVar = {
        "do_pan_and_scan": False,
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    defaults: ClassVar = {"resample": Image.Resampling.BILINEAR, **_PAN_AND_SCAN}
    adjustable = tuple(_PAN_AND_SCAN)
    tokens: ClassVar = {"image": 262144, "boi": 255999, "eoi": 256000}

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        pans, crop, crops, ratio = (
            (name, {**self.settings, **stated(adjusted)}[name]) for name in self.adjustable
        )
        self._pans, self._least_crop = flag(*pans), positive(*crop)
        self._most_crops, self._least_ratio = whole(*crops, 256), positive(*ratio)

    @staticmethod
    def placeholders_of(ids: Mapping[str, int]) -> dict[str, Placeholder]:
        return {"image": Placeholder(ids["boi"])}

    def extent(self, size: Size) -> Grid:
        short, long = sorted(size)
        if not self._pans or long / short < self._least_ratio:
            return self.only_extent()
        crops = min(math.floor(long / short + 0.5), math.floor(long / self._least_crop))
        crops = min(max(crops, 2), self._most_crops)
        length = math.ceil(long / crops)
        if min(short, length) < self._least_crop:
            return self.only_extent()
        if (crops - 1) * length >= long:
            raise ValueError(f"it is too small for {crops} crops: raise pan_and_scan_min_crop_size")
        return (1, 1, crops) if size[0] >= size[1] else (1, crops, 1)

    def layout(self, extent: Grid) -> Layout:
        square: Layout = [self.ids["boi"], self.run, self.ids["eoi"]]
        if not (crops := self._crops(extent)):
            return ["\n\n", *square, "\n\n"]
        layout: Layout = ["Here is the original image \n\n", *square]
        for words in [" and here are some crops to help you see better "] + [" "] * (crops - 1):
            layout += [f"\n\n{words}\n\n", *square]
        return [*layout, "\n\n"]

    def scaled(self, image: Image.Image) -> list[Image.Image]:
        _, rows, columns = extent = self.extent(image.size)
        crop = math.ceil(image.width / columns), math.ceil(image.height / rows)
        parts = [image, *(tiles_of(image, crop) if self._crops(extent) else ())]
        return [self.in_whole_patches(self.resized(one, (self.side, self.side))) for one in parts]

    def _crops(self, extent: Grid) -> int:
        return math.prod(extent) if min(extent[1:]) == 1 else 0


class SmolVlm(_Squares):
    """Tiles row by row, and then the whole image. An extent without rows is the whole alone."""

    defaults: ClassVar = {"resample": Image.Resampling.LANCZOS, "do_image_splitting": True}
    adjustable = ("do_image_splitting", "size")
    tokens: ClassVar = {"image": 128257}

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        settings = {"size": {"longest_edge": 4 * self.side}, **self.settings, **adjusted}
        size = settings["size"]
        if not (isinstance(size, Mapping) and set(size) == {"longest_edge"}):
            raise ValueError(f"size must be {{'longest_edge': pixels}}, not {size!r:.100}")
        self._splits = flag("do_image_splitting", settings["do_image_splitting"])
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

    def scaled(self, image: Image.Image) -> list[Image.Image]:
        square, (_, rows, _) = (self.side, self.side), self.extent(image.size)
        for size in self._sizes(image.size):
            image = self.resized(image, size)
        parts = [*(tiles_of(image, square) if rows else ()), self.resized(image, square)]
        return list(map(self.in_whole_patches, parts))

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
