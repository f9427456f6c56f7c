"""The operator's changes, which reach every replica, and which a restarted one must catch up on."""

import asyncio
import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from pydantic_core import to_json

from tokenmill import _log
from tokenmill._files import user_path
from tokenmill._server import body_json
from tokenmill._server.adapters import _copy_files
from tokenmill._server.errors import ApiError
from tokenmill._server.replicas.replica import Answer, Call, Replica
from tokenmill._server.trainer_routes import SAFETENSORS
from tokenmill._training.tensors import stored_at, stored_in
from tokenmill.errors import CheckpointError, Error

_Sent = tuple[Call, bytes]


def no_replica() -> ApiError:
    return ApiError(503, "no replica is running: see the server's log", code="engine_stopped")


class Changes:
    """Changes of one kind take turns, so all replicas see them in one order.

    A change holds if any replica takes it. Those that do not are restarted.
    """

    def __init__(self, up: Callable[[], list[Replica]], folder: Path | None) -> None:
        """`folder` is for copies of adapters, unless ranks on other machines would not see them."""
        self._up = up
        self._folder = folder
        # A pause can end what the others wait for, so `catch_up` takes its turn last.
        self._turns = {kind: asyncio.Lock() for kind in ("weights", "sleep", "adapters", "pause")}
        self._adapters: dict[str, tuple[_Sent, Path | None]] = {}  # a load, or an unload
        self._modes: dict[str, list[_Sent]] = {"pause": [], "sleep": []}  # since it was last off
        self._updated: set[str] = set()  # the names of tensors
        self._weights_version = 0

    @property
    def is_asleep(self) -> bool:
        return bool(self._modes["sleep"])

    async def catch_up(self, replica: Replica) -> str | None:
        """Makes it one of those that are up, or returns why not."""
        async with contextlib.AsyncExitStack() as turns:
            for turn in self._turns.values():
                await turns.enter_async_context(turn)
            adapters = [sent for sent, _ in self._adapters.values()]
            for call, body in (*adapters, *self._modes["pause"], *self._modes["sleep"]):
                answer = await replica.ask(call, body)
                if not answer or answer.status != 200:
                    return f"it could not repeat {call.target.partition('?')[0]}: {_why(answer)}"
            replica.lacks = set(self._updated)
            replica.is_up = True
        return None

    def with_version(self, answer: Answer) -> Answer:
        """A replica's `weights_version` counts only the updates since its own start."""
        if "weights_version" not in (state := _fields(answer.body)):
            return answer
        return answer._replace(body=to_json(state | {"weights_version": self._weights_version}))

    async def read_state(self, call: Call, body: bytes) -> Answer:
        for replica in self._up():
            if answer := await replica.ask(call, body):
                return answer
        raise no_replica()

    async def _to_all(
        self, call: Call, body: Callable[[], Any]
    ) -> tuple[Answer, dict[Replica, Answer]]:
        """One answer for all, and that of each replica that took the change."""
        replicas = self._up()
        answers = await asyncio.gather(*(replica.ask(call, body()) for replica in replicas))
        given = [answer for answer in answers if answer]
        if not given:
            raise no_replica()
        best = next((answer for answer in given if answer.status == 200), given[0])
        took = {}
        for replica, answer in zip(replicas, answers, strict=True):
            if answer and answer.status == 200:
                took[replica] = answer
            elif replica.is_up and (best.status == 200 or not answer):
                _log.warning(f"replica {replica.number} missed a change: {_why(answer)}")
                replica.retire()
        return best, took

    async def reset_prefix_cache(self, call: Call, body: bytes) -> Answer:
        answer, took = await self._to_all(call, lambda: body)
        _forget_prefixes(took)
        return answer

    async def set_mode(self, kind: str, call: Call, body: bytes) -> Answer:
        async with self._turns[kind]:
            answer, took = await self._to_all(call, lambda: body)
            if took:
                is_on = json.loads(answer.body)["is_sleeping" if kind == "sleep" else "is_paused"]
                self._modes[kind] = [*self._modes[kind], (call, body)] if is_on else []
                _forget_prefixes(took if is_on and kind == "sleep" else ())
        return answer

    async def update_weights(self, call: Call, body: bytes) -> Answer:
        path = (dict(parse_qsl(call.target.partition("?")[2])) | _fields(body)).get("path")

        def names() -> Sequence[tuple[str, Any]]:
            return stored_at(user_path(path)) if isinstance(path, str) and path else ()

        return await self._update(call, lambda: body, names)

    async def upload_weights(self, call: Call, file: Path) -> Answer:
        def names() -> Sequence[tuple[str, Any]]:
            with file.open("rb") as opened:
                return stored_in(opened, "the body")

        with contextlib.ExitStack() as files:
            return await self._update(call, lambda: files.enter_context(file.open("rb")), names)

    async def abandon_update(self, call: Call) -> None:
        """Replicas refuse an empty upload, and with it give up the update that is open."""
        headers = [pair for pair in call.headers if pair[0] != "content-type"]
        empty = call._replace(headers=[*headers, ("content-type", SAFETENSORS)])
        await self._update(empty, bytes, tuple)

    async def _update(
        self, call: Call, body: Callable[[], Any], read: Callable[[], Sequence[tuple[str, Any]]]
    ) -> Answer:
        """Tensors are not kept. A restarted replica serves once each has been sent again."""
        async with self._turns["weights"]:
            names: set[str] = set()
            with contextlib.suppress(ValueError, OSError, Error):  # Replicas say why.
                names = {name for name, _ in await asyncio.to_thread(read)}
            answer, took = await self._to_all(call, body)
            self._updated |= names if took else set()
            _forget_prefixes(took)
            versions = {one: _fields(own.body)["weights_version"] for one, own in took.items()}
            self._weights_version += any(versions[one] > one.weights_version for one in took)
            for replica in took:
                replica.weights_version = versions[replica]
                if replica.lacks and replica.lacks <= names:
                    _log.info(f"replica {replica.number} has the current weights")
                replica.lacks -= names
        return answer

    async def load_adapter(self, call: Call, body: bytes) -> Answer:
        """From a copy, so that each replica reads the same files, now and after a restart."""
        fields = _fields(body)
        original, copy = fields.get("lora_path"), None
        async with self._turns["adapters"]:
            try:
                if self._folder and isinstance(original, str) and _is_folder(original):
                    copy = Path(tempfile.mkdtemp(prefix="adapter-", dir=self._folder))
                    await asyncio.to_thread(_copy_adapter, original, copy)
                    body = to_json(fields | {"lora_path": str(copy)})
                answer, took = await self._to_all(call, lambda: body)
                if took:
                    _, replaced = self._adapters.get(fields["lora_name"], (None, None))
                    self._adapters[fields["lora_name"]], copy = ((call, body), copy), replaced
                elif copy:
                    ours, theirs = (to_json(str(path))[1:-1] for path in (copy, original))
                    answer = answer._replace(body=answer.body.replace(ours, theirs))
            finally:
                _remove(copy)
        return answer

    async def unload_adapter(self, call: Call, body: bytes) -> Answer:
        async with self._turns["adapters"]:
            answer, took = await self._to_all(call, lambda: body)
            if took:
                name = _fields(body)["lora_name"]
                _remove(self._adapters.pop(name, (None, None))[1])
                if name in next(iter(took)).facts.adapters:  # A replica starts with it.
                    self._adapters[name] = (call, body), None
        return answer


def _fields(body: bytes) -> dict[str, Any]:
    """What is wrong with them is for the replicas to say."""
    try:
        return body_json.read_json(body)
    except ApiError:
        return {}


def _is_folder(path: str) -> bool:
    """Path's method would raise for a name that is too long."""
    return os.path.isdir(user_path(path))  # noqa: PTH112


def _copy_adapter(original: str, copy: Path) -> None:
    try:
        _copy_files(user_path(original), copy)
    except (CheckpointError, OSError) as error:
        raise ApiError(400, str(error), param="lora_path") from None


def _remove(copy: Path | None) -> None:
    if copy:
        shutil.rmtree(copy, ignore_errors=True)


def _forget_prefixes(replicas: Iterable[Replica]) -> None:
    for replica in replicas:
        replica.load.forget()


def _why(answer: Answer | None) -> str:
    return answer.body.decode(errors="replace") if answer else "it gave no answer"
