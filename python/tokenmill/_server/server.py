"""Listening, draining and stopping."""

import asyncio
import errno
import ipaddress
import logging
import math
import socket
from types import FrameType

import uvicorn

from tokenmill import LLM, SamplingParams, _log
from tokenmill._server.connection import Connection
from tokenmill._server.routes import make_app
from tokenmill._server.service import Service
from tokenmill._server.settings import ServerSettings
from tokenmill.errors import EngineStoppedError

_LAST_WORDS_SECONDS = 3  # for the errors that end a drain to reach their clients
_KEEP_ALIVE_SECONDS = 75  # above what clients and proxies keep, so that they close first


def bind(host: str, port: int, *, beyond_loopback: bool = False) -> list[socket.socket]:
    """A socket for each of the host's addresses. They refuse connections until the server runs."""
    sockets: list[socket.socket] = []
    try:
        found = dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        is_local = all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
        if not (is_local or beyond_loopback):
            raise ValueError(
                f"--host {host} lets other machines use this server, and it has no keys: give "
                "--api-key, or --allow-unauthenticated if that is meant"
            )
        for number, (family, kind, protocol, _, address) in enumerate(found, 1):
            try:
                sockets.append(_bound(family, kind, protocol, (address[0], port, *address[2:])))
                port = sockets[0].getsockname()[1]
            except OSError as error:  # localhost names ::1 even where IPv6 is off.
                absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                if not absent or (number == len(found) and not sockets):
                    raise
    except OSError as error:
        for one in sockets:
            one.close()
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return sockets


def _bound(family: int, kind: int, protocol: int, address: tuple[object, ...]) -> socket.socket:
    one = socket.socket(family, kind, protocol)
    try:
        one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        one.bind(address)
    except OSError:
        one.close()
        raise
    return one


class Server(uvicorn.Server):
    def __init__(self, llm: LLM, settings: ServerSettings, sockets: list[socket.socket]) -> None:
        self._service = Service(llm, settings)
        self._sockets = sockets
        self._hurried = False
        patient = type("Connection", (Connection,), {"patience": settings.client_timeout})
        config = uvicorn.Config(
            make_app(self._service),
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
        llm.generate(
            [0], SamplingParams(max_tokens=2, ignore_eos=True), False, cache_salt="warm-up"
        )

    def serve_until_stopped(self) -> None:
        """Returns after a drain. Raises if the engine has died, or has lost track of memory."""
        try:
            self.run(self._sockets)
        finally:
            self._service.stop_threads()
        if failure := self._service.failure:
            raise EngineStoppedError(failure)
        self._service.llm._dispatcher.engine.audit()
        _log.info("stopped, with a clean audit of the scheduler")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self._sockets[-1].getsockname()[:2]
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        _log.info(f"serving {self._service.model.name} at {url}")

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.failure is not None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain."""
        self._hurried = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.create_task(self._end_drain())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    async def _end_drain(self) -> None:
        seconds, now = self._service.settings.drain_timeout, asyncio.get_running_loop().time
        end = now() + seconds
        if not self._service.failure:
            _log.info(f"stopping: open requests have {seconds:g} s to finish")
        while now() < end and not (self._hurried or self._service.failure):
            await asyncio.sleep(0.05)
        self._service.close()
        await asyncio.sleep(_LAST_WORDS_SECONDS - 1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
