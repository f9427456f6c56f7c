"""Nemotron's images. They are resized in floating point, so they reach the engine as patches."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tokenmill import _core
from tokenmill._images.layout import Grid, Layout, Run
from tokenmill._images.processor import (
    CLIP_COLOURS,
    Processor,
    Size,
    Source,
    flag,
    positive,
    stated,
    whole,
)

Planes: TypeAlias = NDArray[np.float32]  # [3, height, width], from about 0 to 255


class _Radio(Processor):
    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source._replace(image=_settings(source)), adjusted)

    @classmethod
    def ids_in(cls, config: Mapping[str, Any]) -> dict[str, int]:
        token = config.get("image_token_id") or config.get("img_context_token_id")
        if token is None:
            raise ValueError("config.json lacks image_token_id, so this model takes only text")
        return {"image": token}

    def content(self, scaled: Planes, run: Run, digest: bytes = b"") -> _core.SegmentContent:
        return _core.SegmentContent("patches", self.patches(scaled), run.grid, 1, digest)

    def content_bytes(self, run: Run) -> int:
        return 4 * super().content_bytes(run)

    def patches(self, planes: Planes) -> NDArray[np.float32]:
        """[rows, columns, 3, patch, patch]"""
        cut = planes.reshape(3, -1, self.patch, planes.shape[2] // self.patch, self.patch)
        scale, shift = np.array(self.colours, np.float32)[..., None, None]
        values: NDArray[np.float32] = np.multiply(cut.transpose(1, 3, 0, 2, 4), scale, order="C")
        values += shift
        return values

    def _planes(self, image: Image.Image, size: Size) -> Planes:
        return np.stack([np.asarray(self.resized(one.convert("F"), size)) for one in image.split()])

    def _run(self, rows: int, columns: int) -> Run:
        return Run(self.ids["image"], rows * columns // self.merge**2, (1, rows, columns))


class RadioWhole(_Radio):
    """It keeps its proportions, between two numbers of patches."""

    defaults: ClassVar = CLIP_COLOURS | {
        "min_num_patches": 1024,
        "max_num_patches": 13312,
        "max_model_len": 16384,
    }
    adjustable = ("min_num_patches", "max_num_patches")

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        settings = {**self.settings, **adjusted}
        square = self.merge**2
        self._least = positive("min_num_patches", settings["min_num_patches"])
        most = positive("max_num_patches", settings["max_num_patches"] or 2**40)
        most = max(min((settings["max_model_len"] - 4) * square, most), self._least)
        self._most = min(most, self.tower["max_tokens"] * square)

    def extent(self, size: Size) -> Grid:
        columns, rows = (round(length / self.patch + 0.5) for length in size)
        factor = min(math.sqrt(self._most / (rows * columns)), 1)
        rows, columns = (max(math.floor(factor * side), 1) for side in (rows, columns))
        if rows * columns < self._least < self._most:
            factor = math.sqrt(self._least / (rows * columns))
            rows, columns = (math.ceil(factor * side) for side in (rows, columns))
        rows = self._merged(rows, columns)
        return 1, rows, self._merged(columns, rows)

    def _merged(self, side: int, other: int) -> int:
        """A multiple of the merge: the next if that fits, or else the last."""
        above = side + -side % self.merge
        fits = above * other <= self._most
        return int(above if fits else max(side - side % self.merge, self.merge))

    def layout(self, extent: Grid) -> Layout:
        return ["<img>", self._run(*extent[1:]), "</img>"]

    def scaled(self, image: Image.Image) -> list[Planes]:
        _, rows, columns = self.extent(image.size)
        return [self._planes(image, (columns * self.patch, rows * self.patch))]


class RadioTiles(_Radio):
    """Nano V2 VL: square tiles in about its proportions, and then the whole image."""

    defaults: ClassVar = CLIP_COLOURS | {
        "image_size": 512,
        "max_num_tiles": 12,
        "use_thumbnail": True,
    }
    adjustable = ("max_num_tiles", "use_thumbnail")

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        settings = {**self.settings, **adjusted}
        self._side: int = settings["image_size"]
        self._most = whole("max_num_tiles", settings["max_num_tiles"], 256)
        self._thumbnail = flag("use_thumbnail", settings["use_thumbnail"])

    def extent(self, size: Size) -> Grid:
        """Of grids with the nearest proportions, the largest that the image would half fill."""

        def rank(grid: Grid) -> tuple[float, float]:
            tiles = math.prod(grid)
            fills = 2 * math.prod(size) > tiles * self._side**2
            return abs(size[0] / size[1] - grid[2] / grid[1]), -tiles if fills else tiles

        sides = range(1, self._most + 1)
        return min(((1, y, x) for y in sides for x in sides[: self._most // y]), key=rank)

    def layout(self, extent: Grid) -> Layout:
        tiles, side = math.prod(extent), self._side // self.patch
        runs = [self._run(side, side)] * (tiles + (self._thumbnail and tiles > 1))
        return ["<img>", *runs, "</img>"]

    def scaled(self, image: Image.Image) -> list[Planes]:
        side, (_, rows, columns) = self._side, self.extent(image.size)
        planes = self._planes(image, (columns * side, rows * side))
        tiles = [one for row in np.split(planes, rows, 1) for one in np.split(row, columns, 2)]
        if self._thumbnail and len(tiles) > 1:
            tiles.append(self._planes(image, (side, side)))
        return tiles


def radio_processor(source: Source) -> type[Processor]:
    is_nvidias = source.config["model_type"] != "nemotron_h_omni"
    return RadioTiles if is_nvidias and "min_num_patches" not in _settings(source) else RadioWhole


def _settings(source: Source) -> dict[str, Any]:
    """NVIDIA's checkpoints state them in config.json too, or only there."""
    config, vision = source.config, source.config.get("vision_config") or {}
    bounds = {**(vision.get("args") or {}), **vision}
    settings = {name: bounds.get(name) for name in RadioWhole.adjustable}
    settings |= {
        "image_size": config.get("force_image_size"),
        "use_thumbnail": config.get("use_thumbnail"),
    }
    for one in (config, source.image):
        settings |= stated({f"image_{name}": one.get(f"norm_{name}") for name in ("mean", "std")})
    return stated(settings) | stated(source.image)
