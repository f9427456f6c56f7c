"""A replica's process: a whole server, on a Unix socket that only the front is meant to call.

It has a second socket to the front. There it reads its `Orders`, and writes a line of JSON when it
is ready, stops or has failed. Later bytes are `DRAIN` or `STOP`. Without a front it exits at once.
"""

import contextlib
import dataclasses
import json
import os
import pickle
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenmill import LLM, _log
from tokenmill._server.server import Server, tune_process
from tokenmill._server.settings import ServerSettings
from tokenmill.errors import Error

DRAIN, STOP = b"d", b"s"


@dataclasses.dataclass(frozen=True)
class Orders:
    """They hold keys, so they are not on the command line."""

    number: int
    open_llm: Callable[[], LLM]
    settings: ServerSettings
    log_level: str
    folder: Path  # for its temporary files, within the front's


@dataclasses.dataclass(frozen=True)
class Facts:
    """What a replica that is ready says of itself."""

    routes: list[str]
    adapters: list[str]
    cache_tokens: int  # 0 if it reuses no prefix
    max_batch_size: int


class _ReplicaServer(Server):
    def __init__(self, llm: LLM, orders: Orders, port: socket.socket, front: socket.socket) -> None:
        super().__init__(llm, orders.settings, [port], orders.number)
        self._front = front

    def say(self, news: str) -> None:
        """The front speaks for all."""

    def announce(self) -> None:
        llm = self._service.llm
        cache = llm.args.kv_cache_config
        facts = Facts(
            routes=[route.path for route in self.config.app.routes],  # type: ignore[union-attr]
            adapters=self._service.model.adapters.names(),
            cache_tokens=0
            if cache and not cache.enable_block_reuse
            else llm.info["kv_cache_tokens"],
            max_batch_size=llm.args.max_batch_size or sys.maxsize,
        )
        _tell(self._front, {"facts": dataclasses.asdict(facts)})

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _tell(self._front, {"stopping": True})
        await super().shutdown(sockets)


def _tell(front: socket.socket, news: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        front.sendall(json.dumps(news).encode() + b"\n")


def main(control: int, port: int) -> None:
    front, listener = socket.socket(fileno=control), socket.socket(fileno=port)
    for one in (front, listener):
        one.set_inheritable(False)  # A rank must not keep them open.
    orders: Orders = pickle.load(front.makefile("rb"))
    _log.set_level(orders.log_level)
    tempfile.tempdir = str(orders.folder)
    server: Server | None = None

    def obey() -> None:
        with contextlib.suppress(OSError):
            while order := front.recv(1):
                if server:
                    server.stop(drains=order == DRAIN)
        shutil.rmtree(orders.folder.parent, ignore_errors=True)
        os._exit(1)  # Its ranks end with it.

    threading.Thread(target=obey, name="tokenmill-front", daemon=True).start()
    try:
        with orders.open_llm() as llm:
            server = _ReplicaServer(llm, orders, listener, front)
            tune_process()
            server.serve_until_stopped()
    except (Error, ValueError, NotImplementedError, OSError) as error:
        _tell(front, {"error": str(error)})
        sys.exit(1)
