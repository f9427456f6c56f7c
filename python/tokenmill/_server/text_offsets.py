"""Where each token begins in a completion's text. A character belongs to its first byte."""

import re
import unicodedata
from collections.abc import Sequence

from tokenmill._text.detokenizer import Detokenizer
from tokenmill._text.tokenizer import Tokenizer

_SPACE = re.compile(r"\s+")


class TextOffsets:
    """For text that is decoded from the tokens. They count on from chunk to chunk."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_special_tokens: bool,
        *,
        after: Sequence[int] = (),
        start: int = 0,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens)
        self._detokenizer.follow(after)
        self._decoded = start

    def locate(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            held = self._detokenizer.held
            piece = self._detokenizer.add(token)
            never_finished = min(held, len(piece) - len(piece.lstrip("\ufffd")))
            offsets.append(self._decoded + never_finished + (held > never_finished))
            self._decoded += len(piece)
        return offsets


def offsets_in_given(tokenizer: Tokenizer, tokens: list[int], text: str, framed: bool) -> list[int]:
    """For the text that the tokens were made from, which decoding need not give back."""
    before, after = map(len, tokenizer._framing) if framed else (0, 0)
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    offsets, at = [0] * before, 0
    for token in tokens[before : len(tokens) - after]:
        offsets.append(min(at + bool(detokenizer.held), len(text)))
        at = _end_of(detokenizer.add(token), text, at)
    return offsets + [len(text)] * after


def _end_of(piece: str, text: str, at: int) -> int:
    """A tokenizer may have added spaces, dropped some, or normalised characters."""
    if text.startswith(piece, at):
        return at + len(piece)
    if not (word := _comparable(piece)):
        return at
    space = _SPACE.match(text, at)
    start = space.end() if space else at
    for end in range(start + 1, min(start + 4 * len(piece), len(text)) + 1):
        if _comparable(text[start:end]) == word:
            return end
    return min(at + len(piece), len(text))


def _comparable(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()
