"""Keeps the replicas running."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from tokenmill import LLM, _log
from tokenmill._server.replicas.changes import Changes
from tokenmill._server.replicas.devices import Share
from tokenmill._server.replicas.replica import Replica, session_for
from tokenmill._server.replicas.worker import Orders
from tokenmill._server.settings import ServerSettings

_FIRST_PAUSE_SECONDS = 0.5  # before a restart; it doubles while restarts do not last
_LONGEST_PAUSE_SECONDS = 30
_LASTING_SECONDS = 60
_EXIT_SECONDS = 20


class Supervisor:
    def __init__(
        self,
        open_llm: Callable[[dict[str, Any]], LLM],
        shares: Sequence[Share],
        settings: ServerSettings,
        folder: Path,
    ) -> None:
        self._open_llm = open_llm
        self._shares = shares
        self._settings = settings
        self._folder = folder
        self._sessions: list[aiohttp.ClientSession] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._stopping = asyncio.Event()
        self.replicas: dict[int, Replica] = {}  # those that have a process
        self.restarts = [0] * len(shares)
        self.has_started = False
        self.failure: str | None = None  # of the first start, or of the last exit
        is_local = shares[0].arguments.get("orchestrator_type") != "ray"
        self.changes = Changes(self.up, folder if is_local else None)

    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.is_up]

    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.serves]

    async def start(self, gives_up: Callable[[], bool]) -> None:
        """Returns when all are up, or one has failed."""
        for number in range(len(self._shares)):
            self._sessions.append(session_for(self._folder / str(number)))
            self._tasks.append(asyncio.create_task(self._keep(number)))
        while len(self.up()) < len(self._shares):
            if self.failure or gives_up():
                return
            await asyncio.sleep(0.02)
        self.has_started = True

    @property
    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    def stop_restarting(self) -> None:
        self._stopping.set()

    def fail_requests(self) -> None:
        self.stop_restarting()
        for replica in self.replicas.values():
            replica.stop()

    async def close(self) -> None:
        """No process is left."""
        self.fail_requests()
        _, late = await asyncio.wait(self._tasks, timeout=_EXIT_SECONDS)
        for replica in self.replicas.values() if late else ():
            replica.error = f"it did not stop within {_EXIT_SECONDS} s"
            replica.kill()
        await asyncio.gather(*self._tasks)
        await asyncio.gather(*(session.close() for session in self._sessions))

    async def _keep(self, number: int) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self.is_stopping:
            began = time.monotonic()
            try:
                fault = await self._run(number)
            except OSError as error:
                fault = f"it could not start: {error}"
            if self.is_stopping or not self.has_started:
                if fault or not self.is_stopping:
                    self.failure = self.failure or f"replica {number}: {fault or 'it has stopped'}"
                return
            pause = _FIRST_PAUSE_SECONDS if time.monotonic() - began > _LASTING_SECONDS else pause
            _log.error(f"replica {number} will be restarted: {fault or 'it has stopped'}")
            await self._rest(pause)
            # While the others sleep, a trainer has the memory that a start would take.
            while self.changes.is_asleep and self.up() and not self.is_stopping:
                await self._rest(_FIRST_PAUSE_SECONDS)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self.restarts[number] += 1

    async def _rest(self, seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)

    async def _run(self, number: int) -> str | None:
        """One process's life. Returns what went wrong."""
        share, folder = self._shares[number], self._folder / str(number)
        open_llm = functools.partial(self._open_llm, share.arguments)
        settings = dataclasses.replace(self._settings, replica=number)
        orders = Orders(number, open_llm, settings, _log.level(), folder)
        replica = Replica(orders, self._sessions[number])
        async with replica.running(share.environment):
            self.replicas[number] = replica
            gpus = share.environment.get("CUDA_VISIBLE_DEVICES")
            place = f", with CUDA_VISIBLE_DEVICES={gpus}" if gpus else ""
            _log.info(f"replica {number} starts as process {replica.pid}{place}")
            try:
                if self.is_stopping:
                    return None
                if not await replica.becomes_ready():
                    return None if self.is_stopping else await replica.end()
                joining = asyncio.create_task(self._join(replica))
                try:
                    return await replica.end()
                finally:
                    joining.cancel()
            finally:
                del self.replicas[number]

    async def _join(self, replica: Replica) -> None:
        if fault := await self.changes.catch_up(replica):
            replica.error = fault
            replica.retire()
        elif replica.lacks:
            _log.warning(
                f"replica {replica.number} is back with the checkpoint's weights, and takes no "
                f"requests until the {len(replica.lacks)} updated tensors have been sent again"
            )
        elif self.has_started:
            _log.info(f"replica {replica.number} is back")
