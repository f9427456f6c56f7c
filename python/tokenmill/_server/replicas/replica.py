"""One replica as the front sees it, from its process's start to its end."""

import asyncio
import contextlib
import errno
import json
import os
import pickle
import shutil
import socket
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

import tokenmill
from tokenmill._server.replicas.balancing import Load
from tokenmill._server.replicas.worker import DRAIN, STOP, Facts, Orders

# It imports this very package.
_PROGRAM = (
    "import sys; sys.path[0] = sys.argv[1]; from tokenmill._server.replicas.worker import main; "
    "main(*map(int, sys.argv[2:]))"
)
_SOCKET = "socket"
_PROBE_SECONDS = 5
_SILENT_SECONDS = 60


class Call(NamedTuple):
    """A request without its body."""

    method: str
    target: str  # the path and the query, as they were sent
    headers: Sequence[tuple[str, str]] = ()


class Answer(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


def session_for(folder: Path) -> aiohttp.ClientSession:
    """It outlives a replica, whose last answers a slow client may still be reading."""
    return aiohttp.ClientSession(
        # A connection for each request, so none meets one that the replica is closing.
        connector=aiohttp.UnixConnector(str(folder / _SOCKET), force_close=True, limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


def was_unread(error: aiohttp.ClientError) -> bool:
    """A Unix socket is reset, and not just closed, only if its peer leaves bytes unread."""
    if isinstance(error, aiohttp.ClientConnectorError | ConnectionResetError):
        return True
    return isinstance(error, OSError) and error.errno in (errno.ECONNRESET, errno.EPIPE)


class Replica:
    facts: Facts  # These two are set once it is ready.
    load: Load

    def __init__(self, orders: Orders, session: aiohttp.ClientSession) -> None:
        self.number = orders.number
        self.is_up = False  # It has caught up with the others, and gets the operator's changes.
        self.lacks: set[str] = set()  # the names of tensors that the others have newer
        self.weights_version = 0  # by its own count
        self.error: str | None = None  # what it said of its failure
        self._orders = orders
        self._session = session
        self._is_ready = False

    @property
    def serves(self) -> bool:
        return self.is_up and not self.lacks

    @property
    def pid(self) -> int:
        return self._process.pid

    @contextlib.asynccontextmanager
    async def running(self, environment: Mapping[str, str]) -> AsyncIterator[None]:
        """The process and its files are gone when the block ends."""
        async with contextlib.AsyncExitStack() as stack:
            self._orders.folder.mkdir()
            stack.callback(shutil.rmtree, self._orders.folder, ignore_errors=True)
            control, theirs = map(stack.enter_context, socket.socketpair())
            await self._launch(theirs, environment)
            stack.push_async_callback(self._process.wait)
            stack.callback(self.kill)
            self._reader, self._writer = await asyncio.open_connection(sock=control, limit=2**24)
            stack.callback(self._writer.close)
            self._writer.write(pickle.dumps(self._orders))
            yield

    async def _launch(self, control: socket.socket, environment: Mapping[str, str]) -> None:
        with control, socket.socket(socket.AF_UNIX) as port:
            port.bind(str(self._orders.folder / _SOCKET))
            descriptors = control.fileno(), port.fileno()
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _PROGRAM, Path(tokenmill.__file__).parents[1]),
                *map(str, descriptors),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**os.environ, **environment},
                start_new_session=True,  # Ctrl-C is for the front, which drains.
            )

    async def becomes_ready(self) -> bool:
        if "facts" in (news := await self._news()):
            self.facts = Facts(**news["facts"])
            self.load = Load(self.facts.cache_tokens, self.facts.max_batch_size)
            self._is_ready = True
        return self._is_ready

    async def _news(self) -> dict[str, Any]:
        """Empty once its process has gone."""
        try:
            news: dict[str, Any] = json.loads(await self._reader.readline())
        except (OSError, ValueError):
            return {}
        self.error = news.get("error", self.error)
        return news

    async def end(self) -> str | None:
        """Waits for it, and tells what went wrong."""
        watching = asyncio.create_task(self._kill_if_silent()) if self._is_ready else None
        try:
            while await self._news():
                self.is_up = False
            self.is_up = False
            status = await self._process.wait()
        finally:
            if watching:
                watching.cancel()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        return self.error or (f"its process ended with {how}" if status else None)

    async def _kill_if_silent(self) -> None:
        """It is silent while it drains, too. Misses are counted, as the front can be suspended."""
        seconds, misses = self._orders.settings.drain_timeout + _SILENT_SECONDS, 0
        while misses * _PROBE_SECONDS < seconds:
            probe = self.ask(Call("GET", "/version"), seconds=_PROBE_SECONDS)
            answer, _ = await asyncio.gather(probe, asyncio.sleep(_PROBE_SECONDS))
            misses = 0 if answer else misses + 1
        self.error = f"it did not answer for {seconds:g} s"
        self.kill()

    def retire(self) -> None:
        """It finishes its open requests."""
        self._order(DRAIN)

    def stop(self) -> None:
        """It fails its open requests."""
        self._order(STOP)

    def _order(self, order: bytes) -> None:
        self.is_up = False
        if not self._is_ready:
            self.kill()
        elif not self._writer.is_closing():
            self._writer.write(order)

    def kill(self) -> None:
        self.is_up = False
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def open(self, call: Call, body: Any = None) -> aiohttp.ClientResponse:
        url = URL(f"http://replica{call.target}", encoded=True)
        return await self._session.request(
            call.method, url, headers=call.headers, data=body, allow_redirects=False
        )

    async def ask(
        self, call: Call, body: Any = None, seconds: float | None = None
    ) -> Answer | None:
        """None if it gives no whole answer."""

        async def exchange() -> Answer:
            async with await self.open(call, body) as answer:
                return Answer(answer.status, passed_on(answer), await answer.read())

        try:
            return await asyncio.wait_for(exchange(), seconds)
        except (aiohttp.ClientError, asyncio.TimeoutError):
            return None


_OWN_HEADERS = {b"connection", b"transfer-encoding", b"date", b"x-request-id", b"request-id"}


def passed_on(answer: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    """Its headers, less those that the front writes itself."""
    return [pair for pair in answer.raw_headers if pair[0].lower() not in _OWN_HEADERS]
