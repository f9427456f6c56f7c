"""Tokens to text, one token at a time, so that no result depends on how they were grouped."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence
from typing import Protocol

from tokenmill._text.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what a decoder gives for bytes that are not, or not yet, a character
# Before a token's text, it tells that from the same text spelt out. No decoder gives a surrogate.
TOKEN_SIGN = "\ud800"
_LONGEST_WAIT = 16  # A longer run of those is no character, and waiting would be quadratic.
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Detokenizer:
    """A token's text depends on the one before it, so each is decoded after some context."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_special_tokens: bool,
        shown: Collection[int] = (),
        signed: Collection[int] = (),
    ) -> None:
        """The special tokens in `shown` are never skipped. Those in `signed` get `TOKEN_SIGN`."""
        self._signed = signed
        self._tokenizer = tokenizer
        self._shown = shown
        self._skip_special_tokens = skip_special_tokens
        self._context: list[int] = []
        self._context_text = ""
        self._open: list[int] = []  # tokens since the text last ended on a whole character
        self._open_text = ""
        self._given = 0  # characters of `_open_text` already returned

    def __copy__(self) -> Detokenizer:
        twin = object.__new__(Detokenizer)
        vars(twin).update(vars(self), _open=list(self._open))
        return twin

    def follow(self, prompt: Sequence[int]) -> None:
        """Continues the prompt's text, where a decoder would drop a space that comes first."""
        self._context = _lead_in(self._tokenizer, prompt)
        self._context_text = self._tokenizer.decode(self._context)

    @property
    def held(self) -> int:
        """How many replacement characters the bytes that are held back would give."""
        return len(self._open_text) - self._given

    def add(self, token: int) -> str:
        """The whole characters that the token completes."""
        if token in self._signed:
            return self.flush() + TOKEN_SIGN + self._tokenizer.decode([token])
        if self._tokenizer._is_silent(
            token, self._skip_special_tokens and token not in self._shown
        ):
            return ""
        self._open.append(token)
        text = self._tokenizer.decode(self._context + self._open)
        if text.startswith(self._context_text):
            self._open_text = text[len(self._context_text) :]
        else:  # Byte fallback spoils a whole run of bytes for one that is incomplete.
            self._open_text = self._tokenizer.decode(self._open)
        whole = len(self._open_text.rstrip(_BROKEN))
        if not 0 < len(self._open_text) - whole < _LONGEST_WAIT:
            return self.flush()
        piece = self._open_text[self._given : whole]
        self._given = max(self._given, whole)
        if len(self._open) > _LONGEST_WAIT:
            self._shorten()
        return piece

    def _shorten(self) -> None:
        """In a run of tokens that each end inside a character, only the last few can matter."""
        held = self.held
        self._context, self._context_text = [], ""
        self._open = self._open[-max(held, _LONGEST_CHARACTER) :]
        self._open_text = self._tokenizer.decode(self._open)
        self._given = len(self._open_text) - held

    def flush(self) -> str:
        """What is held back, an unfinished character included."""
        piece = self._open_text[self._given :]
        if self._open:
            self._context, self._context_text = self._open, self._tokenizer.decode(self._open)
        self._open, self._open_text, self._given = [], "", 0
        return piece


def decode_whole(
    tokenizer: Tokenizer, tokens: list[int], skip_special_tokens: bool, prompt: Sequence[int] = ()
) -> str:
    """What a `Detokenizer` that follows `prompt` gives, in one call unless bytes are broken."""
    lead_in = _lead_in(tokenizer, prompt)
    text = tokenizer.decode(lead_in + tokens, skip_special_tokens)
    if _BROKEN not in text:
        return text[len(tokenizer.decode(lead_in)) :] if lead_in else text
    detokenizer = Detokenizer(tokenizer, skip_special_tokens)
    detokenizer.follow(prompt)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.flush()


def _lead_in(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """Any whole text will do. The prompt's own last token can be a part of a character."""
    return tokenizer._lead_in if prompt and not tokenizer._is_silent(prompt[-1], True) else []


class StopMatcher:
    """Cuts growing text at a stop string, holding back only what could still become one."""

    def __init__(self, stops: Sequence[str], include_stop: bool, min_tokens: int) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._min_tokens = min_tokens
        self._starts: list[int] = []  # where each token's text begins
        self._settled = 0  # characters that can be no part of a stop string
        self._tail = ""  # the text after those
        self._earliest = [0] * len(stops)  # where each can still begin, so no place is tried twice

    def add(self, piece: str, *, is_token: bool = True) -> str:
        """Takes one token's text, or text left over at the end. Returns what can be shown."""
        if is_token:
            self._starts.append(self._settled + len(self._tail))
        held = len(self._tail)
        text = self._tail + piece
        cut = end = len(text)
        if len(self._starts) > self._min_tokens:
            found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
            if found:
                end, cut = min(found)
                self.matched = text[cut:end]
            else:
                self._earliest = [
                    self._settled + partial_match(text, stop, earliest - self._settled)
                    for stop, earliest in zip(self._stops, self._earliest, strict=True)
                ]
                cut = min(self._earliest) - self._settled
        self._settled += cut
        self._tail = text[cut:]
        return text[held:end] if self._include_stop else text[:cut]

    def flush(self) -> str:
        """Ends the text without a match."""
        tail, self._tail = self._tail, ""
        return "" if self._include_stop else tail

    @property
    def shown_tokens(self) -> int:
        """How many tokens began in the text that was shown."""
        if self._include_stop:
            return len(self._starts)
        least = min(self._min_tokens, len(self._starts))
        return bisect.bisect_left(self._starts, self._settled, lo=least)


class Stops(Protocol):
    """What a choice needs of a `StopMatcher`."""

    matched: str | None

    def add(self, piece: str, *, is_token: bool = True) -> str: ...
    def flush(self) -> str: ...
    @property
    def shown_tokens(self) -> int: ...


def partial_match(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest end of `text` that begins `stop` starts; the length if there is none."""
    at = text.find(stop[0], max(0, earliest, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
