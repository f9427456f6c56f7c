"""Files, Pillow's images and arrays, as upright RGB."""

import contextlib
import hashlib
import io
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

# Pillow knows more, and starts other programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MAX_ASPECT_RATIO = 200  # Scaling the short side up would take any amount of memory.
_LARGE = 2**24  # pixels
_STRIP = 2**14  # pixels hashed at a time, whose copies stay in the cache and touch no new pages
_one_large_picture = threading.Lock()


class Picture:
    """One that is within the limits. Of a file, only the header has been read."""

    def __init__(self, source: Any, max_pixels: int) -> None:
        self._file = source if isinstance(source, bytes) else None
        self._image = None if self._file is not None else _as_image(source)
        width, height = (self._image or self._open(max_pixels)).size
        self.pixels = width * height
        self.file_bytes = len(self._file or b"")
        self._max_pixels = max_pixels
        if self.pixels > max_pixels:
            raise ValueError(f"it has {width} x {height} pixels, {_over(max_pixels)}")
        if not self.pixels or max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(
                f"it has {width} x {height} pixels, and one side may be at most "
                f"{_MAX_ASPECT_RATIO} times the other"
            )

    def digest(self) -> bytes:
        if self._file is not None:
            digest = hashlib.sha256(b"file")
            digest.update(self._file)
            return digest.digest()
        with self.rgb() as image:
            digest = hashlib.sha256(b"%d %d " % image.size)
            width, height = image.size
            lines = max(_STRIP // width, 1)
            for top in range(0, height, lines):
                digest.update(image.crop((0, top, width, min(top + lines, height))).tobytes())
            return digest.digest()

    @contextlib.contextmanager
    def rgb(self) -> Iterator[Image.Image]:
        """Large ones take turns, which bounds the memory of all that are being scaled."""
        with _one_large_picture if self.pixels > _LARGE else contextlib.nullcontext():
            try:
                image = upright_rgb(self._image or self._open(self._max_pixels))
            except Exception as error:  # Pillow's decoders raise errors of many kinds.
                raise ValueError(f"it is damaged: {error}") from None
            yield image

    def _open(self, max_pixels: int) -> Image.Image:
        try:
            return Image.open(io.BytesIO(self._file or b""), formats=_FORMATS)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            limit = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or max_pixels))
            raise ValueError(f"it has too many pixels, {_over(limit)}") from None
        except Exception:
            raise ValueError(f"it is damaged, or is none of {', '.join(_FORMATS)}") from None


def _over(limit: int) -> str:
    return f"and the limit is {limit} (max_image_pixels)"


def upright_rgb(image: Image.Image) -> Image.Image:
    """Turned as its EXIF data say, and on white where it is transparent. It may be `image`."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _as_image(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    is_tensor = hasattr(source, "detach")
    if is_tensor:
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    if not isinstance(source, np.ndarray):
        raise ValueError(
            f"it must be a PIL image, an array, a tensor, a file's bytes or a path, not "
            f"{type(source).__name__}"
        )
    values = source[..., None] if source.ndim == 2 else source
    channels = (1, 3, 4)
    if source.ndim == 3 and source.shape[0] in channels:
        is_planar = is_tensor or source.shape[2] not in channels
        values = np.moveaxis(source, 0, 2) if is_planar else source
    if values.ndim != 3 or values.shape[2] not in channels or not values.size:
        raise ValueError(f"its shape {list(source.shape)} is not that of 1, 3 or 4 channels")
    if values.dtype != np.uint8:
        top = 1 if values.dtype.kind in "fb" else 255
        if values.dtype.kind not in "fbiu" or not (values.min() >= 0 and values.max() <= top):
            raise ValueError("it must hold integers from 0 to 255, or floats from 0 to 1")
        values = np.rint(values * (255 / top)).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(values[..., 0] if values.shape[2] == 1 else values))
