"""What listens on sockets, and drains when it is told to stop."""

import abc
import asyncio
import logging
import math
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from tokenmill import _log
from tokenmill._server.connection import Connection
from tokenmill._server.settings import ServerSettings

_LAST_WORDS_SECONDS = 3  # for the errors that end a drain to reach their clients
_KEEP_ALIVE_SECONDS = 75  # above what clients and proxies keep, so that they close first


class Listener(uvicorn.Server, abc.ABC):
    def __init__(
        self, app: ASGIApp, settings: ServerSettings, sockets: list[socket.socket]
    ) -> None:
        self._settings = settings
        self._sockets = sockets
        self._hurried = False
        patient = type("Connection", (Connection,), {"patience": settings.client_timeout})
        config = uvicorn.Config(
            app,
            http=patient,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.drain_timeout) + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    @property
    def failure(self) -> str | None:
        """Why it cannot go on."""
        return None

    @abc.abstractmethod
    def fail_requests(self) -> None:
        """The open ones, and all later ones."""

    def say(self, news: str) -> None:
        _log.info(news)

    def announce(self) -> None:
        host, port = self._sockets[-1].getsockname()[:2]
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        self.say(f"serving {self._settings.model_names[0]} at {url}")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.announce()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.failure is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain."""
        self._hurried |= self.should_exit
        self.should_exit = True

    def stop(self, *, drains: bool) -> None:
        """Any thread may call it."""
        self._hurried |= not drains
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._end_drain())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    async def _end_drain(self) -> None:
        seconds, now = self._settings.drain_timeout, asyncio.get_running_loop().time
        end = now() + seconds
        if not self.failure:
            self.say(f"stopping: open requests have {seconds:g} s to finish")
        while now() < end and not (self._hurried or self.failure):
            await asyncio.sleep(0.05)
        self.fail_requests()
        await asyncio.sleep(_LAST_WORDS_SECONDS - 1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
