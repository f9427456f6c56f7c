"""Gemma 4's images, which keep their proportions within a budget of tokens."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from tokenmill._images.layout import Grid, Layout, Run
from tokenmill._images.processor import Colours, Processor, Size, Source

_BUDGETS = (70, 140, 280, 560, 1120)


class Gemma4(Processor):
    defaults: ClassVar = {"do_normalize": False, "max_soft_tokens": 280}
    adjustable = ("max_soft_tokens",)
    tokens: ClassVar = {"image": 258880, "boi": 255999, "eoi": 258882}

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        budget = {**self.settings, **adjusted}["max_soft_tokens"]
        if budget not in _BUDGETS:
            raise ValueError(f"max_soft_tokens must be one of {_BUDGETS}, not {budget!r:.100}")
        self._budget = min(int(budget), self.tower["max_tokens"])
        scale, shift = self.colours  # The tower reads 2x - 1.
        self.colours = Colours([2 * one for one in scale], [2 * one - 1 for one in shift])

    def extent(self, size: Size) -> Grid:
        unit = self.patch * self.merge
        factor = math.sqrt(self._budget * unit**2 / math.prod(size))
        columns, rows = (math.floor(factor * length / unit) for length in size)
        if not (rows and columns):
            long = min(max(size) // min(size), self._budget)
            columns, rows = (long, 1) if size[0] > size[1] else (1, long)
        return 1, rows * self.merge, columns * self.merge

    def layout(self, extent: Grid) -> Layout:
        run = Run(self.ids["image"], math.prod(extent) // self.merge**2, extent)
        return [self.ids["boi"], run, self.ids["eoi"]]

    def scaled(self, image: Image.Image) -> list[Image.Image]:
        _, rows, columns = self.extent(image.size)
        return [self.resized(image, (columns * self.patch, rows * self.patch))]
