"""Takes a request from its first byte to the engine, within the server's limits."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response
from starlette.types import Scope

from tokenmill import LLM, _log
from tokenmill._requests.submitted import Submitted
from tokenmill._server import body_json
from tokenmill._server.departure import while_connected
from tokenmill._server.errors import ApiError, ClientLeftError
from tokenmill._server.intake import Intake
from tokenmill._server.job import Job
from tokenmill._server.keys import Caller, Keys
from tokenmill._server.metrics import Metrics
from tokenmill._server.reply import Json
from tokenmill._server.request_log import entry_of
from tokenmill._server.served_model import ServedModel
from tokenmill._server.settings import ServerSettings

Handler = Callable[[Request], Awaitable[Response]]
Route = tuple[str, str, Handler]  # with its method and path

_T = TypeVar("_T")
_LARGE_BODY = 256 * 1024
_HUGE_BODY = 2 * 2**20
_GUIDES = (b'format"', b'"tools"', b'"structured_outputs"', b'"guided_')
_IMAGES = (b'"image_url"', b'"image"', b'"video"')


class Service:
    """Used only on the event loop."""

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.settings = settings
        self.model = ServedModel(llm, settings)
        self.keys = Keys(settings)
        self.metrics = Metrics(llm, self.model.name, self._adapters_in_use)
        self._jobs: set[Job] = set()
        self._closed = False
        self.intake = Intake(settings)
        # Each kind of work has threads of its own, so ordinary requests pass the others. Checking a
        # body takes many times its size in memory, while a new grammar mostly waits for its trial.
        self._quick = ThreadPoolExecutor(4, "tokenmill-request")
        self._slow = ThreadPoolExecutor(4, "tokenmill-slow-request")
        self._huge = ThreadPoolExecutor(1, "tokenmill-huge-request")
        self._guided = ThreadPoolExecutor(32, "tokenmill-guided-request")
        self._images = ThreadPoolExecutor(4, "tokenmill-image-request")

    @property
    def failure(self) -> str | None:
        """Why the engine no longer runs."""
        dispatcher = self.llm._dispatcher
        return dispatcher.why_stopped if dispatcher.stopped else None

    @property
    def open_jobs(self) -> int:
        return len(self._jobs)

    def _adapters_in_use(self) -> dict[str, bool]:
        references = (job.requests[0]._settings.get("adapter") for job in self._jobs)
        used = {reference["id"] for reference in references if reference}
        known = filter(None, map(self.model.adapters.get, self.model.adapters.names()))
        return {adapter.name: adapter.lora_int_id in used for adapter in known}

    def caller(self, request: Request) -> Caller:
        """Raises unless the request has a key, where the server has any."""
        return self.keys.identify(request.headers)

    def require_operator(self, request: Request) -> None:
        self.keys.require_operator(request.headers)

    def check_health(self) -> None:
        if self.failure:
            raise ApiError(503, self.failure, code="engine_stopped")
        if self._closed:
            raise shutting_down()

    async def read(self, request: Request, use: Callable[[Json], _T]) -> _T:
        """Gives the request's JSON to `use`, on a worker thread."""
        async with self.intake.body(request) as data:
            pool = self._pool_for(data)
            result = asyncio.wrap_future(pool.submit(lambda: use(body_json.read_json(bytes(data)))))
            return await (result if pool is self._quick else while_connected(request, result))

    def _pool_for(self, body: bytearray) -> ThreadPoolExecutor:
        if self.model.facts.media.has_tower and any(name in body for name in _IMAGES):
            return self._images
        if len(body) > _LARGE_BODY:
            return self._huge if len(body) > _HUGE_BODY else self._slow
        return self._guided if any(name in body for name in _GUIDES) else self._quick

    async def in_thread(self, work: Callable[[], _T], *, slow: bool) -> _T:
        pool = self._slow if slow else self._quick
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def run(self, request: Request, submitted: Sequence[Submitted]) -> None:
        """Returns when all have ended well. They are cancelled if the client leaves."""
        self.begin(job := Job(submitted), request.scope)
        outcome = "failed"
        try:
            await while_connected(request, job.wait_for_end())
            if job.failure:
                raise job.failure
            self.check_health()
            outcome = "answered"
        except ClientLeftError:
            outcome = "abandoned"
            raise
        except Exception as error:
            raise job.failure or error from None
        finally:
            self.end(job, request.scope, outcome)

    def begin(self, job: Job, scope: Scope) -> None:
        self.check_health()
        self.llm._dispatcher.submit(job.requests, self.llm, None)
        self._jobs.add(job)
        self.metrics.accepted.inc()
        entry_of(scope).job = job

    def end(self, job: Job, scope: Scope, outcome: str) -> None:
        job.cancel()
        self._jobs.remove(job)
        self.metrics.record_end(job, outcome)
        entry_of(scope).outcome = outcome

    def close(self) -> None:
        """Fails the open requests, and all later ones."""
        self._closed = True
        for job in self._jobs:
            job.cancel(shutting_down())
        if self._jobs:
            _log.warning(f"cancelling {len(self._jobs)} open requests")

    def stop_threads(self) -> None:
        for pool in (self._quick, self._slow, self._huge, self._guided, self._images):
            pool.shutdown(cancel_futures=True)


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")
