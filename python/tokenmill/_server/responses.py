"""Answers on the wire."""

import asyncio
import functools
import time
import traceback
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from prometheus_client import Counter
from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from tokenmill import _log
from tokenmill._server.agents.errors import error_body
from tokenmill._server.departure import departure
from tokenmill._server.errors import ApiError, as_api_error
from tokenmill._server.reply import Reply
from tokenmill._server.service import Service

_SLICE_SECONDS = 0.0003
_PAUSE_SECONDS = 0.001
_ONE_WRITE = 2**20  # bytes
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


def error_response(refused: Counter, error: Exception, scope: Scope) -> Response:
    known = explain(error)
    # Its frames hold the body, in a cycle that would wait for the garbage collector.
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    refused.labels(known.status).inc()
    return json_response(error_body(known, scope["path"]), known.status, known.headers)


class ReplyResponse(Response):
    """Runs a reply, and cancels it when the client leaves."""

    def __init__(self, service: Service, reply: Reply) -> None:
        super().__init__()
        self._service = service
        self._reply = reply
        self._left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, reply = self._service, self._reply
        refused = service.metrics.refused
        try:
            service.begin(reply, scope)
        except Exception as error:
            return await error_response(refused, error, scope)(scope, receive, send)
        watcher = asyncio.create_task(self._watch(receive))
        outcome = "abandoned"
        try:
            if reply.streams:
                await self._stream(send)
            else:
                await self._answer(send)
            outcome = "abandoned" if self._left else "answered"
        except Exception as error:
            if self._left:
                return None
            outcome = "failed"
            if reply.streams:
                await send(_body(reply.failure_events(explain(error)), more=False))
            else:
                await error_response(refused, error, scope)(scope, receive, send)
        finally:
            watcher.cancel()
            service.end(reply, scope, outcome)

    async def _answer(self, send: Send) -> None:
        reply = self._reply
        await reply.wait_for_end()
        if self._left:
            return
        pieces = await self._service.in_thread(reply.whole, slow=reply.is_wordy)
        length = sum(map(len, pieces))
        headers = [(b"content-length", b"%d" % length), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while length > _ONE_WRITE:
            length -= len(piece := pieces.pop(0))
            await send(_body(piece, more=True))
            await asyncio.sleep(0)
        await send(_body(b"".join(pieces), more=False))

    async def _stream(self, send: Send) -> None:
        reply = self._reply
        await send(_STREAM_START)
        while not (reply.done or self._left):
            await reply.wait_for_news()
            events, is_last = reply.events(), False
            while not (is_last or self._left):
                if reply.scores_prompts:  # An event can then be as long as a prompt.
                    write = functools.partial(_take_slice, events)
                    chunk, is_last = await self._service.in_thread(write, slow=True)
                else:
                    chunk, is_last = _take_slice(events)
                if chunk or (is_last and reply.done):
                    await send(_body(chunk, more=not (is_last and reply.done)))
                self._service.metrics.record_progress(reply)
                if not is_last:  # Other threads need the GIL and a core too.
                    await asyncio.sleep(_PAUSE_SECONDS if self._service.open_jobs > 1 else 0)
                elif reply.has_news:
                    await asyncio.sleep(0)  # No wait above need have let other requests run.

    async def _watch(self, receive: Receive) -> None:
        await departure(receive)
        self._left = True
        self._reply.cancel()


def _take_slice(events: Iterator[bytes]) -> tuple[bytes, bool]:
    """The events that one turn on the loop has time for, and whether they are the last."""
    taken, deadline = [], time.perf_counter() + _SLICE_SECONDS
    for event in events:
        taken.append(event)
        if time.perf_counter() > deadline:
            return b"".join(taken), False
    return b"".join(taken), True


def _body(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
