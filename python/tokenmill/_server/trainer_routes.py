"""The operator's routes for training, under TensorRT-LLM's names and under vLLM's."""

import asyncio
import functools
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

import pydantic
from fastapi import Request, Response

from tokenmill._server import bodies
from tokenmill._server.errors import invalid
from tokenmill._server.reply import Json
from tokenmill._server.responses import json_response
from tokenmill._server.service import Route, Service
from tokenmill._training.controls import Controls

SAFETENSORS = "application/octet-stream"


class _Fields(bodies.Part):
    """They come in the body, or as text in the query."""

    model_config = pydantic.ConfigDict(strict=False)


class _Tags(_Fields):
    tags: bodies.List[str] | None = None


class _Sleep(_Fields):
    level: int = 1


class _Pause(_Fields):
    mode: Literal["abort", "wait", "keep"] = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class _Upload(_Fields):
    more: bool = False


class _Update(_Upload):
    path: str | None = pydantic.Field(None, min_length=1, max_length=4096)
    weights: Any = None


_F = TypeVar("_F", bound=_Fields)


def is_upload(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith(SAFETENSORS)


def _in_query(request: Request) -> Json:
    query = request.query_params
    return {name: query.getlist(name) if name == "tags" else query[name] for name in query}


class _TrainerRoutes:
    """Methods are called through `Controls`, since those of an `AsyncLLM` are coroutines."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._llm = service.llm

    async def _fields(self, kind: type[_F], request: Request) -> _F:
        headers = request.headers
        has_body = int(headers.get("content-length", 0)) > 0 or "transfer-encoding" in headers
        sent = await self._service.read(request, dict) if has_body else {}
        return bodies.check(kind, _in_query(request) | sent)

    async def _call(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Not on the service's threads, which the requests that it waits for need."""
        await asyncio.to_thread(method, self._llm, *args, **kwargs)

    async def reset_prefix_cache(self, request: Request) -> None:
        await self._fields(_Fields, request)
        await self._call(Controls.reset_prefix_cache)

    async def sleep(self, request: Request) -> None:
        await self._call(Controls.sleep, (await self._fields(_Sleep, request)).level)

    async def release(self, request: Request) -> None:
        await self._call(Controls.release, (await self._fields(_Tags, request)).tags)

    async def wake_up(self, request: Request) -> None:
        await self._call(Controls.wake_up, (await self._fields(_Tags, request)).tags)

    async def pause(self, request: Request) -> None:
        fields = await self._fields(_Pause, request)
        mode = "wait" if fields.wait_for_inflight_requests else fields.mode
        await self._call(Controls.pause_generation, mode, hold=True)
        if fields.clear_cache:
            await self._call(Controls.reset_prefix_cache)

    async def resume(self, request: Request) -> None:
        await self._fields(_Fields, request)
        await self._call(Controls.resume_generation)

    async def update_weights(self, request: Request) -> None:
        try:
            await (self._upload(request) if is_upload(request) else self._update_from_path(request))
        except Exception:
            await self._call(Controls._abandon_update)
            raise

    async def _update_from_path(self, request: Request) -> None:
        fields = await self._fields(_Update, request)
        if fields.weights is not None:
            raise invalid(
                "weights",
                "is not taken, because unpickling CUDA IPC handles runs code: give a `path`, or "
                f"send safetensors as {SAFETENSORS}",
            )
        try:
            await self._call(Controls.update_weights, fields.path, more=fields.more)
        except OSError as error:
            raise invalid("path", f"cannot be read: {error.strerror}") from None

    async def _upload(self, request: Request) -> None:
        """Through a file, since one tensor can be far beyond the limit for bodies in memory."""
        more = bodies.check(_Upload, _in_query(request)).more
        with tempfile.TemporaryFile() as file:
            await self._service.intake.spool(request, file)
            await self._call(Controls._update_from, file, "the body", more)

    async def answer(
        self, act: Callable[[Request], Awaitable[None]] | None, request: Request
    ) -> Response:
        self._service.require_operator(request)
        self._service.check_health()
        if act is not None:
            await act(request)
        llm = self._llm
        state = {"is_sleeping": llm.is_sleeping(), "is_paused": llm.is_paused()}
        return json_response({"status": "success", **state, "weights_version": llm.weights_version})


def trainer_routes(service: Service) -> list[Route]:
    routes = _TrainerRoutes(service)
    acts = {
        "/update_weights": routes.update_weights,
        "/reset_prefix_cache": routes.reset_prefix_cache,
        "/release_memory": routes.release,
        "/resume_memory": routes.wake_up,
        "/sleep": routes.sleep,
        "/wake_up": routes.wake_up,
        "/pause": routes.pause,
        "/resume": routes.resume,
        "/is_sleeping": None,
        "/is_paused": None,
    }
    return [
        ("POST" if act else "GET", path, functools.partial(routes.answer, act))
        for path, act in acts.items()
    ]
