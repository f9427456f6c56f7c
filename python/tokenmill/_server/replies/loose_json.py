"""Rewrites what a model meant as JSON into JSON, as it arrives. Valid JSON stays as it is.

It reads Python's spelling, bare keys and words, raw control characters and quotes in strings, and
lost or extra commas and brackets. Libraries that mend JSON need the whole text, so cannot stream.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from tokenmill._server.replies.scanning import Parse, Scanner

Write = Callable[[str], object]

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = ('"', "'")
_PLAIN = re.compile(r"[^\"'\\\x00-\x1f}<]*")
_BARE_KEY = re.compile(r"[\w$-]*")
_BARE_VALUE = re.compile(r"[^,\]})<`\"\r\n]*")
_COMMAS = re.compile(r"[, \t\r\n]*")
_HEX = re.compile(r"[0-9a-fA-F]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read_whole(text: str) -> Any:
    """The value that the text spells. ValueError if it is not one value."""
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(text.strip())
    scanner.end(is_cut=False)
    next(LooseJson(scanner).value(pieces.append), None)
    if scanner.at < scanner.size:
        raise ValueError("text follows the value")
    try:
        return json.loads("".join(pieces))
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None


class LooseJson:
    """What it writes is a whole value, unless the token limit cut the text inside it."""

    def __init__(
        self, scanner: Scanner, call_ends: Callable[[], Parse[bool]] | None = None
    ) -> None:
        """`call_ends` says whether a string that is still open was meant to end here."""
        self._scanner = scanner
        self._call_ends = call_ends
        self._bare_key = _BARE_KEY

    def value(self, write: Write) -> Parse[None]:
        scanner = self._scanner
        closers: list[str] = []
        while True:
            write(self._spaced((yield from scanner.space())))
            first = yield from scanner.peek()
            if opens := first in _CLOSERS:
                scanner.at += 1
                closers.append(_CLOSERS[first])
                write("{" if first == "{" else "[")
            elif (yield from self._is_at_string()):
                yield from self._string(write)
            else:
                yield from self._bare(write)
            if not (yield from self._to_next_value(closers, opens, write)):
                return

    def key(self) -> Parse[str | None]:
        """Takes a key and its colon, or nothing."""
        scanner, pieces = self._scanner, list[str]()
        start = scanner.at
        if (yield from self._key(pieces.append, "")) and pieces[-1].endswith(":"):
            key: str = json.loads("".join(pieces)[:-1])
            return key
        scanner.rewind(start)
        return None

    def _spaced(self, markup: str) -> str:
        """What is written for white space, with any comma or colon in it."""
        return markup

    def _is_at_string(self) -> Parse[bool]:
        return (yield from self._scanner.peek()) in _QUOTES

    def _to_next_value(self, closers: list[str], is_first: bool, write: Write) -> Parse[bool]:
        """Passes closing brackets, a comma and a key. False once all is closed."""
        scanner = self._scanner
        while closers:
            gap = yield from scanner.run(_COMMAS)
            following = yield from scanner.peek()
            if not following and scanner.is_cut:
                write(self._spaced(gap))
                return False
            if following in _CLOSERS.values():
                # A wrong bracket closes what it matches further out, or else stands for the right.
                scanner.at += following == closers[-1] or closers[-2:-1] not in ([], [following])
                write(self._spaced(gap.replace(",", "")) + closers.pop().replace(")", "]"))
                is_first = False
                continue
            is_string = yield from self._is_at_string()
            goes_on = is_first or "," in gap or is_string
            if is_first or gap.count(",") != 1:
                gap = "," * (not is_first) + gap.replace(",", "")
            gap = self._spaced(gap)
            if closers[-1] == "}":
                if goes_on and (yield from self._key(write, gap)):
                    return True
            elif (
                following in _CLOSERS or is_string or (goes_on and following not in ("", "<", "`"))
            ):
                write(gap)
                return True
            if scanner.is_cut and scanner.at == scanner.size:
                return False
            write("".join(reversed(closers)).replace(")", "]"))
            break
        return False

    def _key(self, write: Write, gap: str) -> Parse[bool]:
        scanner = self._scanner
        start = scanner.at
        if (yield from self._is_at_string()):
            write(gap)
            yield from self._string(write)
        else:
            word = yield from scanner.run(self._bare_key, 128)
            following = yield from scanner.after_space()
            if not (word and following == ":"):
                scanner.at = scanner.size if scanner.is_cut and not following else start
                return False
            write(gap + quoted(word.rstrip()))
        write(self._spaced((yield from scanner.space())))
        colon = yield from scanner.peek()
        if not colon and scanner.is_cut:
            return False
        scanner.at += colon in (":", "=")
        write(self._spaced(":"))
        return True

    def _bare(self, write: Write) -> Parse[None]:
        scanner = self._scanner
        text = yield from scanner.run(_BARE_VALUE)
        word = text.rstrip(" \t")
        if scanner.is_cut and scanner.at == scanner.size:
            write(text)
            return
        scanner.at -= len(text) - len(word)
        word = PYTHON_WORDS.get(word, word) or "null"
        write(word if _SCALAR.fullmatch(word) else quoted(word))

    def _string(self, write: Write) -> Parse[None]:
        scanner = self._scanner
        quote = yield from scanner.peek()
        scanner.at += 1
        write('"')
        while character := (yield from scanner.peek()):
            if plain := scanner.arrived(_PLAIN):
                write(plain)
                continue
            if character in "}<" and self._call_ends and (yield from self._call_ends()):
                break
            scanner.at += 1
            if character == "\\":
                write((yield from self._escape()))
            elif character == quote and (yield from self._ends_string()):
                break
            else:
                write(quoted(character)[1:-1])
        if character or not scanner.is_cut:
            write('"')

    def _ends_string(self) -> Parse[bool]:
        """Whether the quote just taken closes its string, and is no part of the text."""
        scanner = self._scanner
        start = scanner.at
        gap = yield from scanner.space()
        following = yield from scanner.peek()
        scanner.at = start
        return following in ",:]})<" or "\n" in gap or (bool(gap) and following in _QUOTES)

    def _escape(self) -> Parse[str]:
        scanner = self._scanner
        start = scanner.at
        letter = yield from scanner.peek()
        scanner.at += len(letter)
        if letter and letter in '"\\/bfnrt':
            return "\\" + letter
        if letter == "'":
            return letter
        length = {"x": 2, "u": 4, "U": 8}.get(letter, 0)
        digits = yield from scanner.run(_HEX, length)
        if length and len(digits) == length:
            code = int(digits, 16)
            if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
                return (yield from self._surrogate_pair(code, digits))
            return f"\\u{digits}" if letter == "u" else quoted(chr(code))[1:-1]
        if scanner.is_cut and scanner.at == scanner.size:
            return ""
        scanner.at = start
        return "\\\\"

    def _surrogate_pair(self, code: int, digits: str) -> Parse[str]:
        """Half of a character could not be encoded, nor sent back."""
        scanner = self._scanner
        start = scanner.at
        if code < 0xDC00 and len(digits) == 4 and (yield from scanner.accept("\\u")):
            low = yield from scanner.run(_HEX, 4)
            if len(low) == 4 and 0xDC00 <= int(low, 16) < 0xE000:
                return f"\\u{digits}\\u{low}"
        if scanner.is_cut and scanner.at == scanner.size:
            return ""
        scanner.at = start
        return "\\ufffd"
