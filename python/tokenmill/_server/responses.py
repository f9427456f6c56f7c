"""Answers on the wire."""

import asyncio
import traceback
from typing import Any

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from tokenmill import _log
from tokenmill._server.errors import ApiError, as_api_error
from tokenmill._server.job import Job
from tokenmill._server.service import Service

_STREAM_START = {
    "type": "http.response.start",
    "status": 200,
    "headers": [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ],
}


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), status, headers, "application/json")


def explain(error: Exception) -> ApiError:
    if known := as_api_error(error):
        return known
    _log.error("a request failed:\n" + "".join(traceback.format_exception(error)).rstrip())
    return ApiError(500, "the server failed on this request; its log has the cause")


def error_response(service: Service, error: Exception) -> Response:
    known = explain(error)
    service.metrics.refused.labels(known.status).inc()
    return json_response(known.body, known.status, known.headers)


class JobResponse(Response):
    """Runs a job, and cancels it when the client leaves."""

    def __init__(self, service: Service, job: Job) -> None:
        super().__init__()
        self._service = service
        self._job = job
        self._left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, job = self._service, self._job
        try:
            service.begin(job)
        except Exception as error:
            return await error_response(service, error)(scope, receive, send)
        watcher = asyncio.create_task(self._watch(receive))
        outcome = "abandoned"
        try:
            if job.streams:
                await self._stream(send)
            else:
                await job.wait_for_end()
                whole = await service.in_thread(job.whole, slow=job.is_wordy)
                await Response(whole, media_type="application/json")(scope, receive, send)
            outcome = "abandoned" if self._left else "answered"
        except Exception as error:
            if self._left:
                return None
            outcome = "failed"
            if job.streams:
                event = b"data: %b\n\n" % to_json(explain(error).body)
                await send({"type": "http.response.body", "body": event})
            else:
                await error_response(service, error)(scope, receive, send)
        finally:
            watcher.cancel()
            service.end(job, outcome)

    async def _stream(self, send: Send) -> None:
        job = self._job
        await send(_STREAM_START)
        while not job.done:
            await job.wait_for_news()
            if job.scores_prompts:  # A chunk can then be as long as a prompt.
                events = await self._service.in_thread(job.events, slow=True)
            else:
                events = job.events()
            if events:
                await send(
                    {"type": "http.response.body", "body": events, "more_body": not job.done}
                )
            if job.has_news:
                await asyncio.sleep(0)  # Neither wait above would let other requests run.

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._left = True
        self._job.cancel()
