"""A request's way to one replica, and its answer's way back."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable

import aiohttp
from fastapi import Request, Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from tokenmill._server.agents.errors import anthropic_error
from tokenmill._server.departure import while_connected
from tokenmill._server.errors import ApiError, ClientLeftError
from tokenmill._server.replicas.replica import Call, Replica, passed_on
from tokenmill._server.request_log import entry_of

_HOP_HEADERS = {"connection", "expect", "host", "keep-alive", "te", "trailer", "upgrade"}
_OWN_HEADERS = _HOP_HEADERS | {"content-length", "transfer-encoding", "x-request-id"}


def call_of(request: Request) -> Call:
    scope = request.scope
    target = scope["raw_path"] + (b"?" + query if (query := scope["query_string"]) else b"")
    headers = [pair for pair in request.headers.items() if pair[0] not in _OWN_HEADERS]
    headers.append(("x-request-id", entry_of(scope).id.decode()))
    return Call(request.method, target.decode("latin-1"), headers)


def died(replica: Replica) -> ApiError:
    return ApiError(503, f"replica {replica.number} has died", code="engine_stopped")


class Relay(Response):
    """Passes an answer on as it comes. Closing it makes the replica cancel the request."""

    def __init__(
        self, replica: Replica, answer: aiohttp.ClientResponse, on_end: Callable[[], None]
    ) -> None:
        super().__init__()
        self._replica = replica
        self._answer = answer
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientLeftError):
                await while_connected(Request(scope, receive), self._pass_on(scope, send))
        finally:
            self._answer.close()
            self._on_end()

    async def _pass_on(self, scope: Scope, send: Send) -> None:
        answer = self._answer
        headers = passed_on(answer)
        await send({"type": "http.response.start", "status": answer.status, "headers": headers})
        streams = answer.content_type == "text/event-stream"
        first = last = end = b""
        try:
            async for last in _whole_events(answer) if streams else answer.content.iter_any():
                first = first or last
                await send({"type": "http.response.body", "body": last, "more_body": True})
        except aiohttp.ClientError:
            entry = entry_of(scope)
            entry.is_logged, entry.outcome = True, "failed"
            if not streams:
                return  # The connection closes, short of its length.
            end = _failure_event(scope["path"], died(self._replica), first, last)
        await send({"type": "http.response.body", "body": end, "more_body": False})


async def _whole_events(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """All that have arrived, so that an error can follow any of them."""
    rest = bytearray()
    async for piece in answer.content.iter_any():
        if not rest and piece.endswith(b"\n\n"):
            yield piece
            continue
        rest += piece
        if (cut := rest.rfind(b"\n\n", max(len(rest) - len(piece) - 1, 0)) + 2) > 1:
            yield bytes(rest[:cut])
            del rest[:cut]


def _failure_event(path: str, error: ApiError, first: bytes, last: bytes) -> bytes:
    """In the route's protocol. `first` and `last` are runs of the events that were sent."""
    if path == "/v1/messages":
        return b"event: error\ndata: %b\n\n" % to_json(anthropic_error(error))
    if path != "/v1/responses" or not first:
        return b"data: %b\n\n" % to_json(error.body)
    created, latest = (
        json.loads(event.partition(b"data: ")[2])
        for event in (first.split(b"\n\n", 1)[0], last.rsplit(b"\n\n", 2)[-2])
    )
    failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
    event = {
        "type": "response.failed",
        "response": created["response"] | failure,
        "sequence_number": latest["sequence_number"] + 1,
    }
    return b"event: response.failed\ndata: %b\n\n" % to_json(event)
