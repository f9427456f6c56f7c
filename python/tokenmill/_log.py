"""Log lines on standard error, in the C++ core's format and under the same level."""

import os
import sys

from tokenmill import _core

_LEVELS = ("debug", "info", "warning", "error", "off")
_least = os.environ.get("TOKENMILL_LOG_LEVEL", "").lower()


def set_level(level: str) -> None:
    global _least
    _core.set_log_level(_LEVELS.index(level))
    _least = level


def level() -> str:
    return _least if _least in _LEVELS else "info"


def info(message: str) -> None:
    _write("info", message)


def warning(message: str) -> None:
    _write("warning", message)


def error(message: str) -> None:
    _write("error", message)


def _write(severity: str, message: str) -> None:
    if _LEVELS.index(severity) >= _LEVELS.index(level()):
        # In one write, since several processes can share the stream.
        print(f"[tokenmill] {severity}: {message}\n", end="", file=sys.stderr)
