"""Parsing text that arrives in pieces, so that no result depends on where it was cut."""

import io
import re
from collections.abc import Generator
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
# A parser is a generator that yields when it needs more text.
Parse: TypeAlias = Generator[None, None, _T]

_SPACE = re.compile(r"[ \t\r\n]*")
_WINDOW = 128  # characters that one read copies


class Scanner:
    """A position in growing text. A pattern here is one class of characters and a star."""

    def __init__(self) -> None:
        self.at = 0
        self.size = 0
        self.ended = False
        self.is_cut = False  # The token limit ended the text, so the model had more to say.
        self.missed_text = False  # A look went past such an end. Parsers reset this.
        self._text = io.StringIO(newline="")  # Appends and slices without copying the rest.
        self._furthest = 0
        self._reread = 0

    def feed(self, text: str) -> None:
        self._text.seek(self.size)
        self.size += self._text.write(text)

    def end(self, is_cut: bool) -> None:
        self.ended, self.is_cut = True, is_cut

    def slice(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(end - start)

    def rewind(self, to: int) -> None:
        if self.at - to > _WINDOW:
            self._reread += self.at - to
            self._furthest = max(self._furthest, self.at)
        self.at = to

    @property
    def may_look_far(self) -> bool:
        """Whether to try a reading that can fail any distance ahead. Keeps the work linear."""
        return self._reread <= 2 * (self._furthest + self.at) + 2**14

    def arrived(self, pattern: re.Pattern[str]) -> str:
        """Takes some of a run without waiting. Empty where the run or the text so far ends."""
        found = pattern.match(self.slice(self.at, self.at + _WINDOW))
        assert found
        self.at += found.end()
        return found[0]

    def peek(self) -> Parse[str]:
        """The next character, or nothing at the end."""
        while self.at == self.size:
            if self.ended:
                self.missed_text = self.is_cut
                return ""
            yield
        return self.slice(self.at, self.at + 1)

    def accept(self, literal: str) -> Parse[bool]:
        while (there := self.slice(self.at, self.at + len(literal))) != literal:
            if not literal.startswith(there):
                return False
            if self.ended:
                self.missed_text = self.is_cut
                return False
            yield
        self.at += len(literal)
        return True

    def run(self, pattern: re.Pattern[str], limit: int | None = None) -> Parse[str]:
        """Takes a whole run, or its first `limit` characters."""
        start = self.at
        while limit is None or self.at - start < limit:
            if not ((yield from self.peek()) and self.arrived(pattern)):
                break
        if limit is not None:
            self.at = min(self.at, start + limit)
        return self.slice(start, self.at)

    def space(self) -> Parse[str]:
        return self.run(_SPACE)

    def after_space(self) -> Parse[str]:
        """The next character that is not white space, or nothing. Takes neither."""
        start = self.at
        yield from self.space()
        character = yield from self.peek()
        self.at = start
        return character

    def skip_rest(self) -> None:
        assert self.ended
        self.at = self.size
