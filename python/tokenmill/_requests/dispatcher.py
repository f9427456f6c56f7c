"""The core's engine, and the thread that hands its responses to their requests."""

from __future__ import annotations

import array
import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from tokenmill import _core, _log
from tokenmill._options.speculation import ask_drafter
from tokenmill._request_output import RequestOutput
from tokenmill._requests.processors import with_its_tensors
from tokenmill._requests.submitted import Submitted, Waiter
from tokenmill.errors import EngineNotReadyError, EngineStoppedError

if TYPE_CHECKING:
    import asyncio

# How long shutting down waits for one call of the user's code, and for the whole running step.
_CALLBACK_SECONDS = 3
_STEP_SECONDS = 10


class _OpenRequests:
    """The requests by id. The engine holds and calls this, so it must not lead back to it."""

    def __init__(self, batched_processor: Callable[..., Any] | None, drafter: Any) -> None:
        self.by_id: dict[int, Submitted] = {}
        # Held from submitting a request to entering it, so nobody meets an id that is not known.
        self.lock = threading.Lock()
        self.batched_processor = None
        if batched_processor is not None:
            self.batched_processor = with_its_tensors(batched_processor)
        self.drafter = drafter
        self.processing_thread: int | None = None
        self.processing_since = 0.0

    def _generating(self, request_id: int) -> RequestOutput | None:
        request = self.by_id.get(request_id)
        return request if isinstance(request, RequestOutput) else None

    @contextlib.contextmanager
    def _calling_user(self, ids: list[int]) -> Iterator[list[RequestOutput | None]]:
        """Gives the requests. What the user's code raises becomes the cause of their errors."""
        with self.lock:
            requests = list(map(self._generating, ids))
        self.processing_since, self.processing_thread = time.monotonic(), threading.get_ident()
        try:
            yield requests
        except BaseException as error:
            for request in filter(None, requests):
                request._cause = error
            raise
        finally:
            self.processing_thread = None

    def process_logits(self, rows: list[_core.LogitsRow], batched: bool) -> None:
        import numpy as np

        ids = [row[0] for row in rows]
        tokens = [[row[1]] for row in rows]
        logits = [np.frombuffer(row[2], np.float32).reshape(1, 1, -1) for row in rows]
        with self._calling_user(ids) as requests:
            if batched and self.batched_processor is not None:
                self.batched_processor(ids, logits, tokens, None, [None] * len(rows))
            elif request := requests[0]:
                for processor in request._options.processors:
                    processor(ids[0], logits[0], tokens[0], None, None)
                if request._options.text_budget:
                    request._budget_left(rows[0][3])(rows[0][1], logits[0])

    def draft(self, rows: list[_core.DraftRow]) -> list[list[int]]:
        with self._calling_user([row[0] for row in rows]):
            return ask_drafter(self.drafter, rows)

    def may_end_thinking(self, request_id: int, choice: int, tokens: list[int]) -> bool:
        with self.lock:
            request = self._generating(request_id)
        ask = request._options.extras.may_end_thinking if request else None
        return ask is None or ask(choice, tokens)

    def beam_endings(self, request_id: int, output: list[int]) -> array.array[int]:
        with self.lock:
            request = self._generating(request_id)
        return request._endings_of(output) if request else array.array("i")


def _load_engine(config: dict[str, Any], requests: _OpenRequests) -> _core.Engine:
    """On a daemon thread, so that Ctrl-C interrupts this one and the program need not wait."""
    loaded: Future[_core.Engine] = Future()

    def load() -> None:
        try:
            callbacks = requests.process_logits, requests.draft, requests.may_end_thinking
            loaded.set_result(_core.Engine(config, *callbacks, requests.beam_endings))
        except BaseException as error:
            loaded.set_exception(error)

    loader = threading.Thread(target=load, name="tokenmill-load", daemon=True)
    loader.start()
    loader.join()
    return loaded.result()


def _with_seed(settings: dict[str, Any], seeds: random.Random) -> dict[str, Any]:
    if "sampling" not in settings or settings["sampling"]["seed"] is not None:
        return settings
    return settings | {"sampling": settings["sampling"] | {"seed": seeds.getrandbits(64)}}


