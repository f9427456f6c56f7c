"""The server around an `LLM` that the program has loaded, where TensorRT-LLM has it."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI

from tokenmill._cli.server_flags import KEY_VARIABLES, ServerFlags
from tokenmill._options.settings import refuse
from tokenmill._server.routes import make_app
from tokenmill._server.server import Server, bind
from tokenmill._server.service import Service
from tokenmill._text.reasoning import REASONING_PARSERS
from tokenmill._text.tool_formats import TOOL_FORMATS
from tokenmill.llmapi import LLM

__all__ = ["OpenAIServer"]


class OpenAIServer:
    """The routes of `tokenmill serve`. Serve `app` yourself, or await `server(host, port)`.

    `llm` is an older name of `generator`. Keys default to the variables that the command reads.
    """

    def __init__(
        self,
        generator: LLM | None = None,
        model: str | os.PathLike[str] | None = None,
        tool_parser: str | None = None,
        server_role: Any = None,
        metadata_server_cfg: Any = None,
        *,
        llm: LLM | None = None,
        chat_template: str | None = None,
        reasoning_parser: str | None = None,
        api_keys: str | Sequence[str] = (),
        operator_key: str | None = None,
        disagg_cluster_config: Any = None,
        multimodal_server_config: Any = None,
    ) -> None:
        for name, value in {
            "server_role": server_role,
            "metadata_server_cfg": metadata_server_cfg,
            "disagg_cluster_config": disagg_cluster_config,
            "multimodal_server_config": multimodal_server_config,
        }.items():
            if value is not None:
                refuse(f"OpenAIServer's {name}")
        if not isinstance(engine := generator or llm, LLM) or (generator and llm):
            raise TypeError("OpenAIServer takes one LLM or AsyncLLM, as `generator`")
        _check_name("tool_parser", tool_parser, ["auto", *sorted(TOOL_FORMATS)])
        _check_name("reasoning_parser", reasoning_parser, ["auto", "none", *REASONING_PARSERS])
        if operator_key is None:
            operator_key = os.environ.get("TOKENMILL_OPERATOR_KEY") or None
        keys = [api_keys] if isinstance(api_keys, str) else list(api_keys)
        flags = ServerFlags(
            api_key=keys or next(filter(None, map(os.environ.get, KEY_VARIABLES)), "").split(),
            operator_key=operator_key,
            chat_template=chat_template,
            tool_parser=tool_parser,
            reasoning_parser=reasoning_parser,
        )
        self.generator = self.llm = engine
        self._settings = flags.settings(os.fspath(model or engine.args.model))
        self.model = self._settings.model_names[0]

    @functools.cached_property
    def app(self) -> FastAPI:
        """An ASGI application."""
        return make_app(Service(self.generator, self._settings))

    async def __call__(self, host: str, port: int, *, allow_unauthenticated: bool = False) -> None:
        """Serves until the task is cancelled, and then lets the open requests finish."""
        is_guarded = bool(self._settings.api_keys) or allow_unauthenticated
        with contextlib.ExitStack() as stack:
            bound = bind(host, port, beyond_loopback=is_guarded)
            sockets = [stack.enter_context(one) for one in bound]
            server = await asyncio.to_thread(Server, self.generator, self._settings, sockets)
            serving = asyncio.get_running_loop().run_in_executor(None, server.serve_until_stopped)
            try:
                await asyncio.shield(serving)
            finally:
                server.should_exit = True
                await serving


def _check_name(argument: str, name: str | None, known: list[str]) -> None:
    if name is not None and name not in known:
        raise ValueError(f"{argument} must be one of {', '.join(known)}, not {name!r}")
