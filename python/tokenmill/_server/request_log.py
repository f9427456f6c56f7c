"""A request's id, and its line in the log. Of what a client sent, only that id is ever shown."""

import re
import secrets
import select
import time
from dataclasses import dataclass, field
from datetime import datetime, timezone

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill import _log
from tokenmill._server.job import Job

_PLAIN_ID = re.compile(rb"[\w.:/+=@|~-]{1,128}")
_POLLED = {"/health", "/health_generate", "/version", "/metrics", "/prometheus/metrics"}


@dataclass
class Entry:
    """What the routes know about a request, and the middleware does not."""

    id: bytes
    route: str = "-"  # as the table spells it, since a path can hold any text
    outcome: str | None = None
    job: Job | None = None
    replica: int | None = None
    is_logged: bool = True
    began: float = field(default_factory=time.monotonic)


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope["tokenmill.entry"]
    return entry


class RequestLog:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, writes: bool, replica: int | None = None) -> None:
        self._app = app
        self._writes = writes
        self._replica = replica
        self._dropped = 0
        self._stderr = select.poll()
        self._stderr.register(2, select.POLLOUT)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        entry = Entry(_request_id(scope), replica=self._replica)
        scope["tokenmill.entry"] = entry
        status = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                # OpenAI's clients read the first, and Anthropic's the second.
                ids = (b"x-request-id", entry.id), (b"request-id", entry.id)
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._writes and entry.is_logged and (entry.route not in _POLLED or status != 200):
                self._write(_line(entry, scope["method"], status))
            entry.job = None  # An idle connection keeps its last scope.

    def _write(self, line: str) -> None:
        """A full pipe would stop the event loop, and so every request."""
        if self._stderr.poll(0) != [(2, select.POLLOUT)]:
            self._dropped += 1
            return
        if self._dropped:
            _log.warning(f"{self._dropped} requests were not logged: nothing read standard error")
            self._dropped = 0
        _log.info(line)


def new_id() -> bytes:
    return b"req_" + secrets.token_hex(16).encode()


def _request_id(scope: Scope) -> bytes:
    sent = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return sent if _PLAIN_ID.fullmatch(sent) else new_id()


def _line(entry: Entry, method: str, status: int | None) -> str:
    fields: dict[str, object] = {
        "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds")[:-6] + "Z",
        "id": entry.id.decode(),
        "method": method,
        "route": entry.route,
        "status": status,
        "outcome": entry.outcome,
        "replica": entry.replica,
        **(_work(entry.job) if entry.job else {}),
        "seconds": f"{time.monotonic() - entry.began:.3f}",
    }
    return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)


def _work(job: Job) -> dict[str, object]:
    """The times are those of the prompt that waited longest."""
    known = [request._metrics for request in job.requests if request._metrics]
    fields: dict[str, object] = {
        "prompt_tokens": sum(len(request.prompt_token_ids) for request in job.requests),
        "cached_tokens": sum(metrics[4] for metrics in known) if known else None,
        "output_tokens": job.output_tokens if known else None,
    }
    queued = [started - arrived for arrived, started, *_ in known if started]
    firsts = [first - arrived for arrived, _, first, *_ in known if first]
    for name, seconds in ("queue_seconds", queued), ("first_token_seconds", firsts):
        fields[name] = f"{max(seconds):.3f}" if seconds else None
    return fields
