"""One choice, from the core's tokens to what the user sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

from tokenmill import _core
from tokenmill._requests.logprob_entries import PackedEntries, chosen_logprob, logprob_entry
from tokenmill._requests.options import RequestOptions
from tokenmill._text.detokenizer import Detokenizer, StopMatcher, Stops, decode_whole
from tokenmill.executor.result import CompletionOutput

_REASONS: dict[int, Literal["stop", "length", "cancelled"]] = {
    _core.END_TOKEN: "stop",
    _core.STOP_TOKEN: "stop",
    _core.STOP_SEQUENCE: "stop",
    _core.LENGTH: "length",
    _core.CANCELLED: "cancelled",
}


class Progress(NamedTuple):
    """How far a choice may be shown after one response."""

    new_text: str
    tokens: int  # in all
    finish_reason: Literal["stop", "length", "cancelled"] | None
    stop_reason: int | str | None


class Choice:
    """`read` takes in the core's news and `show` passes it on, later and maybe on another thread.

    They share only what is appended to, so `output` never changes under a user who is reading it.
    """

    def __init__(self, index: int, options: RequestOptions, prompt: list[int]) -> None:
        params, tokenizer = options.params, options.model.tokenizer
        self.output = CompletionOutput(index)
        if options.extras.packs_logprobs and params.logprobs is not None:
            self.output.logprobs = cast(list[Any], PackedEntries([], params.logprobs))
        self.ended = False
        self._options = options
        self._echo = [] if params.exclude_input_from_output else prompt
        self._tokens: list[int] = []
        self._positions: list[_core.Position] = []
        self._logits = Rows("float32", options.model.vocab_size)
        self._routes = Rows("int16", *options.model.routes_shape)
        self._prompt_length = len(prompt)
        self._cumulative_logprob: float | None = None
        self._shown = 0

        self._tokenizer = tokenizer if params.detokenize or options.stops else None
        self._detokenizer: Detokenizer | None = None
        self._matcher: Stops | None = None
        self._echo_text = ""
        self._follows = prompt[-1:] if options.extras.continues_prompt and not self._echo else []
        shown, signed = options.shown_tokens, options.extras.signed_tokens
        if self._tokenizer and (options.streaming or options.stops or self._echo or shown):
            skips = params.skip_special_tokens
            self._detokenizer = Detokenizer(self._tokenizer, skips, shown, signed)
            self._detokenizer.follow(self._follows)
            self._echo_text = "".join(map(self._detokenizer.add, self._echo))
        if options.stops:
            self._matcher = (options.extras.stop_matcher or StopMatcher)(
                options.stops, params.include_stop_str_in_output, params.min_tokens or 0
            )

    def read(self, news: _core.Choice) -> Progress:
        _, tokens, positions, logits, self._cumulative_logprob, reason, routes, layers = news
        params = self._options.params
        self._tokens += tokens
        self._positions += positions
        if logits is not None:
            self._logits.append(logits)
        if routes is not None:
            self._routes.append(routes)
        if layers is not None:
            self.output._layer_outputs += (layers,)
        self.ended = reason != _core.RUNNING

        kept = len(self._tokens)
        stop_reason: int | str | None = None
        if reason == _core.STOP_TOKEN:
            stop_reason = self._options.special_stops.get(tokens[-1], tokens[-1])
            if not params.include_stop_str_in_output:
                tokens, kept = tokens[:-1], kept - 1
        elif reason == _core.END_TOKEN and params.skip_special_tokens:
            tokens = tokens[:-1]  # Special by its role, whatever the tokenizer calls it.

        text, self._echo_text = self._echo_text + self._text(tokens), ""
        finish_reason = _REASONS.get(reason)
        if self._matcher and self._matcher.matched:
            self.ended, finish_reason, stop_reason = True, "stop", self._matcher.matched
            kept = self._matcher.shown_tokens
        elif self._matcher and not self.ended:
            kept = self._matcher.shown_tokens
        return Progress(text if params.detokenize else "", kept, finish_reason, stop_reason)

    def _text(self, tokens: list[int]) -> str:
        detokenizer, matcher = self._detokenizer, self._matcher
        if self._tokenizer is None:
            return ""
        if detokenizer is None:
            skip = self._options.params.skip_special_tokens
            return decode_whole(self._tokenizer, tokens, skip, self._follows)
        if matcher is None:
            text = "".join(map(detokenizer.add, tokens))
            return text + detokenizer.flush() if self.ended else text
        text = ""
        for token in tokens:
            text += matcher.add(detokenizer.add(token))
            if matcher.matched:
                return text
        if self.ended:
            text += matcher.add(detokenizer.flush(), is_token=False)
            if not matcher.matched:
                text += matcher.flush()
        return text

    def mark_seen(self) -> None:
        output = self.output
        output._seen = (len(output.text), len(output.token_ids), len(output.logprobs))

    def show(self, progress: Progress) -> None:
        output, params = self.output, self._options.params
        new = slice(self._shown, progress.tokens)
        self._shown = progress.tokens
        output.text += progress.new_text
        output.token_ids += self._echo + self._tokens[new]
        self._echo = []
        output.finish_reason, output.stop_reason = progress.finish_reason, progress.stop_reason

        positions = self._positions[new]
        if isinstance(output.logprobs, PackedEntries):
            output.logprobs.positions += positions
        elif params.logprobs is not None:
            simple = params.logprobs_simple_format
            output.logprobs += [logprob_entry(at, params.logprobs, simple) for at in positions]
        if self._options.searches:
            output.cumulative_logprob = self._cumulative_logprob
        elif params.logprobs is not None or self._options.selects:
            total = output.cumulative_logprob or 0.0
            for position in positions:
                total += chosen_logprob(position)
            output.cumulative_logprob = total
        elif (params.best_of or 0) > params.n:
            output.cumulative_logprob = self._cumulative_logprob
        if params.return_generation_logits:
            output.generation_logits = self._logits.first(progress.tokens)
        if params.return_routed_experts:
            positions_run = self._prompt_length + max(progress.tokens - 1, 0)
            output.routed_experts = self._routes.first(positions_run)

    def show_prompt_logprobs(self, entries: Sequence[Any]) -> None:
        """The prompt's entries come with choice 0's first token, which may follow this choice's."""
        params = self._options.params
        whole = len(entries) == self._prompt_length - 1
        if whole and self._positions and not self.output.prompt_logprobs:
            count, simple = params.prompt_logprobs or 0, params.prompt_logprobs_simple_format
            by_rank = self._options.extras.packs_logprobs
            first = logprob_entry(self._positions[0], count, simple, by_rank)
            self.output.prompt_logprobs = [*entries, first]


class Rows:
    """An array that grows by rows in amortised constant time."""

    def __init__(self, dtype: str, *row_shape: int) -> None:
        self._dtype = dtype
        self._row_shape = row_shape
        self._rows: Any = None
        self._count = 0

    def append(self, values: bytearray) -> None:
        import numpy as np

        new = np.frombuffer(values, self._dtype).reshape(-1, *self._row_shape)
        end = self._count + len(new)
        if self._rows is None:
            self._rows = new
        else:
            if end > len(self._rows):
                self._rows = np.resize(self._rows, (2 * end, *self._row_shape))
            self._rows[self._count : end] = new
        self._count = end

    def first(self, count: int | None = None) -> Any:
        return None if self._rows is None else self._rows[:count]