class Dispatcher:
    def __init__(
        self,
        config: dict[str, Any],
        batched_processor: Callable[..., Any] | None,
        drafter: Any,
        seed: int | None = None,
    ) -> None:
        # As text, since Random takes a number and its negative for the same.
        self._seeds = None if seed is None else random.Random(str(seed))
        self._open = _OpenRequests(batched_processor, drafter)
        self.engine = _load_engine(config, self._open)
        self._abandoned = False
        self.stopped = False
        self.why_stopped = "the engine has been shut down"
        # A daemon, because Python waits for other threads before it runs the exit handler that
        # stops this one.
        self._thread = threading.Thread(target=self._run, name="tokenmill-responses", daemon=True)
        self._thread.start()

    def submit(
        self,
        requests: Sequence[Submitted],
        llm: object,
        on_end: Callable[[Any], None] | None,
    ) -> None:
        """All of them or none. `on_end` runs on the dispatcher's thread."""
        prompts = [request.prompt_token_ids for request in requests]
        settings = [request._settings for request in requests]
        ids: list[int] = []
        try:
            with self._open.lock:
                if self._seeds:
                    settings = [_with_seed(one, self._seeds) for one in settings]
                self.engine.submit(prompts, settings, ids)
                for request_id, request in zip(ids, requests, strict=True):
                    request.request_id = request_id
                    request._dispatcher, request._llm, request._on_end = self, llm, on_end
                    self._open.by_id[request_id] = request
        except KeyboardInterrupt:
            self.engine.cancel(ids, None)
            raise

    def open_requests(self) -> list[Submitted]:
        with self._open.lock:
            return list(self._open.by_id.values())

    def refuse_in_processor(self, action: str) -> None:
        if self._open.processing_thread == threading.get_ident():
            raise RuntimeError(
                f"a drafter or a logits processor cannot {action}: the engine is waiting for it"
            )

    def shutdown(self) -> None:
        """An engine that does not stop is left to the dispatcher's thread, which outlives it."""
        if self._abandoned:
            return
        try:
            obstacle = self._stop_engine()
        except KeyboardInterrupt:
            self._abandon()
            raise
        if obstacle is not None:
            _log.warning(f"shutting down without waiting for {obstacle}")
            self._abandon()
            return
        self.stopped = True
        self._open.batched_processor = self._open.drafter = None
        # The last reference to an LLM can be a request, which ends on that very thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop_engine(self) -> str | None:
        """Returns what kept it from stopping. The waits are short, so that Ctrl-C gets through."""
        began = time.monotonic()
        while not self.engine.shutdown(100):
            now, calls = time.monotonic(), self._open
            waited = now - max(began, calls.processing_since)
            if calls.processing_thread is not None and waited > _CALLBACK_SECONDS:
                return "a logits processor or a drafter that does not return"
            # That thread ends with the last step. After it the engine only frees its memory.
            if self._thread.is_alive() and now - began > _STEP_SECONDS:
                return "the running step"
        return None

    def _abandon(self) -> None:
        self._abandoned = True
        self._fail_all(self.why_stopped)

    def _run(self) -> None:
        try:
            while True:
                self._deliver(self.engine.await_responses())
        except EngineStoppedError as error:
            self._fail_all(str(error))
        except BaseException as error:
            self.engine.shutdown(0)
            self._fail_all(f"handling a response failed: {error!r}")
            raise

    def _deliver(self, responses: list[_core.Response]) -> None:
        by_id = self._open.by_id
        with self._open.lock:
            requests = [by_id.get(response[0]) for response in responses]
        waiters: list[Waiter] = []
        try:
            for response, request in zip(responses, requests, strict=True):
                if request is None:  # Its submission was interrupted.
                    continue
                if response[7]:
                    request._cause = EngineNotReadyError(response[2])
                request._deliver(response, self.engine)
                if response[1]:
                    by_id.pop(response[0], None)
                waiters += request._waiters
        finally:
            _wake(waiters)

    def _fail_all(self, message: str) -> None:
        self.why_stopped = message
        self.stopped = True
        with self._open.lock:
            requests = list(self._open.by_id.values())
            self._open.by_id.clear()
        for request in requests:
            request._end(message)
            _wake(list(request._waiters))


def _wake(waiters: list[Waiter]) -> None:
    """Each event loop is woken once, however many of its streams have news."""
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for waiter in waiters:
        if isinstance(waiter, threading.Event):
            waiter.set()
        else:
            futures.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, waiting in futures.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, waiting)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
