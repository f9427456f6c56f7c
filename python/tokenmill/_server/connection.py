"""One client's connection, which may not hold the server's memory or pages for long."""

import asyncio
from typing import Any, ClassVar

from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenmill._server.errors import ApiError
from tokenmill._server.request_log import new_id
from tokenmill._server.settings import MAX_HEADER_BYTES


class Connection(HttpToolsProtocol):
    """Drops a client that stops reading, or does not finish its request, for `patience` seconds."""

    patience: ClassVar[float]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._header_bytes: int | None = 0  # None within a body

    def _expect(self, what: str, seconds: float) -> None:
        if what not in self._deadlines:
            self._deadlines[what] = self.loop.call_later(seconds, self.transport.abort)

    def _settle(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect("headers", self.patience)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for what in list(self._deadlines):
            self._settle(what)

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is None:
            super().data_received(data)
            return
        self._expect("headers", self.patience)
        room = MAX_HEADER_BYTES - self._header_bytes
        self._header_bytes += min(len(data), room)
        super().data_received(data[:room])
        if self.transport.is_closing():
            return
        if self._header_bytes == MAX_HEADER_BYTES:
            self._refuse(431, f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes")
        elif len(data) > room:
            self.data_received(data[room:])

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._settle("headers")
        # The route answers a late body first. This ends one that is sent on after a refusal.
        self._expect("body", 2 * self.patience)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        self._settle("body")
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect("reading", self.patience)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._settle("reading")

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP")

    def _refuse(self, status: int, message: str) -> None:
        body = to_json(ApiError(status, message).body)
        head = b"HTTP/1.1 %d \r\ncontent-type: application/json\r\nconnection: close\r\n" % status
        head += b"x-request-id: %b\r\nrequest-id: %b\r\n" % ((new_id(),) * 2)
        self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self.transport.close()
