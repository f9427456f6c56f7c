"""Nemotron's images, which keep their proportions between two numbers of patches."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from tokenmill._images.layout import Grid, Layout, Run
from tokenmill._images.processor import CLIP_COLOURS, Floats, Processor, Size, Source, positive


class Radio(Processor):
    defaults: ClassVar = CLIP_COLOURS | {
        "min_num_patches": 1024,
        "max_num_patches": 13312,
        "max_model_len": 16384,
    }
    adjustable = ("min_num_patches", "max_num_patches")

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        older = {f"image_{name}": source.image.get(f"norm_{name}") for name in ("mean", "std")}
        super().__init__(source._replace(image={**older, **source.image}), adjusted)
        settings = {**self.settings, **adjusted}
        self._patch = math.isqrt(self.tower["patch_values"] // 3)
        self._merge = self.tower["merge"]
        square = self._merge**2
        self._least = positive("min_num_patches", settings["min_num_patches"])
        stated = positive("max_num_patches", settings["max_num_patches"] or 2**40)
        most = max(min((settings["max_model_len"] - 4) * square, stated), self._least)
        self._most = min(most, self.tower["max_tokens"] * square)

    @classmethod
    def ids_in(cls, config: Mapping[str, Any]) -> dict[str, int]:
        token = config.get("image_token_id") or config.get("img_context_token_id")
        if token is None:
            raise ValueError("config.json lacks image_token_id, so this model takes only text")
        return {"image": token}

    def extent(self, size: Size) -> Grid:
        columns, rows = (round(length / self._patch + 0.5) for length in size)
        factor = min(math.sqrt(self._most / (rows * columns)), 1)
        rows, columns = (max(math.floor(factor * side), 1) for side in (rows, columns))
        if rows * columns < self._least < self._most:
            factor = math.sqrt(self._least / (rows * columns))
            rows, columns = (math.ceil(factor * side) for side in (rows, columns))
        rows = self._merged(rows, columns)
        return 1, rows, self._merged(columns, rows)

    def _merged(self, side: int, other: int) -> int:
        """A multiple of the merge: the next if that fits, or else the last."""
        above = side + -side % self._merge
        fits = above * other <= self._most
        return int(above if fits else max(side - side % self._merge, self._merge))

    def layout(self, extent: Grid) -> Layout:
        run = Run(self.ids["image"], math.prod(extent) // self._merge**2, extent)
        return ["<img>", run, "</img>"]

    def patches(self, image: Image.Image) -> list[Floats]:
        """It is resized in floating point, so nothing is rounded or clipped."""
        _, rows, columns = self.extent(image.size)
        patch = self._patch
        size = columns * patch, rows * patch
        planes = np.stack(
            [np.asarray(self.resized(one.convert("F"), size)) for one in image.split()]
        )
        cut = planes.reshape(3, rows, patch, columns, patch).transpose(1, 3, 0, 2, 4)
        return [self.normalised(cut.reshape(rows * columns, 3, -1))]
