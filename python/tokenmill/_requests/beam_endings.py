"""Stop strings under beam search. The device must know beforehand which tokens would end a beam."""

from __future__ import annotations

import array
import bisect
import copy
from collections.abc import Callable

from tokenmill._text.detokenizer import Detokenizer, Stops
from tokenmill._text.tokenizer import Tokenizer


class StopTokens:
    """Finds the tokens whose bytes complete a stop string. Requests share it."""

    def __init__(
        self, tokenizer: Tokenizer, stops: list[str], is_silent: Callable[[int], bool]
    ) -> None:
        self._spellings = spellings = tokenizer._token_bytes
        self._in_order = tokenizer._tokens_by_bytes
        self._is_silent = is_silent
        self._stops = {stop: stop.encode() for stop in stops}
        self._longest = max(map(len, self._stops.values()))
        self._holding = {
            stop: [i for i, one in enumerate(spellings) if spelled in one and not is_silent(i)]
            for stop, spelled in self._stops.items()
        }

    def after(self, output: list[int]) -> dict[str, list[int]]:
        """By stop string, of those that one more token can complete."""
        tail = b""
        for token in reversed(output):
            if len(tail) >= self._longest:
                break
            if not self._is_silent(token):
                tail = self._spellings[token] + tail
        found = {}
        for stop, spelled in self._stops.items():
            tokens = list(self._holding[stop])
            for begun in range(1, min(len(spelled), len(tail) + 1)):
                if tail.endswith(spelled[:begun]):
                    tokens += self._beginning_with(spelled[begun:])
            if tokens:
                found[stop] = tokens
        return found

    def _beginning_with(self, start: bytes) -> list[int]:
        def head(token: int) -> bytes:
            return self._spellings[token][: len(start)]

        first = bisect.bisect_left(self._in_order, start, key=head)
        end = bisect.bisect_right(self._in_order, start, key=head)
        return [token for token in self._in_order[first:end] if not self._is_silent(token)]


class BeamEndings:
    """One request's. It runs on the engine's thread, for each beam at each step."""

    def __init__(
        self,
        stop_tokens: StopTokens,
        min_tokens: int,
        detokenizer: Detokenizer,
        new_matcher: Callable[[str], Stops] | None,
    ) -> None:
        """`new_matcher` is for a reply in parts of which a stop string does not count."""
        self._stop_tokens = stop_tokens
        self._min_tokens = min_tokens
        self._new_matcher = new_matcher
        self._start = detokenizer
        self._texts: dict[tuple[int, ...], tuple[str, Detokenizer]] = {}  # of the last two steps

    def __call__(self, output: list[int]) -> array.array[int]:
        text, detokenizer = self._read(tuple(output))
        endings = array.array("i")
        for stop, tokens in self._stop_tokens.after(output[self._min_tokens :]).items():
            if stop.startswith(" ") and len(text) < len(stop):  # A decoder may drop a first space.
                tokens = [one for one in tokens if stop in text + copy.copy(detokenizer).add(one)]
            if self._counts_after(text, stop):
                endings.extend(tokens)
        return endings

    def _read(self, output: tuple[int, ...]) -> tuple[str, Detokenizer]:
        known = output[:-1] if output[:-1] in self._texts else ()
        text, detokenizer = self._texts.get(known, ("", self._start))
        detokenizer = copy.copy(detokenizer)
        text += "".join(map(detokenizer.add, output[len(known) :]))
        self._texts = {key: one for key, one in self._texts.items() if len(key) >= len(output) - 1}
        self._texts[output] = text, detokenizer
        return text, detokenizer

    def _counts_after(self, text: str, stop: str) -> bool:
        if self._new_matcher is None:
            return True
        matcher = self._new_matcher(stop)
        matcher.add(text + stop)
        if not matcher.matched:
            matcher.flush()
        return matcher.matched is not None
