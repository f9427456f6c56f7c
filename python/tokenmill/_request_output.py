"""A request's future and stream."""

from __future__ import annotations

import array
import collections
import math
import threading
from collections.abc import Generator, Iterator, Sequence
from datetime import timedelta
from typing import Any

from tokenmill import _core
from tokenmill._images.layout import Expanded
from tokenmill._requests.beam_endings import BeamEndings
from tokenmill._requests.choice import Choice, Progress, Rows
from tokenmill._requests.logprob_entries import logprob_entry
from tokenmill._requests.options import RequestOptions
from tokenmill._requests.submitted import Submitted
from tokenmill._requests.thinking_budget import BudgetLeft
from tokenmill.executor import result
from tokenmill.executor.result import CompletionOutput


class RequestOutput(Submitted):
    """A request, from its submission on: wait for it, await it, or iterate over its stream.

    The dispatcher's thread only queues responses here, and looks for stop strings. Whoever reads
    the request turns them into text and outputs.
    """

    # Defaults live on the class, because requests are made by the ten thousand.
    _budgets: dict[int, BudgetLeft] | None = None  # by choice, on the engine's thread
    _endings: BeamEndings | None = None  # likewise, until the request ends
    _expanded: Expanded | None = None  # of a prompt with segments, until the request ends

    # The reader's side, under the lock.
    _choices: Sequence[Choice] = ()
    _outputs: list[CompletionOutput] | None = None
    _shown_all = False
    _iterated = False
    _yielded_end = False
    _prompt_logprobs: Sequence[Any] = ()
    _context_logits: Any = None

    def __init__(
        self, prompt: str | None, prompt_token_ids: list[int], options: RequestOptions
    ) -> None:
        super().__init__(prompt, prompt_token_ids)
        self._options = options
        self._lock = threading.Lock()
        # Responses, each with the progress of its choices if the dispatcher has read it.
        self._inbox: Any = collections.deque() if options.streaming else []

    def _budget_left(self, choice: int) -> BudgetLeft:
        budgets = self._budgets = self._budgets or {}
        if choice not in budgets and (budget := self._options.text_budget):
            budgets[choice] = BudgetLeft(budget, choice, self.prompt_token_ids)
        return budgets[choice]

    def _endings_of(self, beam: list[int]) -> array.array[int]:
        self._endings = self._endings or self._options.new_beam_endings(self.prompt_token_ids)
        return self._endings(beam)

    @property
    def outputs(self) -> list[CompletionOutput]:
        """The `n` choices; the likeliest first under `best_of`. A beam search may find fewer."""
        self._catch_up()
        return self._outputs or []

    @property
    def finished(self) -> bool:
        """Whether it has ended; for a stream, whether its end was read."""
        return self._shown_all or (self._ended and not self._options.streaming)

    @property
    def context_logits(self) -> Any:
        """float32 [prompt, vocab] under `return_context_logits`."""
        self._catch_up()
        return self._context_logits

    @property
    def cached_tokens(self) -> int:
        """How many prompt tokens the prefix cache supplied."""
        self._catch_up()
        return self._metrics[4] if self._metrics else 0

    @property
    def avg_decoded_tokens_per_iter(self) -> float | None:
        self._catch_up()
        return self._metrics[5] / self._metrics[6] if self._metrics and self._metrics[6] else None

    @property
    def id(self) -> int:
        return self.request_id

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Waits for the end. A TimeoutError leaves the request running."""
        self._wait(lambda: self._ended, timeout)
        return self._finish()

    async def aresult(self) -> RequestOutput:
        await self._wait_async(lambda: self._ended)
        return self._finish()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[RequestOutput]:
        return self

    def __next__(self) -> RequestOutput:
        self._wait(self._can_step, None)
        if not self._step():
            raise StopIteration
        return self

    def __aiter__(self) -> RequestOutput:
        return self

    async def __anext__(self) -> RequestOutput:
        await self._wait_async(self._can_step)
        if not self._step():
            raise StopAsyncIteration
        return self

    def __repr__(self) -> str:
        return (
            f"RequestOutput(request_id={self.request_id}, prompt={self.prompt!r}, "
            f"prompt_token_ids={self.prompt_token_ids}, outputs={self.outputs}, "
            f"finished={self.finished})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A finished request can be pickled and copied."""
        if not self._ended:
            raise TypeError(f"request {self.request_id} is still running: call result() first")
        self._show(everything=True)
        dropped = ("_options", "_lock", "_waiters", "_inbox", "_cause", "_budgets")
        return {name: value for name, value in vars(self).items() if name not in dropped}

    # The dispatcher's side.

    @property
    def _settings(self) -> dict[str, Any]:
        core, expanded = self._options.core, self._expanded
        return core if expanded is None else core | {"segments": expanded.segments}

    def _end(self, error: str | None) -> None:
        self._expanded = self._endings = None
        super()._end(error)

    def _deliver(self, response: _core.Response, engine: _core.Engine) -> None:
        progress = None
        if self._options.stops:
            if not self._choices:
                with self._lock:
                    self._make_outputs()
            progress = self._read(response)
            for index, step in progress:
                if isinstance(step.stop_reason, str):
                    engine.cancel([self.request_id], index)
        if progress != [] or response[1]:
            self._inbox.append((response, progress))
        if response[1]:
            self._end(response[2])

    def _read(self, response: _core.Response) -> list[tuple[int, Progress]]:
        # The core runs a little past a stop string before it is cancelled.
        choices = [(self._choices[news[0]], news) for news in response[3]]
        return [(news[0], choice.read(news)) for choice, news in choices if not choice.ended]

    # The reader's side.

    def _can_step(self) -> bool:
        return self._ended or (self._options.streaming and bool(self._inbox))

    def _finish(self) -> RequestOutput:
        if not self._shown_all and (self._iterated or self._options.streaming):
            self._show(everything=True)
        self._raise_if_failed()
        return self

    def _step(self, count: int = 1) -> bool:
        """Shows `count` more responses, if there are so many; false at the end."""
        if self._yielded_end:
            self._raise_if_failed()
            return False
        self._iterated = True
        if not self._shown_all:
            self._show(everything=not self._options.streaming, count=count)
        if self._shown_all:  # maybe by `result`, and then the diffs hold all that was left
            self._yielded_end = True
            self._raise_if_failed()
        return True

    def _catch_up(self) -> None:
        if self._ended and not self._iterated:
            self._show(everything=True)
        elif not self._outputs:
            with self._lock:
                self._make_outputs()

    def _make_outputs(self) -> None:
        if not self._outputs:
            options, prompt = self._options, self.prompt_token_ids
            self._choices = [Choice(index, options, prompt) for index in range(options.choices)]
            self._outputs = [choice.output for choice in self._choices[: options.params.n]]

    def _show(self, *, everything: bool, count: int = 1) -> None:
        if self._shown_all:
            return
        with self._lock:
            if self._shown_all:
                return
            self._make_outputs()
            for choice in self._choices:
                choice.mark_seen()
            if everything:
                entries = list(self._inbox)
                self._inbox.clear()
            else:
                entries = [self._inbox.popleft() for _ in range(min(count, len(self._inbox)))]
            for response, progress in entries:
                self._apply(response, self._read(response) if progress is None else progress)
            if everything or (entries[-1][0][1] if entries else self._ended):
                self._conclude()

    def _apply(self, response: _core.Response, progress: list[tuple[int, Progress]]) -> None:
        params, model = self._options.params, self._options.model
        *_, prompt_positions, context_logits, self._metrics = response[:7]
        if prompt_positions:
            count, simple = params.prompt_logprobs or 0, params.prompt_logprobs_simple_format
            by_rank = self._options.extras.packs_logprobs
            self._prompt_logprobs = [
                logprob_entry(at, count, simple, by_rank) for at in prompt_positions
            ]
        if context_logits is not None:
            rows = Rows("float32", model.vocab_size)
            rows.append(context_logits)
            self._context_logits = rows.first()
        for index, step in progress:
            self._choices[index].show(step)
        if params.prompt_logprobs is not None:
            for choice in self._choices:
                choice.show_prompt_logprobs(self._prompt_logprobs)
        if params.return_perf_metrics or model.return_perf_metrics:
            prompt = len(self.prompt_token_ids)
            metrics = _perf_metrics(self._metrics, prompt, model.tokens_per_block)
            for choice in self._choices:
                choice.output.request_perf_metrics = metrics

    def _conclude(self) -> None:
        if self._options.selects:
            ranked = [choice.output for choice in self._choices]
            ranked.sort(key=lambda output: -(output.cumulative_logprob or 0))
            self._outputs = ranked[: self._options.params.n]
        elif self._options.params.use_beam_search:
            self._outputs = [one.output for one in self._choices if one.ended] or self._outputs
        for index, output in enumerate(self._outputs or ()):
            output.index = index
            output.finish_reason = output.finish_reason or "cancelled"
        self._choices = ()
        self._shown_all = True


def _perf_metrics(metrics: _core.Metrics, prompt: int, block: int) -> result.RequestPerfMetrics:
    arrived, scheduled, first, last, cached, _, _, drafted, accepted = metrics
    later = (None if at is None else timedelta(seconds=at) for at in (scheduled, first, last))
    blocks, reused = math.ceil(prompt / block), math.ceil(cached / block)
    return result.RequestPerfMetrics(
        result.TimingMetrics(timedelta(seconds=arrived), *later),
        result.KvCacheMetrics(reused, blocks - reused, reused / blocks),
        result.SpeculativeDecodingMetrics(accepted / max(drafted, 1), accepted, drafted),
    )
