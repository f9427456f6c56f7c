"""Reading requests' bodies, within the limits of size, time and memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import IO

from fastapi import Request
from starlette.requests import ClientDisconnect

from tokenmill._server.errors import ApiError, ClientLeftError
from tokenmill._server.settings import BODIES_AT_ONCE, ServerSettings


class Intake:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._held = 0  # bytes

    @contextlib.asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """It counts against the limit for all bodies until the block ends, or until `release`."""
        data, seconds = bytearray(), self._settings.client_timeout
        try:
            try:
                await asyncio.wait_for(self._receive(request, data), seconds)
            except asyncio.TimeoutError:
                raise ApiError(408, f"the body did not arrive within {seconds:g} s") from None
            except ClientDisconnect:
                raise ClientLeftError from None
            yield data
        finally:
            self._held -= len(data)

    def release(self, data: bytearray) -> None:
        self._held -= len(data)
        data.clear()

    async def spool(self, request: Request, file: IO[bytes]) -> None:
        """A body of any size, which may take as long as it keeps coming."""
        pieces, seconds = request.stream(), self._settings.client_timeout
        try:
            while piece := await asyncio.wait_for(anext(pieces), seconds):
                await asyncio.to_thread(file.write, piece)
        except asyncio.TimeoutError:
            raise ApiError(408, f"the body stalled for {seconds:g} s") from None
        except ClientDisconnect:
            raise ClientLeftError from None
        file.flush()

    async def _receive(self, request: Request, data: bytearray) -> None:
        limit = self._settings.max_body_bytes
        too_large = f"the body is larger than the limit of {limit} bytes"
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        async for piece in request.stream():
            if len(data) + len(piece) > limit:
                raise ApiError(413, too_large)
            if self._held + len(piece) > BODIES_AT_ONCE * limit:
                raise ApiError(503, "too many requests are being read", code="queue_full")
            self._held += len(piece)
            data += piece
