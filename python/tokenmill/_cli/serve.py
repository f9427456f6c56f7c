"""`tokenmill serve`."""

import contextlib
import gc
import os
import re
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from tokenmill._cli.options import (
    EngineFlags,
    LogLevel,
    flag,
    load,
    set_log_level,
    with_flag_groups,
)
from tokenmill._files import read_text
from tokenmill._launch.parallel import serve_if_launched
from tokenmill._server.settings import ServerSettings
from tokenmill._text.chat_template import check
from tokenmill._text.reasoning import REASONING_PARSERS
from tokenmill._text.tool_formats import TOOL_FORMATS

_DEFAULTS = {
    "enable_iter_perf_stats": True,
    # Chat clients seldom state max_tokens, and reserving for the longest reply would admit few.
    "scheduler_config": {
        "capacity_scheduler_policy": "MAX_UTILIZATION",
        "max_queued_requests": 4096,
    },
}
# A request changes threads a dozen times, and may wait this long at each for one that is busy.
_GIL_TURN_SECONDS = 0.0002
ToolParserName: Any = Literal[("auto", *sorted(TOOL_FORMATS))]
ReasoningParserName: Any = Literal[("auto", "none", *sorted(REASONING_PARSERS))]


@dataclass
class ServerFlags:
    served_model_name: Annotated[
        str | None, Option(help="The name that clients use. Default: the id or the folder's name.")
    ] = None
    api_key: Annotated[
        list[str] | None,
        Option(envvar="TOKENMILL_API_KEY", help="A key that clients must send; repeatable."),
    ] = None
    api_key_file: Annotated[Path | None, Option(help="More keys, one a line.")] = None
    operator_key: Annotated[
        str | None,
        Option(envvar="TOKENMILL_OPERATOR_KEY", help="For adapters, metrics and cache events."),
    ] = None
    chat_template: Annotated[
        Path | None, Option(help="A Jinja file to use in place of the model's template.")
    ] = None
    tool_parser: Annotated[
        ToolParserName | None,
        Option(metavar="NAME", help="Default: what the chat template suggests."),
    ] = None
    reasoning_parser: Annotated[
        ReasoningParserName | None,
        Option(metavar="NAME", help="Gives reasoning a field of its own: auto, none or a format."),
    ] = None
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = (
        ServerSettings.max_body_bytes
    )
    max_choices: Annotated[int, Option(min=1, help="A request's prompts times its n.")] = (
        ServerSettings.max_choices
    )
    client_timeout: Annotated[
        float, Option(min=0.01, max=1e6, help="Seconds for a client to send, or to resume reading.")
    ] = ServerSettings.client_timeout
    drain_timeout: Annotated[
        float, Option(min=0, max=1e6, help="Seconds for open requests to finish after SIGTERM.")
    ] = ServerSettings.drain_timeout

    def settings(self, model: str) -> ServerSettings:
        folder = Path(model).expanduser()
        name = Path(os.path.normpath(folder.absolute())).name if folder.is_dir() else model
        if self.operator_key is not None:
            _check_key(self.operator_key, "--operator-key")
        return ServerSettings(
            model_names=(self.served_model_name or name,),
            unlisted_names=() if self.served_model_name else (model,),
            api_keys=self._api_keys(),
            operator_key=self.operator_key,
            chat_template=_read_template(self.chat_template) if self.chat_template else None,
            tool_parser=self.tool_parser,
            reasoning_parser=self.reasoning_parser,
            max_body_bytes=self.max_body_bytes,
            max_choices=self.max_choices,
            client_timeout=self.client_timeout,
            drain_timeout=self.drain_timeout,
        )

    def _api_keys(self) -> tuple[str, ...]:
        """A key that came out empty must not leave the server open."""
        keys = [_check_key(key, "--api-key") for key in self.api_key or ()]
        if not keys and "TOKENMILL_API_KEY" in os.environ:
            raise ValueError("TOKENMILL_API_KEY is empty: give it a key, or unset it")
        if self.api_key_file:
            lines = [line.strip() for line in read_text(self.api_key_file).split("\n")]
            listed = [
                _check_key(line, f"{self.api_key_file}, line {number}")
                for number, line in enumerate(lines, 1)
                if line and not line.startswith("#")
            ]
            if not listed:
                raise ValueError(f"{self.api_key_file} holds no key")
            keys += listed
        return tuple(keys)


def _check_key(key: str, where: str) -> str:
    if not re.fullmatch("[!-~]+", key):
        raise ValueError(f"{where}: a key is one or more ASCII characters, without spaces")
    return key


def _read_template(path: Path) -> str:
    if "{" not in (source := read_text(path)):
        raise ValueError(f"{path} holds no Jinja template")
    check(source, str(path))
    return source


@dataclass
class ModelFlags:
    """trtllm-serve's remaining flags."""

    tokenizer: str | None = flag("tokenizer", meaning="A folder or a Hub id. Default: MODEL.")
    revision: str | None = flag("revision", "--revision", "--hf-revision")
    load_format: Literal["auto", "dummy"] | None = flag("load_format")
    chunked_prefill: bool | None = flag(
        "enable_chunked_prefill", "--enable-chunked-prefill/--disable-chunked-prefill"
    )
    max_queued_requests: int | None = flag(
        "scheduler_config.max_queued_requests",
        meaning="Prompts that may wait; more get status 503. Default: 4096.",
    )
    backend: str | None = flag("backend")
    trust_remote_code: bool | None = flag("trust_remote_code")
    num_postprocess_workers: int | None = flag("num_postprocess_workers")
    max_beam_width: int | None = flag("max_beam_width")
    tp: int | None = flag("tensor_parallel_size", "--tp-size", "--tensor-parallel-size")
    pp: int | None = flag("pipeline_parallel_size", "--pp-size", "--pipeline-parallel-size")
    ep: int | None = flag("moe_expert_parallel_size", "--ep-size", "--moe-expert-parallel-size")
    gpus_per_node: int | None = flag("gpus_per_node")


@with_flag_groups
def serve(
    *,
    model: Annotated[str, Argument(metavar="MODEL", help="A folder or a Hub id.")],
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in, with keys.")] = "localhost",
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Let other machines in without keys.")
    ] = False,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    server: ServerFlags,
    model_flags: ModelFlags,
    engine: EngineFlags,
    log_level: LogLevel = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    set_log_level(log_level)
    try:
        from tokenmill._server.server import Server, bind
    except ModuleNotFoundError as error:
        raise ValueError(f"the server needs {error.name}: pip install 'tokenmill[serve]'") from None

    settings = server.settings(model)
    arguments = engine.llm_arguments(_DEFAULTS, model_flags)
    serve_if_launched(arguments)  # Before the port is taken.
    with contextlib.ExitStack() as stack:
        bound = bind(host, port, beyond_loopback=bool(settings.api_keys) or allow_unauthenticated)
        sockets = [stack.enter_context(one) for one in bound]
        llm = stack.enter_context(load(model, arguments))
        running = Server(llm, settings, sockets)
        _allow_many_connections()
        gc.freeze()  # A full collection would otherwise pause every stream to walk the libraries.
        sys.setswitchinterval(_GIL_TURN_SECONDS)
        running.serve_until_stopped()


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
