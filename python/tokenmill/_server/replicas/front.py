"""`--data-parallel-size`: the process that has the port, and passes requests to replicas."""

import socket
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenmill import LLM
from tokenmill._server.listener import Listener
from tokenmill._server.replicas.devices import Share
from tokenmill._server.replicas.routes import make_front_app
from tokenmill._server.replicas.supervisor import Supervisor
from tokenmill._server.server import tune_process
from tokenmill._server.settings import ServerSettings
from tokenmill.errors import EngineStoppedError


class _Front(Listener):
    def __init__(
        self,
        supervisor: Supervisor,
        settings: ServerSettings,
        sockets: list[socket.socket],
        folder: Path,
    ) -> None:
        super().__init__(make_front_app(supervisor, settings, folder), settings, sockets)
        self._supervisor = supervisor

    def fail_requests(self) -> None:
        self._supervisor.fail_requests()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self.capture_signals():  # until the last replica has ended
            try:
                await self._supervisor.start(lambda: self.should_exit)
                if self._supervisor.has_started:
                    tune_process()
                    await super().serve(sockets)
            finally:
                await self._supervisor.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._supervisor.stop_restarting()
        await super().shutdown(sockets)


def serve_replicas(
    open_llm: Callable[[dict[str, Any]], LLM],
    shares: Sequence[Share],
    settings: ServerSettings,
    sockets: list[socket.socket],
) -> None:
    """Returns after a drain. Each replica's process calls `open_llm` with its arguments."""
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as private:
        supervisor = Supervisor(open_llm, shares, settings, Path(private))
        front = _Front(supervisor, settings, sockets, Path(private))
        front.run(sockets)
    if supervisor.failure:
        raise EngineStoppedError(supervisor.failure)
    front.say("stopped, with a clean audit of each replica that ran")
