"""Noticing that a client has left."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from fastapi import Request
from starlette.types import Receive

from tokenmill._server.errors import ClientLeftError

_T = TypeVar("_T")


async def departure(receive: Receive) -> None:
    """Returns when the connection has closed. It drops whatever is unread of the body."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_connected(request: Request, work: Awaitable[_T]) -> _T:
    """Cancels the work if the client leaves first."""
    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(departure(request.receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientLeftError
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
