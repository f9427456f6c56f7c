"""Qwen's images and videos, which keep their proportions."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from PIL import Image

from tokenmill import _core
from tokenmill._images.layout import Grid, Layout, Placeholder, Run
from tokenmill._images.processor import (
    CLIP_COLOURS,
    Colours,
    Processor,
    Size,
    Source,
    flag,
    pixel_content,
    positive,
    stated,
)

_FPS = 2  # at which Qwen samples a video


class Qwen2(Processor):
    """Qwen2-VL and Qwen2.5-VL: a video is one run, and its time is in the positions."""

    defaults: ClassVar = CLIP_COLOURS
    adjustable = ("min_pixels", "max_pixels", "size", "fps", "cap_pixels_per_frame")
    tokens: ClassVar = {
        "vision_start": 151652,
        "vision_end": 151653,
        "image": 151655,
        "video": 151656,
    }
    _video_areas = (128 * 28 * 28, 768 * 28 * 28)
    _video_tokens = 128000  # under cap_pixels_per_frame

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        self._vision = source.config.get("vision_config", {})
        self._depth = self.tower["patch_depth"]  # frames in a patch
        self._unit = self.patch * self.merge  # a token's side
        self._areas = _areas((56 * 56, 1280 * 28 * 28), source.image, adjusted)
        self._video_areas = _areas(self._video_areas, source.video or source.image, adjusted)
        self._fps = positive("fps", adjusted.get("fps", _FPS))
        video = {**self.settings, **stated(source.video), **adjusted}
        self._video_colours = Colours.of(video)
        self._video_resample = Image.Resampling(video["resample"])
        self._caps = flag("cap_pixels_per_frame", video.get("cap_pixels_per_frame", False))
        self._video_tokens = video.get("max_video_tokens", self._video_tokens)

    @staticmethod
    def placeholders_of(ids: Mapping[str, int]) -> dict[str, Placeholder]:
        frame = (ids["vision_start"],), (ids["vision_end"],)
        return {modality: Placeholder(ids[modality], *frame) for modality in ("image", "video")}

    def extent(self, size: Size) -> Grid:
        width, height = self._fitted(size, *self._areas)
        return 1, height // self.patch, width // self.patch

    def layout(self, extent: Grid) -> Layout:
        return [self._run("image", extent)]

    def scaled(self, image: Image.Image) -> list[Image.Image]:
        return [self.resized(image, self._fitted(image.size, *self._areas))]

    def video_size(self, size: Size, frames: int) -> Size:
        least, most = self._video_areas
        if self._caps:
            share = int(self._video_tokens * self._unit**2 * 0.9) * self._depth // frames
            most = max(min(most, share), int(least * 1.05))
        return self._fitted(size, least, most, slices=math.ceil(frames / self._depth))

    def scaled_frame(self, frame: Image.Image, size: Size) -> Image.Image:
        return frame.resize(size, self._video_resample)

    def video_layout(self, size: Size, frames: int, metadata: Mapping[str, Any]) -> Layout:
        """Of frames that have their `video_size`."""
        rate = positive("a video's fps", metadata.get("fps") or self._fps)
        if total := metadata.get("total_num_frames"):
            rate = frames / positive("a video's total_num_frames", total) * rate
        per_second = self._vision.get("tokens_per_second", 4)
        is_timed = self.source.config["model_type"] == "qwen2_5_vl"
        step = per_second * self._depth / rate if is_timed else 1
        grid = math.ceil(frames / self._depth), size[1] // self.patch, size[0] // self.patch
        return [self._run("video", grid)._replace(frame_step=step)]

    def video_content(
        self, frames: Iterator[Image.Image], run: Run, digest: bytes
    ) -> _core.SegmentContent:
        """Takes the run's own from the scaled frames that are left."""
        own = itertools.islice(frames, run.grid[0] * self._depth)
        return pixel_content(own, self._video_colours, run, digest)

    def _run(self, modality: str, grid: Grid) -> Run:
        return Run(self.ids[modality], math.prod(grid) // self.merge**2, grid)

    def _fitted(
        self, size: Size, least: float, most: float, slices: int = 1, frames: int = 1
    ) -> Size:
        """Whole tokens a side, and an area of `frames` together that is within the bounds.

        The slices share the tower's room.
        """
        tokens = max(self.tower["max_tokens"] // slices, 1)
        unit, most = self._unit, min(most, frames * tokens * self._unit**2)
        least, area = min(least, most), frames * math.prod(size)
        width, height = (round(length / unit) for length in size)
        if least <= frames * width * height * unit**2 <= most:
            return width * unit, height * unit
        if frames * width * height * unit**2 < least:
            factor = math.sqrt(least / area)
            width, height = (math.ceil(length * factor / unit) for length in size)
            if width * height <= tokens:
                return width * unit, height * unit
        factor = math.sqrt(area / most)
        width, height = (min(max(math.floor(n / factor / unit), 1), tokens) for n in size)
        return width * unit, height * unit


class Qwen3(Qwen2):
    """Qwen3-VL and Qwen3.5: each slice of a video is a run, after its time as text."""

    _video_areas = (128 * 32 * 32, 768 * 32 * 32)  # of all frames together
    _video_tokens = 768  # of one frame

    @staticmethod
    def placeholders_of(ids: Mapping[str, int]) -> dict[str, Placeholder]:
        earlier = Qwen2.placeholders_of(ids)
        return earlier | {"video": earlier["video"]._replace(takes_frame=True)}

    def video_size(self, size: Size, frames: int) -> Size:
        if (factor := self._unit / min(size)) > 1:
            size = int(size[0] * factor), int(size[1] * factor)
        padded = math.ceil(frames / self._depth) * self._depth
        least, most = self._video_areas
        if self._caps:
            share = min(self._video_tokens * self._unit**2, most // frames)
            most = frames * max(share, int(least * 1.05))
        return self._fitted(size, least, most, frames=padded)

    def video_layout(self, size: Size, frames: int, metadata: Mapping[str, Any]) -> Layout:
        rate = positive("a video's fps", metadata.get("fps") or self._fps)
        given = metadata.get("frames_indices")
        indices = list(range(frames) if given is None else given)
        if len(indices) != frames:
            raise ValueError(f"it has {frames} frames, and {len(indices)} frames_indices")
        run = self._run("video", (1, size[1] // self.patch, size[0] // self.patch))
        _, before, after, _ = self.placeholders["video"]
        layout: Layout = []
        for at in range(0, frames, self._depth):
            own = indices[at : at + self._depth]
            seconds = (own[0] / rate + own[-1] / rate) / 2
            layout += [f"<{seconds:.1f} seconds>", *before, run, *after]
        return layout


def _areas(usual: tuple[int, int], *settings: Mapping[str, Any]) -> tuple[int, int]:
    """The least and the most pixels. `size` calls them edges, and later settings outrank."""
    least, most = usual
    for one in settings:
        if not isinstance(size := one.get("size") or {}, Mapping):
            raise ValueError(f"size must have shortest_edge and longest_edge, not {size!r:.100}")
        least = _first(
            one.get("min_pixels"), size.get("shortest_edge"), size.get("min_pixels"), least
        )
        most = _first(one.get("max_pixels"), size.get("longest_edge"), size.get("max_pixels"), most)
    return positive("min_pixels", least), positive("max_pixels", most)


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
