"""What the families' ways from pixels to patches share."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tokenmill._images.layout import Grid, Layout, Placeholder

Floats: TypeAlias = NDArray[np.float32]
Size: TypeAlias = tuple[int, int]  # width, height
CLIP_COLOURS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_USUAL = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
    "resample": Image.Resampling.BICUBIC,
}


class Source(NamedTuple):
    """What the checkpoint and the engine say."""

    config: Mapping[str, Any]  # config.json
    image: Mapping[str, Any]  # the image processor's settings
    video: Mapping[str, Any]  # the video processor's
    tower: Mapping[str, int]  # TowerInfo


class Processor(abc.ABC):
    """Never changed, so that any thread may use it.

    An image's extent is its grid: of patches, or of tiles where the family cuts it up.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}  # of the settings, as in transformers
    adjustable: ClassVar[Sequence[str]] = ()  # by mm_processor_kwargs
    tokens: ClassVar[Mapping[str, int]]  # ids by name, unless config.json has them

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        self.source = source
        self.tower = source.tower
        self.ids = self.ids_in(source.config)
        self.placeholders = self.placeholders_of(self.ids)  # by modality
        stated = {name: value for name, value in source.image.items() if value is not None}
        self.settings = settings = {**_USUAL, **self.defaults, **stated}
        for name, value in adjusted.items():
            if name not in self.adjustable and value != settings.get(name):
                takes = ", ".join(self.adjustable) or "nothing"
                raise ValueError(f"mm_processor_kwargs takes {takes} here, and not {name!r:.100}")
        self.adjusted = adjusted
        if not settings["do_resize"]:
            raise ValueError("the image processor's do_resize: false is not supported")
        self._resample = Image.Resampling(settings["resample"])
        mean, deviation = (settings[name] for name in ("image_mean", "image_std"))
        mean, deviation = (mean, deviation) if settings["do_normalize"] else (0, 1)
        factor = settings["rescale_factor"] if settings["do_rescale"] else 1
        self._scale = (np.full(3, factor) / deviation).astype(np.float32)
        self._shift = (-np.ones(3) * mean / deviation).astype(np.float32)

    @abc.abstractmethod
    def extent(self, size: Size) -> Grid: ...

    @abc.abstractmethod
    def layout(self, extent: Grid) -> Layout: ...

    @abc.abstractmethod
    def patches(self, image: Image.Image) -> list[Floats]:
        """For each run of its layout, [patches, values]."""

    def only_extent(self) -> Grid | None:
        """That of ready features which come without one."""
        return None

    @classmethod
    def ids_in(cls, config: Mapping[str, Any]) -> dict[str, int]:
        """Their keys have either of two endings."""
        return {
            name: config.get(f"{name}_token_id", config.get(f"{name}_token_index", usual))
            for name, usual in cls.tokens.items()
        }

    @staticmethod
    def placeholders_of(ids: Mapping[str, int]) -> dict[str, Placeholder]:
        return {"image": Placeholder(ids["image"])}

    def resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image if image.size == size else image.resize(size, self._resample)

    def normalised(self, planes: NDArray[np.uint8]) -> Floats:
        """[patches, channel, values], from and to."""
        values: Floats = np.ascontiguousarray(planes) * self._scale[:, None]
        values += self._shift[:, None]
        return values

    def raster_patches(self, image: Image.Image, patch: int) -> Floats:
        """[patches row by row, channel, y * x]"""
        rows, columns = image.height // patch, image.width // patch
        pixels = np.asarray(image)[: rows * patch, : columns * patch]
        cut = pixels.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
        return self.normalised(cut.reshape(rows * columns, 3, -1))


def positive(name: str, value: Any, most: float = 2**40) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= most:
        raise ValueError(f"{name} must be above 0 and at most {most}, not {value!r:.100}")
    return value
