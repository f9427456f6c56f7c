"""Sends a workload through an LLM and times each request."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tokenmill import LLM, RequestOutput, SamplingParams
from tokenmill._bench.dataset import Task
from tokenmill._requests.options import CallOptions
from tokenmill._requests.progress import progress_bar

_WARMUP_TOKENS = 16


@dataclass(frozen=True)
class Load:
    """When requests are sent. By default all are queued at once."""

    concurrency: int | None = None
    request_rate: float | None = None  # Poisson arrivals per second
    duration: float | None = None  # seconds after which no more are sent
    streaming: bool = False
    seed: int = 0


@dataclass(slots=True)
class Timing:
    """One finished request, on the clock of time.monotonic()."""

    task: Task
    sent: float
    first_token: float
    ended: float
    choices: list[list[int]]

    @property
    def output_tokens(self) -> int:
        return sum(map(len, self.choices))

    @property
    def seconds_per_token(self) -> float | None:
        """After the first token."""
        later = max(map(len, self.choices)) - 1
        return (self.ended - self.first_token) / later if later > 0 else None


@dataclass
class Run:
    load: Load
    timings: list[Timing] = field(default_factory=list)
    iterations: list[dict[str, Any]] = field(default_factory=list)
    totals: dict[str, int] = field(default_factory=dict)  # the growth of the engine's counters


def warm_up(llm: LLM, tasks: list[Task], params: SamplingParams, count: int) -> float | None:
    """Runs short requests that the real ones cannot reuse, and reads all adapters to the host.

    Returns when the first token came.
    """
    first_tokens = []
    for task in itertools.islice(itertools.cycle(tasks), count):
        tokens = max(min(task.output_tokens, _WARMUP_TOKENS), params.min_tokens or 0)
        short = dataclasses.replace(params, max_tokens=tokens, return_perf_metrics=True)
        request = llm.generate(
            task.input_ids, short, use_tqdm=False, lora_request=task.adapter, cache_salt="warm-up"
        )
        first_tokens.append(_first_token_time(request))
    if count > 0:
        adapters = {task.adapter.lora_int_id: task.adapter for task in tasks if task.adapter}
        with ThreadPoolExecutor() as threads:
            list(threads.map(llm.load_lora_adapter, adapters.values()))
    return min(first_tokens, default=None)


def measure(llm: LLM, tasks: list[Task], params: SamplingParams, load: Load) -> Run:
    run = Run(load)
    before = llm._dispatcher.engine.statistics()
    _take_iterations(llm)
    with progress_bar("Requests", len(tasks)) as count:
        asyncio.run(_Sender(llm, params, run, count).send(tasks))
    run.iterations += _take_iterations(llm)
    after = llm._dispatcher.engine.statistics()
    run.totals = {name: after[name] - before[name] for name in after}
    return run


class _Sender:
    def __init__(
        self, llm: LLM, params: SamplingParams, run: Run, count: Callable[[], None]
    ) -> None:
        self._llm = llm
        self._params = params
        self._run = run
        self._count = count
        self._open: set[asyncio.Task[None]] = set()
        self._ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

    async def send(self, tasks: list[Task]) -> None:
        load = self._run.load
        params = {
            length: dataclasses.replace(self._params, max_tokens=length, return_perf_metrics=True)
            for length in {task.output_tokens for task in tasks}
        }
        arrivals = _arrivals(len(tasks), load)
        start = time.monotonic()
        sent, last = 0, len(tasks)
        while sent < last or self._open:
            now = time.monotonic() - start
            if sent and load.duration is not None and now >= load.duration:
                last = sent
            room = min(last, sent + (load.concurrency or last) - len(self._open))
            due = sent
            while due < room and arrivals[due] <= now:
                due += 1
            if due > sent:
                self._submit(tasks[sent:due], params)
                sent = due
            if sent < last or self._open:
                await self._await_end(start + arrivals[sent] if sent < room else math.inf)
            self._run.iterations += _take_iterations(self._llm)

    def _submit(self, tasks: list[Task], params: dict[int, SamplingParams]) -> None:
        """`LLM.generate` without its wait."""
        sent = time.monotonic()
        requests = self._llm._start(
            [task.input_ids for task in tasks],
            CallOptions(
                [params[task.output_tokens] for task in tasks],
                lora_request=[task.adapter for task in tasks],
            ),
            streaming=self._run.load.streaming,
        )
        for task, request in zip(tasks, requests, strict=True):
            follower = asyncio.create_task(self._follow(task, request, sent))
            follower.add_done_callback(self._ended.put_nowait)
            self._open.add(follower)

    async def _await_end(self, deadline: float) -> None:
        """Returns when requests have ended, at the deadline, or after a second."""
        try:
            timeout = min(deadline - time.monotonic(), 1)
            ended = [await asyncio.wait_for(self._ended.get(), timeout)]
        except asyncio.TimeoutError:
            ended = []
        while not self._ended.empty():
            ended.append(self._ended.get_nowait())
        for follower in ended:
            self._open.remove(follower)
            follower.result()
            self._count()

    async def _follow(self, task: Task, request: RequestOutput, sent: float) -> None:
        first_token = None
        async for _ in request:
            first_token = first_token or time.monotonic()
        ended = time.monotonic()
        if first_token is None or not self._run.load.streaming:
            first_token = _first_token_time(request)
        choices = [output.token_ids for output in request.outputs]
        self._run.timings.append(Timing(task, sent, first_token, ended, choices))


def _arrivals(count: int, load: Load) -> list[float]:
    if load.request_rate is None:
        return [0.0] * count
    draw = random.Random(load.seed).expovariate
    gaps = (draw(load.request_rate) for _ in range(count - 1))
    return list(itertools.accumulate(gaps, initial=0.0))


def _first_token_time(request: RequestOutput) -> float:
    metrics = request.outputs[0].request_perf_metrics
    if metrics is None or metrics.timing_metrics.first_token_time is None:
        raise RuntimeError(f"request {request.request_id} ended without a token")
    return metrics.timing_metrics.first_token_time.total_seconds()


def _take_iterations(llm: LLM) -> list[dict[str, Any]]:
    return llm.get_stats(timeout=0) if llm.args.enable_iter_perf_stats else []
