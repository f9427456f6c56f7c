"""Qwen's images and videos, which keep their proportions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from tokenmill._images.layout import Grid, Layout, Placeholder, Run
from tokenmill._images.processor import CLIP_COLOURS, Floats, Processor, Size, Source, positive

_FPS = 2  # at which Qwen samples a video


class Qwen2(Processor):
    """Qwen2-VL and Qwen2.5-VL: a video is one run, and its time is in the positions."""

    defaults: ClassVar = CLIP_COLOURS
    adjustable = ("min_pixels", "max_pixels", "size", "fps")
    tokens: ClassVar = {
        "vision_start": 151652,
        "vision_end": 151653,
        "image": 151655,
        "video": 151656,
    }
    _video_areas = (128 * 28 * 28, 768 * 28 * 28)

    def __init__(self, source: Source, adjusted: Mapping[str, Any]) -> None:
        super().__init__(source, adjusted)
        self._vision = source.config.get("vision_config", {})
        self._depth: int = self._vision.get("temporal_patch_size", 2)  # frames in a patch
        self._patch = math.isqrt(self.tower["patch_values"] // 3 // self._depth)
        self._merge = self.tower["merge"]
        self._unit = self._patch * self._merge  # a token's side
        self._areas = _areas((56 * 56, 1280 * 28 * 28), source.image, adjusted)
        self._video_areas = _areas(self._video_areas, source.video or source.image, adjusted)
        self._fps = positive("fps", adjusted.get("fps", _FPS))

    @staticmethod
    def placeholders_of(ids: Mapping[str, int]) -> dict[str, Placeholder]:
        frame = (ids["vision_start"],), (ids["vision_end"],)
        return {modality: Placeholder(ids[modality], *frame) for modality in ("image", "video")}

    def extent(self, size: Size) -> Grid:
        width, height = self._fitted(size, *self._areas)
        return 1, height // self._patch, width // self._patch

    def layout(self, extent: Grid) -> Layout:
        return [self._run("image", extent)]

    def patches(self, image: Image.Image) -> list[Floats]:
        image = self.resized(image, self._fitted(image.size, *self._areas))
        return [self._frame_patches([image])]

    def video_size(self, size: Size, frames: int) -> Size:
        return self._fitted(size, *self._video_areas, slices=math.ceil(frames / self._depth))

    def video_layout(self, size: Size, frames: int, metadata: Mapping[str, Any]) -> Layout:
        """Of frames that have their `video_size`."""
        rate = positive("a video's fps", metadata.get("fps") or self._fps)
        if total := metadata.get("total_num_frames"):
            rate = frames / positive("a video's total_num_frames", total) * rate
        per_second = self._vision.get("tokens_per_second", 4)
        is_timed = self.source.config["model_type"] == "qwen2_5_vl"
        step = per_second * self._depth / rate if is_timed else 1
        grid = math.ceil(frames / self._depth), size[1] // self._patch, size[0] // self._patch
        return [self._run("video", grid)._replace(frame_step=step)]

    def video_patches(self, frames: Sequence[Image.Image]) -> list[Floats]:
        return [np.concatenate(self._slices(frames))]

    def _slices(self, frames: Sequence[Image.Image]) -> list[Floats]:
        starts = range(0, len(frames), self._depth)
        return [self._frame_patches(frames[at : at + self._depth]) for at in starts]

    def _run(self, modality: str, grid: Grid) -> Run:
        return Run(self.ids[modality], math.prod(grid) // self._merge**2, grid)

    def _fitted(self, size: Size, least: float, most: float, slices: int = 1) -> Size:
        """Whole tokens a side, and an area within the bounds. The slices share the tower's room."""
        tokens = max(self.tower["max_tokens"] // slices, 1)
        unit, most = self._unit, min(most, tokens * self._unit**2)
        least = min(least, most)
        width, height = (round(length / unit) for length in size)
        if least <= width * height * unit**2 <= most:
            return width * unit, height * unit
        if width * height * unit**2 < least:
            factor = math.sqrt(least / math.prod(size))
            width, height = (math.ceil(length * factor / unit) for length in size)
            if width * height <= tokens:
                return width * unit, height * unit
        factor = math.sqrt(math.prod(size) / most)
        width, height = (min(max(math.floor(n / factor / unit), 1), tokens) for n in size)
        return width * unit, height * unit

    def _frame_patches(self, frames: Sequence[Image.Image]) -> Floats:
        """[patches in merged blocks, channel * time * y * x]. The last frame fills the time."""
        patch, merge = self._patch, self._merge
        columns, rows = (length // self._unit for length in frames[0].size)
        values = np.empty((rows * columns * merge**2, 3, self._depth, patch**2), np.float32)
        for at, frame in enumerate(frames):
            cut = np.asarray(frame).reshape(rows, merge, patch, columns, merge, patch, 3)
            planes = cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(len(values), 3, -1)
            values[:, :, at:] = self.normalised(planes)[:, :, None]
        return values.reshape(len(values), -1)


class Qwen3(Qwen2):
    """Qwen3-VL and Qwen3.5: each slice of a video is a run, after its time as text."""

    _video_areas = (128 * 32 * 32, 768 * 32 * 32)  # of all frames together

    @staticmethod
    def placeholders_of(ids: Mapping[str, int]) -> dict[str, Placeholder]:
        earlier = Qwen2.placeholders_of(ids)
        return earlier | {"video": earlier["video"]._replace(takes_frame=True)}

    def video_size(self, size: Size, frames: int) -> Size:
        if (factor := self._unit / min(size)) > 1:
            size = int(size[0] * factor), int(size[1] * factor)
        padded = math.ceil(frames / self._depth) * self._depth
        least, most = self._video_areas
        return self._fitted(size, least / padded, most / padded)

    def video_layout(self, size: Size, frames: int, metadata: Mapping[str, Any]) -> Layout:
        rate = positive("a video's fps", metadata.get("fps") or self._fps)
        given = metadata.get("frames_indices")
        indices = list(range(frames) if given is None else given)
        if len(indices) != frames:
            raise ValueError(f"it has {frames} frames, and {len(indices)} frames_indices")
        run = self._run("video", (1, size[1] // self._patch, size[0] // self._patch))
        _, before, after, _ = self.placeholders["video"]
        layout: Layout = []
        for at in range(0, frames, self._depth):
            own = indices[at : at + self._depth]
            seconds = (own[0] / rate + own[-1] / rate) / 2
            layout += [f"<{seconds:.1f} seconds>", *before, run, *after]
        return layout

    def video_patches(self, frames: Sequence[Image.Image]) -> list[Floats]:
        return self._slices(frames)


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
