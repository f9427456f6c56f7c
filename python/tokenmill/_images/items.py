"""Images, videos and ready features as the engine's contents. The latest are kept."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from tokenmill import _core
from tokenmill._images.layout import Grid, Item, TooManyTokensError
from tokenmill._images.pictures import Picture
from tokenmill._images.processor import Processor
from tokenmill._images.qwen import Qwen2
from tokenmill._images.urls import MAX_FILE_BYTES, Allowed, read_file, read_url
from tokenmill._requests.embeddings import as_rows
from tokenmill._text.image_parts import Url
from tokenmill.errors import QueueFullError

_CACHE_BYTES = 2**30
# Times one image's limits. A small file can take a second to decode, and a video holds all of its.
_LARGEST_PER_PROMPT = 16


class Limits(NamedTuple):
    """Of one prompt."""

    tokens: int
    pixels: int  # of one image
    allowed: Allowed
    memory: int | None = None  # bytes of pixels, with those of all open requests


class ItemCache:
    """By the content's digest. Any thread may use it."""

    def __init__(self) -> None:
        self._latest: collections.OrderedDict[bytes, Item] = collections.OrderedDict()
        self._live: weakref.WeakValueDictionary[bytes, Item] = weakref.WeakValueDictionary()
        self._reserved = 0  # bytes of those that are being made
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Item | None:
        with self._lock:
            if item := self._live.get(key):
                self._keep(key, item)
            return item

    def make(self, key: bytes, size: int, memory: int | None, make: Callable[[], Item]) -> Item:
        with self._lock:
            while memory is not None and self._held() + size > memory:
                if not self._latest:
                    raise QueueFullError("too many images are waiting for the model")
                self._latest.popitem(last=False)
            self._reserved += size
        try:
            item = make()
        finally:
            with self._lock:
                self._reserved -= size
        with self._lock:
            self._keep(key, item := self._live.setdefault(key, item))
        return item

    def _held(self) -> int:
        return self._reserved + sum(item.size for item in self._live.values())

    def _keep(self, key: bytes, item: Item) -> None:
        self._latest[key] = item
        self._latest.move_to_end(key)
        excess = sum(one.size for one in self._latest.values()) - _CACHE_BYTES
        while excess > 0:
            excess -= self._latest.popitem(last=False)[1].size


