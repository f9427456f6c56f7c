"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place and the permissions of `path` if the block succeeds."""
    with _naming(path):
        if _is_stream(path):
            with path.open("ab") as file:
                yield file
            return
        target = path.resolve()
        with _draft_of(target) as draft:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            shutil.move(draft, target)  # Copies if a container has mounted this one file.


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def check_can_write(*paths: Path | None) -> None:
    """Before a long run, not after it."""
    for path in filter(None, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _is_stream(path):
            with _naming(path), _draft_of(path.resolve()):
                pass


def _is_stream(path: Path) -> bool:
    """Such as a pipe, or /dev/stdout wherever it leads."""
    is_descriptor = path.parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
    return path.exists() and not path.is_dir() and (is_descriptor or not path.is_file())


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".tokenmill-{secrets.token_hex(8)}.tmp")
    draft.touch(exist_ok=False)
    try:
        if target.exists():
            target.open("ab").close()  # A folder or a read-only file is not replaced.
            shutil.copymode(target, draft)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
