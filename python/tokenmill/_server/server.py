"""The port, and the server of one engine."""

import contextlib
import errno
import gc
import ipaddress
import resource
import socket
import sys

from tokenmill import LLM, SamplingParams
from tokenmill._server.listener import Listener
from tokenmill._server.routes import make_app
from tokenmill._server.service import Service
from tokenmill._server.settings import ServerSettings
from tokenmill.errors import EngineStoppedError

# A request changes threads a dozen times, and may wait this long at each for one that is busy.
_GIL_TURN_SECONDS = 0.0002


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


def tune_process() -> None:
    """For a process that has loaded all it needs, and from now on only serves."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()  # A full collection would otherwise pause every stream to walk the libraries.
    sys.setswitchinterval(_GIL_TURN_SECONDS)


class Server(Listener):
    def __init__(
        self,
        llm: LLM,
        settings: ServerSettings,
        sockets: list[socket.socket],
        replica: int | None = None,
    ) -> None:
        self._service = Service(llm, settings)
        super().__init__(make_app(self._service, replica), settings, sockets)
        if llm._encoder:
            llm.encode([0], cache_salt="warm-up")
        else:
            params = SamplingParams(max_tokens=2, ignore_eos=True)
            llm.generate([0], params, False, cache_salt="warm-up")

    @property
    def failure(self) -> str | None:
        return self._service.failure

    def fail_requests(self) -> None:
        self._service.close()

    def serve_until_stopped(self) -> None:
        """Returns after a drain. Raises if the engine has died, or has lost track of memory."""
        try:
            self.run(self._sockets)
        finally:
            self._service.stop_threads()
        if failure := self.failure:
            raise EngineStoppedError(failure)
        self._service.llm._dispatcher.engine.audit()
        self.say("stopped, with a clean audit of the scheduler")
