"""Parsing text that arrives in pieces, so that no result depends on where it was cut."""

import re
from collections.abc import Generator, Sequence
from typing import TypeAlias, TypeVar

from tokenmill._text import partial_match

_T = TypeVar("_T")
# A parser is a generator that yields when it needs more text.
Parse: TypeAlias = Generator[None, None, _T]


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # arrived, and not yet taken
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def space(self) -> Parse[str]:
        """Takes all the white space that comes next."""
        taken = ""
        while True:
            taken += self.take(len(self.text) - len(self.text.lstrip()))
            if self.text or self.ended:
                return taken
            yield

    def starts_with(self, mark: str) -> Parse[bool]:
        while len(self.text) < len(mark) and mark.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(mark)

    def match(self, pattern: re.Pattern[str], window: int) -> Parse[re.Match[str] | None]:
        """For a pattern whose match more text cannot change. It sees `window` characters."""
        while not (found := pattern.match(self.text, 0, window)):
            if self.ended or len(self.text) >= window:
                break
            yield
        return found

    def skip(self, pattern: re.Pattern[str], window: int) -> Parse[None]:
        """Takes a pattern's match in the next `window` characters, once they are all there."""
        while len(self.text) < window and not self.ended:
            yield
        if found := pattern.match(self.text, 0, window):
            self.take(found.end())

    def until(self, marks: Sequence[str], into: list[str]) -> Parse[bool]:
        """Passes on the text before any of the marks, less its last white space. True at a mark."""
        space = ""
        while True:
            found = [at for mark in marks if (at := self.text.find(mark)) >= 0]
            if found or self.ended:
                end = min(found, default=len(self.text))
            else:
                end = min(partial_match(self.text, mark) for mark in marks)
            piece = self.take(end)
            if words := piece.rstrip():
                into.append(space + words)
                space = ""
            space += piece[len(words) :]
            if found:
                return True
            if self.ended:
                into.append(space)
                return False
            yield

    def through(self, mark: str) -> Parse[str | None]:
        """Takes text and the mark after it, and returns that text. None if the text ends first."""
        pieces = []
        while (at := self.text.find(mark)) < 0:
            if self.ended:
                self.text = ""
                return None
            pieces.append(self.take(partial_match(self.text, mark)))
            yield
        pieces.append(self.take(at + len(mark))[:at])
        return "".join(pieces)

    def rest(self, into: list[str]) -> Parse[None]:
        while True:
            into.append(self.take(len(self.text)))
            if self.ended:
                return
            yield

    def json_object(self, into: list[str]) -> Parse[bool]:
        """Passes on text from a brace to the one that closes it. False if the text ends first."""
        depth, quoted, escaped = 0, False, False
        while True:
            for at, character in enumerate(self.text):
                if escaped:
                    escaped = False
                elif quoted:
                    quoted, escaped = character != '"', character == "\\"
                else:
                    quoted = character == '"'
                    depth += (character == "{") - (character == "}")
                    if depth == 0:
                        into.append(self.take(at + 1))
                        return True
            into.append(self.take(len(self.text)))
            if self.ended:
                return False
            yield