class ItemMaker:
    """Makes one prompt's items, and stops as soon as they pass its limits."""

    def __init__(self, processor: Processor, cache: ItemCache, limits: Limits, salt: Any) -> None:
        self._processor = processor
        self._cache = cache
        self._limits = limits
        # With the salt, no client can tell by the time what another has sent.
        self._context = repr((salt, processor.adjusted)).encode(errors="replace")
        self._tokens = self._pixels = self._bytes = self._file_bytes = 0

    def make(self, modality: str, given: Sequence[Any]) -> list[Item]:
        items = []
        for index, one in enumerate(given):
            with naming(f"{modality} {index}"):
                if modality == "video":
                    items.append(self._video(one))
                else:
                    items.append(
                        self._features(one) if isinstance(one, Mapping) else self._image(one)
                    )
        return items

    def _image(self, given: Any) -> Item:
        picture = open_picture(given, self._limits)
        if item := self._cached(key := self._key(picture.digest())):
            return item
        self._count_source(picture)
        processor = self._processor
        with picture.rgb() as image:
            item = Item(processor.layout(processor.extent(image.size)), [], 0)
            item.size = sum(map(processor.content_bytes, item.runs))
            return self._new(
                key,
                item,
                lambda digests: map(processor.content, processor.scaled(image), item.runs, digests),
            )

    def _video(self, given: Any) -> Item:
        processor = self._processor
        assert isinstance(processor, Qwen2)
        sources, metadata = _frames_of(given)
        pictures = []
        for one in sources:
            pictures.append(open_picture(one, self._limits))
            self._count_source(pictures[-1])
        times = [metadata.get(name) for name in ("fps", "total_num_frames")]
        indices = metadata.get("frames_indices")
        times += [] if indices is None else list(indices)
        key = self._key(repr(times).encode() + b"".join(one.digest() for one in pictures))
        if item := self._cached(key):
            return item
        with pictures[0].rgb() as first:
            size = processor.video_size(first.size, len(pictures))

        def scaled(picture: Picture) -> Image.Image:
            with picture.rgb() as frame:
                return processor.scaled_frame(frame, size)

        content = functools.partial(processor.video_content, map(scaled, pictures))
        layout = processor.video_layout(size, len(pictures), metadata)
        item = Item(layout, [], 3 * math.prod(size) * len(pictures))
        return self._new(key, item, lambda digests: map(content, item.runs, digests))

    def _features(self, given: Mapping[str, Any]) -> Item:
        if unknown := given.keys() - {"image_embeds", "image_grid_thw"}:
            raise ValueError(f"features are image_embeds and image_grid_thw, not {unknown.pop()!r}")
        rows = as_rows("its features", given.get("image_embeds"), self._processor.tower["width"])
        stated = given.get("image_grid_thw")
        extent = self._processor.only_extent() if stated is None else _as_grid(stated, len(rows))
        if extent is None:
            raise ValueError(
                "give {'image_embeds': features, 'image_grid_thw': grid} for this model"
            )
        item = Item(self._processor.layout(extent), [], 0)
        if item.tokens != len(rows):
            raise ValueError(
                f"its features have {len(rows)} rows, and its grid needs {item.tokens}"
            )
        self._count(item)
        for run in item.runs:
            item.contents.append(_core.SegmentContent("features", rows[: run.length], run.grid))
            rows = rows[run.length :]
        return item

    def _key(self, content: bytes) -> bytes:
        return hashlib.sha256(hashlib.sha256(content).digest() + self._context).digest()

    def _cached(self, key: bytes) -> Item | None:
        if item := self._cache.get(key):
            self._count(item)
        return item

    def _new(
        self, key: bytes, item: Item, contents: Callable[[list[bytes]], Iterable[Any]]
    ) -> Item:
        """`contents` takes a digest for each run, and is called once there is room for them."""
        self._count(item)

        def fill() -> Item:
            item.contents += contents(
                [key + at.to_bytes(4, "little") for at in range(len(item.runs))]
            )
            return item

        return self._cache.make(key, item.size, self._limits.memory, fill)

    def _count(self, item: Item) -> None:
        self._tokens += item.tokens
        self._bytes += item.size
        if self._tokens > self._limits.tokens:
            raise TooManyTokensError(self._tokens, self._limits.tokens)
        if self._limits.memory is not None and self._bytes > self._limits.memory:
            raise ValueError(f"the images take more than the limit of {self._limits.memory} bytes")

    def _count_source(self, picture: Picture) -> None:
        self._pixels += picture.pixels
        self._file_bytes += picture.file_bytes
        if self._pixels > (most := _LARGEST_PER_PROMPT * self._limits.pixels):
            raise ValueError(f"a prompt's new images may have {most} pixels together")
        if self._file_bytes > (most := _LARGEST_PER_PROMPT * MAX_FILE_BYTES):
            raise ValueError(f"a prompt's new files may have {most} bytes together")


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.args = (f"{what}: {error}",)
        raise


def open_picture(given: Any, limits: Limits) -> Picture:
    if isinstance(given, str):
        given = read_url(given, limits.allowed if isinstance(given, Url) else None)
    elif isinstance(given, os.PathLike):
        given = read_file(Path(given).expanduser())
    return Picture(bytes(given) if isinstance(given, bytearray) else given, limits.pixels)


def _frames_of(video: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Frames alone, vLLM's pair with their metadata, or TensorRT-LLM's object."""
    frames, metadata = getattr(video, "frames", video), getattr(video, "metadata", None) or {}
    if isinstance(video, tuple) and len(video) == 2 and isinstance(video[1], Mapping):
        frames, metadata = video
    if not (isinstance(frames, list | tuple) or getattr(frames, "ndim", 0) == 4) or not len(frames):
        raise ValueError("it must be a list of frames; video files are not decoded")
    return frames, metadata


def _as_grid(stated: Any, rows: int) -> Grid:
    grid = stated.reshape(-1).tolist() if hasattr(stated, "reshape") else stated
    fits = isinstance(grid, list | tuple) and len(grid) == 3 and grid[0] == 1
    # No family merges more than 64 patches a side.
    if not (fits and all(isinstance(n, int) and n >= 0 for n in grid)) or (
        max(grid[1], 1) * max(grid[2], 1) > rows * 64**2
    ):
        raise ValueError(f"image_grid_thw must be its (1, rows, columns), not {grid!r:.100}")
    return 1, grid[1], grid[2]
