"""A body's JSON. The parser holds the GIL from start to end, so a large body is read in pieces."""

import codecs
import re
from typing import Any

import numpy as np
import pydantic_core

from tokenmill._server.errors import ApiError
from tokenmill._server.settings import MAX_CONTAINERS, MAX_NESTING, MAX_VALUES

_PIECE = 16 * 1024  # bytes, which take under a millisecond
_OPENING = re.compile(rb"[ \t\r\n]*([\[{])")
_KEY = re.compile(rb'[ \t\r\n]*("[^"]*")[ \t\r\n]*:')


def read_json(data: bytes) -> dict[str, Any]:
    data = data.removeprefix(codecs.BOM_UTF8)
    if len(data) <= _PIECE and data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        value = _parse(data, 0)
    else:
        value = _Outline(data).value(0, len(data), depth=1)
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    return value


def _parse(text: bytes, at: int) -> Any:
    """`at` is where the text begins in the body."""
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise _not_json(f"{error}, counted from byte {at}" if at else str(error)) from None


def _not_json(fault: str) -> ApiError:
    return ApiError(400, f"the body is not valid JSON in UTF-8: {fault}")


class _Outline:
    """Checks a body against the limits, and finds its commas. numpy mostly releases the GIL."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        # Of the same length, and every quote that is left begins or ends a string.
        self._plain = data.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in data else data
        text = np.frombuffer(self._plain, np.uint8)
        outside = ~np.logical_xor.accumulate(text == ord('"'))
        opens = outside & ((text == ord("[")) | (text == ord("{")))
        closes = outside & ((text == ord("]")) | (text == ord("}")))
        commas = outside & (text == ord(","))
        most = max(MAX_CONTAINERS, len(data) // 32)  # The operator may allow larger bodies.
        if np.count_nonzero(opens) > most:
            raise ApiError(400, f"the body's JSON has more than {most} arrays and objects")
        most = max(MAX_VALUES, len(data) // 4)
        if np.count_nonzero(commas) >= most:
            raise ApiError(400, f"the body's JSON has more than {most} values")
        # A byte is enough: a depth passes the limit before it can overflow.
        depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int8)
        if depths.max(initial=0) > MAX_NESTING:
            raise ApiError(400, f"the body's JSON is nested more than {MAX_NESTING} levels deep")
        self._comma_depths = depths * commas

    def value(self, start: int, end: int, depth: int) -> Any:
        """`depth` is that of the value's own commas."""
        data = self._data
        opening = _OPENING.match(data, start, end)
        if end - start <= _PIECE or not opening:
            return _parse(data[start:end], start)
        left = opening[1]
        right = b"]" if left == b"[" else b"}"
        last = data.rfind(right, start, end)
        if last < 0 or data[last + 1 : end].strip(b" \t\r\n"):
            raise _not_json(f"the bracket at byte {opening.start(1)} does not enclose its value")

        whole: Any = [] if left == b"[" else {}
        add = whole.extend if left == b"[" else whole.update
        first = before = opening.start(1)  # `before` is the bracket or comma before the next member
        while before < last:
            after = self._end_of_piece(before + 1, last, depth)
            if after - before > _PIECE and (member := self._long(left, before + 1, after, depth)):
                add(member)
            elif members := _parse(left + data[before + 1 : after] + right, before):
                add(members)
            elif (before, after) != (first, last):
                raise _not_json(f"a value is missing after byte {before}")
            before = after
        return whole

    def _end_of_piece(self, start: int, last: int, depth: int) -> int:
        """After as many members as fit in a piece, or after one that does not."""
        if last - start < _PIECE:
            return last
        for at in range(start, last, _PIECE):
            window = self._comma_depths[at : min(at + _PIECE, last)]
            if (commas := np.flatnonzero(window == depth)).size:
                return at + int(commas[-1 if at == start else 0])
        return last

    def _long(self, left: bytes, start: int, end: int, depth: int) -> Any:
        """A container with this one member, or None to leave the member to the parser."""
        if left == b"[":
            is_container = _OPENING.match(self._data, start, end)
            return [self.value(start, end, depth + 1)] if is_container else None
        if not (key := _KEY.match(self._plain, start, end)):
            return None
        name = _parse(self._data[slice(*key.span(1))], key.start(1))
        return {name: self.value(key.end(), end, depth + 1)}
