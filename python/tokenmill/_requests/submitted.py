"""What every request has, whether it generates or encodes: an id, an end, and ways to wait."""

from __future__ import annotations

import abc
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from tokenmill import _core
from tokenmill.errors import RequestError

if TYPE_CHECKING:
    import asyncio

Waiter: TypeAlias = "threading.Event | asyncio.Future[None]"


class _Dispatcher(Protocol):
    engine: _core.Engine

    def refuse_in_processor(self, action: str) -> None: ...


class Submitted(abc.ABC):
    # Defaults live on the class, because requests are made by the ten thousand.
    request_id = 0
    _aborted = False
    _cause: BaseException | None = None  # what a logits processor raised, or why it never ran
    _metrics: _core.Metrics | None = None

    # The dispatcher's side. It lets go of the first three when the request ends.
    _dispatcher: _Dispatcher | None = None
    _llm: object = None  # An open request keeps its LLM alive.
    _on_end: Callable[[Any], None] | None = None
    _ended = False
    _error: str | None = None

    def __init__(self, prompt: str | None, prompt_token_ids: list[int]) -> None:
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self._waiters: list[Waiter] = []

    @property
    def error(self) -> str | None:
        return self._error

    def abort(self) -> None:
        """Ends the request soon, with `finish_reason` "cancelled" unless it has ended already."""
        self._aborted = True
        if dispatcher := self._dispatcher:
            dispatcher.engine.cancel([self.request_id], None)

    def aborted(self) -> bool:
        return self._aborted

    @property
    @abc.abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The core's Request, but for the prompt."""

    @abc.abstractmethod
    def _deliver(self, response: _core.Response, engine: _core.Engine) -> None:
        """Runs on the dispatcher's thread, and calls `_end` for the final response."""

    def _end(self, error: str | None) -> None:
        on_end = self._on_end
        self._dispatcher = self._llm = self._on_end = None
        self._error = error
        self._ended = True
        if on_end:
            on_end(self)

    def _wait(self, ready: Callable[[], bool], timeout: float | None) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not ready():
            if self._dispatcher:
                self._dispatcher.refuse_in_processor("wait for a request")
            waiter = threading.Event()
            self._waiters.append(waiter)
            try:
                left = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
                if not ready() and not waiter.wait(left):
                    raise TimeoutError(f"request {self.request_id} did not end in {timeout} s")
            except KeyboardInterrupt:
                self.abort()
                raise
            finally:
                self._forget(waiter)

    async def _wait_async(self, ready: Callable[[], bool]) -> None:
        import asyncio

        while not ready():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            try:
                if not ready():
                    await waiter
            except asyncio.CancelledError:
                self.abort()
                raise
            finally:
                self._forget(waiter)

    def _forget(self, waiter: Waiter) -> None:
        with contextlib.suppress(ValueError):
            self._waiters.remove(waiter)

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise RequestError(self._error) from self._cause
