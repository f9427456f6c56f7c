"""The bytes behind an image's URL."""

import base64
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 64 * 2**20
_FETCH_SECONDS = 10
_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Allowed:
    """What a URL in a message may name. A `data:` URL names nothing, and is always taken."""

    hosts: Sequence[str] = ()  # each with a port, unless that is the scheme's own
    folder: str | os.PathLike[str] | None = None

    def check_host(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        usual = f":{_PORTS.get(parts.scheme)}"
        # The whole authority is compared, so that no parser can find another host in it.
        listed = {host.lower().removesuffix(usual) for host in self.hosts}
        if parts.scheme not in _PORTS or parts.netloc.lower().removesuffix(usual) not in listed:
            raise ValueError(
                f"{parts.netloc!r:.200} is not in allowed_media_domains: send a data: URL"
            )

    def check_path(self, path: str) -> Path:
        """The path with its links followed. A refusal does not tell whether it exists."""
        if self.folder is not None:
            real = Path(os.path.realpath(path))
            if real.is_relative_to(os.path.realpath(Path(self.folder).expanduser())):
                return real
        raise ValueError(f"{path!r:.200} is not under allowed_local_media_path: send a data: URL")


def read_url(url: str, allowed: Allowed | None) -> bytes:
    """A path counts as a `file:` URL. Without `allowed`, the program itself has named it."""
    scheme = url[:8].lower()
    if scheme.startswith("data:"):
        return _decode(url)
    if scheme.startswith(("http://", "https://")):
        return _fetch(url, allowed)
    if scheme.startswith("file://"):
        url = urllib.parse.unquote(urllib.parse.urlsplit(url).path)
    return read_file(allowed.check_path(url) if allowed else Path(url).expanduser())


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():  # A pipe would block.
            raise ValueError(f"there is no file {str(path)!r:.200}")
        _check_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"{str(path)!r:.200} cannot be read: {error.strerror}") from None


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(f"its file is larger than the limit of {MAX_FILE_BYTES} bytes")


def _decode(url: str) -> bytes:
    head, _, text = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise ValueError("a data: URL must have the form data:image/png;base64,...")
    # Encoders differ in line ends, padding, escapes and the last two digits.
    text = urllib.parse.unquote(text) if "%" in text else text
    try:
        return base64.urlsafe_b64decode(text + "==")
    except ValueError:
        raise ValueError("its data: URL is not valid base64") from None


class _Redirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, allowed: Allowed | None) -> None:
        self._allowed = allowed

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        _, response, *_, target = arguments
        response.close()  # Or its body would be read, at any length.
        if self._allowed:
            self._allowed.check_host(target)
        return super().redirect_request(*arguments)


def _fetch(url: str, allowed: Allowed | None) -> bytes:
    if allowed:
        allowed.check_host(url)
    request = urllib.request.Request(url, headers={"User-Agent": "tokenmill"})
    opener = urllib.request.build_opener(_Redirects(allowed))
    data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    try:
        with opener.open(request, timeout=_FETCH_SECONDS) as response:
            while piece := response.read1(2**20):
                data += piece
                _check_size(len(data))
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {_FETCH_SECONDS} s")
    except (OSError, HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise ValueError(f"it cannot be fetched: {error}") from None
    return bytes(data)
