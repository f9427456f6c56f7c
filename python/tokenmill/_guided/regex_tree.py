"""Regular expressions as trees: read in Python's syntax, and written in Rust's."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

if sys.version_info >= (3, 11):
    from re import _parser  # type: ignore[attr-defined]
else:
    import sre_parse as _parser

_END_OF_UNICODE = 0x110000


@dataclass(frozen=True)
class Chars:
    ranges: tuple[tuple[int, int], ...]  # of code points: half open, sorted and apart

    @staticmethod
    def of(ranges: Iterable[tuple[int, int]]) -> Chars:
        merged: list[tuple[int, int]] = []
        for low, high in sorted(ranges):
            if merged and low <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            elif low < high:
                merged.append((low, high))
        return Chars(tuple(merged))

    def __invert__(self) -> Chars:
        """Surrogates are no characters, so they are left out too."""
        taken = Chars.of([*self.ranges, (0xD800, 0xE000)]).ranges
        cuts = [0, *(cut for pair in taken for cut in pair), _END_OF_UNICODE]
        return Chars.of(zip(cuts[::2], cuts[1::2], strict=True))

    def __contains__(self, code: int) -> bool:
        return any(low <= code < high for low, high in self.ranges)


@dataclass(frozen=True)
class Concat:
    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Either:
    options: tuple[Node, ...]


@dataclass(frozen=True)
class Repeat:
    body: Node
    least: int
    most: int | None


@dataclass(frozen=True)
class Ahead:
    body: Node
    wanted: bool


@dataclass(frozen=True)
class Behind:
    chars: Chars
    wanted: bool


Node: TypeAlias = Chars | Concat | Either | Repeat | Ahead | Behind

ANY = ~Chars(())
ANYTHING = Repeat(ANY, 0, None)
EMPTY = Concat(())
START, END = Behind(ANY, False), Ahead(ANY, False)


def _listed(text: str) -> Chars:
    return Chars.of((ord(letter), ord(letter) + 1) for letter in text)


_WORD = Chars.of([(0x30, 0x3A), (0x41, 0x5B), (0x5F, 0x60), (0x61, 0x7B)])
_CATEGORIES = {
    "DIGIT": _listed("0123456789"),
    "WORD": _WORD,
    "SPACE": _listed("".join(filter(str.isspace, map(chr, range(0x3001))))),
}


def parse(pattern: str) -> Node:
    """Raises ValueError for what is malformed, or is not regular."""
    spellings = {r"\z": r"\Z", "(?<": "(?P<"}  # Rust's and JavaScript's, and Python's
    pattern = re.sub(r"\\.|\(\?<(?![=!])", lambda found: spellings.get(found[0], found[0]), pattern)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Rust would read a nested set otherwise.
            parsed = _parser.parse(pattern)
    except (re.error, OverflowError, Warning) as error:
        raise ValueError(str(error)) from None
    return _read_all(parsed, parsed.state.flags)


def _read_all(items: Any, flags: int) -> Node:
    if flags & re.MULTILINE:
        raise ValueError("the flag m cannot go with look-around")
    parts = [_read(kind.name, value, flags) for kind, value in items]
    flat = [one for part in parts for one in (part.parts if isinstance(part, Concat) else [part])]
    return flat[0] if len(flat) == 1 else Concat(tuple(flat))


def _read(kind: str, value: Any, flags: int) -> Node:
    match kind:
        case "LITERAL" | "NOT_LITERAL" | "IN":
            members = (
                [(one.name, at) for one, at in value] if kind == "IN" else [("LITERAL", value)]
            )
            chars = Chars.of(pair for member in members for pair in _member(*member).ranges)
            if flags & re.IGNORECASE:
                chars = _in_both_cases(chars)
            return ~chars if kind == "NOT_LITERAL" or members[0][0] == "NEGATE" else chars
        case "ANY":
            return ANY if flags & re.DOTALL else ~_listed("\n")
        case "BRANCH":
            return Either(tuple(_read_all(option, flags) for option in value[1]))
        case "SUBPATTERN":
            return _read_all(value[3], (flags | value[1]) & ~value[2])
        case "MAX_REPEAT" | "MIN_REPEAT":
            most = None if value[1] == _parser.MAXREPEAT else value[1]
            return Repeat(_read_all(value[2], flags), value[0], most)
        case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
            return Ahead(_read_all(value[1], flags), kind == "ASSERT")
        case "ASSERT" | "ASSERT_NOT":
            if not isinstance(body := _read_all(value[1], flags), Chars):
                raise ValueError("a look-behind can test only one character")
            return Behind(body, kind == "ASSERT")
        case "AT" if value.name.endswith("BOUNDARY"):
            differ = value.name == "AT_BOUNDARY"
            sides = ((Behind(_WORD, was), Ahead(_WORD, was != differ)) for was in (False, True))
            return Either(tuple(map(Concat, sides)))
        case "AT":
            return START if "BEGINNING" in value.name else END
    raise ValueError("back-references, conditions and possessive repeats are not supported")


def _member(kind: str, value: Any) -> Chars:
    if kind == "CATEGORY":
        chars = _CATEGORIES[value.name.rpartition("_")[2]]
        return ~chars if "_NOT_" in value.name else chars
    if kind == "NEGATE":
        return Chars(())
    low, high = value if kind == "RANGE" else (value, value)
    return Chars(((low, high + 1),))


def _in_both_cases(chars: Chars) -> Chars:
    letters = [chr(code) for low, high in chars.ranges for code in range(low, min(high, 0x2000))]
    others = [other for letter in letters if len(other := letter.swapcase()) == 1]
    return Chars.of([*chars.ranges, *_listed("".join(others)).ranges])


def write(node: Node) -> str:
    """For a tree without look-around. The text can stand between Lark's slashes too."""
    match node:
        case Chars(()):
            return r"[^\s\S]"
        case Chars(((low, high),)) if high == low + 1:
            return _letter(low)
        case Chars() if 0 in node:
            others = ~node
            return f"[^{_ranges(others)}]" if others.ranges else "(?s:.)"
        case Chars():
            return f"[{_ranges(node)}]"
        case Concat(parts):
            return "".join(map(write, parts))
        case Either(options):
            return f"(?:{'|'.join(map(write, options))})"
        case Repeat(body, least, most):
            text = write(body) if isinstance(body, Chars | Either) else f"(?:{write(body)})"
            return f"{text}{{{least},{'' if most is None else most}}}"
    raise TypeError(f"{node} looks around")


def _ranges(chars: Chars) -> str:
    return "".join(
        _letter(low) if high == low + 1 else f"{_letter(low)}-{_letter(high - 1)}"
        for low, high in chars.ranges
    )


def _letter(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"
