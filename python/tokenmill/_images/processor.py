"""What the families' ways from an image to the tower's input share."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from tokenmill import _core
from tokenmill._images.layout import Grid, Layout, Placeholder, Run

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


class Colours(NamedTuple):
    """By channel. The tower reads byte * scale + shift."""

    scale: list[float]
    shift: list[float]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Colours:
        mean, deviation = (settings[name] for name in ("image_mean", "image_std"))
        mean, deviation = (mean, deviation) if settings["do_normalize"] else (0, 1)
        factor = settings["rescale_factor"] if settings["do_rescale"] else 1
        return cls(
            (np.full(3, factor) / deviation).tolist(), (-np.ones(3) * mean / deviation).tolist()
        )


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
        self.patch = source.tower["patch_side"]
        self.merge = source.tower["merge"]
        self.settings = settings = {**_USUAL, **self.defaults, **stated(source.image)}
        for name, value in adjusted.items():
            if name not in self.adjustable and value != settings.get(name):
                takes = ", ".join(self.adjustable) or "nothing"
                raise ValueError(f"mm_processor_kwargs takes {takes} here, and not {name!r:.100}")
        self.adjusted = adjusted
        if not settings["do_resize"]:
            raise ValueError("the image processor's do_resize: false is not supported")
        self.resample = Image.Resampling(settings["resample"])
        self.colours = Colours.of(settings)

    @abc.abstractmethod
    def extent(self, size: Size) -> Grid: ...

    @abc.abstractmethod
    def layout(self, extent: Grid) -> Layout: ...

    @abc.abstractmethod
    def scaled(self, image: Image.Image) -> list[Any]:
        """For each run of its layout, what `content` takes: an RGB image of the grid's size."""

    def content(self, scaled: Any, run: Run, digest: bytes = b"") -> _core.SegmentContent:
        return pixel_content([scaled], self.colours, run, digest)

    def content_bytes(self, run: Run) -> int:
        return 3 * math.prod(run.grid) * self.patch**2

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
        return image if image.size == size else image.resize(size, self.resample)


def pixel_content(
    pictures: Iterable[Image.Image], colours: Colours, run: Run, digest: bytes
) -> _core.SegmentContent:
    return _core.SegmentContent.of_pixels(
        [one.tobytes() for one in pictures], *colours, run.grid, run.frame_step, digest
    )


def stated(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def tiles_of(image: Image.Image, size: Size) -> list[Image.Image]:
    """Row by row. Those at the edges may be smaller."""
    return [
        image.crop((x, y, min(x + size[0], image.width), min(y + size[1], image.height)))
        for y in range(0, image.height, size[1])
        for x in range(0, image.width, size[0])
    ]


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be a bool, not {value!r:.100}")
    return value


def whole(name: str, value: Any, most: int) -> int:
    if type(value) is not int or not 0 < value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most}, not {value!r:.100}")
    return value


def positive(name: str, value: Any, most: float = 2**40) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= most:
        raise ValueError(f"{name} must be above 0 and at most {most}, not {value!r:.100}")
    return value
