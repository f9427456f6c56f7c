"""Arguments written as in a Python call, or in Gemma's notation, turned into a JSON object."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tokenmill._server.replies.loose_json import LooseJson, Write, quoted
from tokenmill._server.replies.scanning import Parse, Scanner
from tokenmill._text.tool_formats import Notation

BARE_KEY = re.compile(r"[\w$.-]*")
_SPACED_KEY = re.compile(r"[\w$. -]*")
_COMMAS = re.compile(r"[, \t\r\n]*")
_PLAIN = re.compile(r"[^\"'\\}<]*")
_LONGEST_KEY = 128


class _Quotes(NamedTuple):
    open: str
    close: str
    has_escapes: bool


# Those that `LooseJson` does not read.
_PYTHON_QUOTES = [
    _Quotes(prefix + quote, quote, has_escapes=not prefix)
    for quote in ('"""', "'''", '"', "'")
    for prefix in ("r", "")
    if prefix or len(quote) > 1
]


def is_well_formed(arguments: str, notation: Notation) -> bool:
    """Whether the brackets close, and each string ends where a value or a key can."""
    quote = re.escape(notation.quote)
    string = f"{quote}.*?{quote}" if quote else r"""("|')(?:\\.|(?!\1)[^\\])*\1"""
    rest = re.sub(string, "\0", arguments, flags=re.DOTALL)
    return rest.endswith(notation.brackets[1]) and not re.search("[\"'<]|\0[^\0,:)}\\]\\s]", rest)


class NotationReader(LooseJson):
    """It reads JSON too, which a grammar forces where the notation cannot be checked."""

    def __init__(
        self, scanner: Scanner, notation: Notation, call_ends: Callable[[], Parse[bool]] | None
    ) -> None:
        super().__init__(scanner, call_ends)
        self._notation = notation
        quote = notation.quote
        self._quotes = [_Quotes(quote, quote, False)] if quote else _PYTHON_QUOTES
        self._bare_key = _SPACED_KEY

    def has_arguments(self) -> Parse[bool]:
        """Whether the bracket that comes next is empty, or holds code. Takes nothing."""
        scanner = self._scanner
        start = scanner.at
        scanner.at += 1
        found = (yield from scanner.after_space()) in (self._notation.brackets[1], *"{*\"'")
        found = found or bool((yield from self._keyword()))
        scanner.at = start
        return found

    def arguments(self, write: Write, names: Iterable[str]) -> Parse[None]:
        """From their bracket on. Values without keys get the `names` in turn."""
        scanner = self._scanner
        if not (yield from scanner.accept("(")):
            return (yield from self.value(write))
        yield from scanner.accept("**")
        if (yield from scanner.after_space()) == "{":
            yield from self.value(write)
            yield from scanner.space()
        else:
            yield from self._keywords(write, dict.fromkeys(names))
        yield from scanner.accept(")")

    def _keywords(self, write: Write, unused: dict[str, None]) -> Parse[None]:
        scanner, comma = self._scanner, ""
        write("{")
        while True:
            gap = yield from scanner.run(_COMMAS)
            following = yield from scanner.peek()
            if following in ")]}<`" or (comma and "," not in gap):
                break
            scanner.missed_text = False
            key = yield from self._keyword()
            if scanner.missed_text:
                return scanner.skip_rest()
            key = key or next(iter(unused), "")
            unused.pop(key, None)
            write(f"{comma}{quoted(key)}: ")
            yield from self.value(write)
            comma = ", "
        if following or not scanner.is_cut:
            write("}")

    def _keyword(self) -> Parse[str]:
        """Takes a key and the sign after it, or nothing."""
        scanner = self._scanner
        start = scanner.at
        yield from scanner.space()
        key = yield from scanner.run(BARE_KEY, _LONGEST_KEY)
        yield from scanner.space()
        if key and (yield from scanner.accept(self._notation.assign)):
            return key
        scanner.at = start
        return ""

    def _spaced(self, markup: str) -> str:
        return f"{markup.strip()} " if markup.strip() else ""

    def _take_quotes(self) -> Parse[_Quotes | None]:
        for quotes in self._quotes:
            if (yield from self._scanner.accept(quotes.open)):
                return quotes
        return None

    def _is_at_string(self) -> Parse[bool]:
        scanner = self._scanner
        start = scanner.at
        scanner.missed_text = False
        quotes = yield from self._take_quotes()
        scanner.at = start
        if (yield from super()._is_at_string()):
            return True
        if scanner.missed_text:  # The token limit cut the quote.
            scanner.skip_rest()
        return quotes is not None

    def _bare(self, write: Write) -> Parse[None]:
        yield from super()._bare(write)
        yield from self._scanner.accept(self._notation.quote)  # of a string that lost its first

    def _string(self, write: Write) -> Parse[None]:
        scanner = self._scanner
        if (quotes := (yield from self._take_quotes())) is None:
            return (yield from super()._string(write))
        write('"')
        while character := (yield from scanner.peek()):
            if plain := scanner.arrived(_PLAIN):
                write(quoted(plain)[1:-1])
                continue
            scanner.missed_text = False
            if (yield from scanner.accept(quotes.close)):
                break
            if scanner.missed_text:
                return scanner.skip_rest()
            if character in "}<" and self._call_ends and (yield from self._call_ends()):
                break
            scanner.at += 1
            if character == "\\" and quotes.has_escapes:
                write((yield from self._escape()))
            else:
                write(quoted(character)[1:-1])
        if character or not scanner.is_cut:
            write('"')
