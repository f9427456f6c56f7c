"""`tokenmill serve`."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from tokenmill._cli.config_file import merge
from tokenmill._cli.options import (
    EngineFlags,
    LogLevel,
    flag,
    load,
    set_log_level,
    typed_arguments,
    with_flag_groups,
)
from tokenmill._cli.serve_command import config_file, hints, setting
from tokenmill._cli.server_flags import ServerFlags
from tokenmill._cli.vllm_flags import VllmFlags
from tokenmill._launch.parallel import serve_if_launched
from tokenmill._options.llm_args import PoolingName
from tokenmill._options.settings import say_no_effect
from tokenmill._server.replicas.devices import divide

_DEFAULTS = {
    "enable_iter_perf_stats": True,
    # Chat clients seldom state max_tokens, and reserving for the longest reply would admit few.
    "scheduler_config": {
        "capacity_scheduler_policy": "MAX_UTILIZATION",
        "max_queued_requests": 4096,
    },
}


@dataclass
class ModelFlags:
    """trtllm-serve's remaining flags."""

    tokenizer: str | None = flag("tokenizer", meaning="A folder or a Hub id. Default: MODEL.")
    revision: str | None = flag("revision", "--revision", "--hf-revision")
    tokenizer_mode: Literal["auto", "slow", "mistral"] | None = flag("tokenizer_mode")
    seed: int | None = flag("seed")
    tokenizer_revision: str | None = flag(
        "tokenizer_revision", meaning="The tokenizer's branch, tag or commit."
    )
    generation_config: Literal["trtllm", "auto"] | None = flag("generation_config")
    load_format: Literal["auto", "dummy"] | None = flag("load_format")
    chunked_prefill: bool | None = flag(
        "enable_chunked_prefill",
        "--enable-chunked-prefill/--disable-chunked-prefill",
        " /--no-enable-chunked-prefill",
    )
    max_queued_requests: int | None = flag(
        "scheduler_config.max_queued_requests",
        "--max-queued-requests",
        "--max-queue-size",
        meaning="Prompts that may wait; more get status 503. Default: 4096.",
    )
    encode_only: bool | None = flag("encode_only", "--encode-only/--no-encode-only")
    pooling: PoolingName | None = flag("pooling")
    auto_truncate: bool | None = flag("auto_truncate")
    backend: str | None = flag("backend")
    trust_remote_code: bool | None = flag("trust_remote_code")
    num_postprocess_workers: int | None = flag("num_postprocess_workers")
    max_beam_width: int | None = flag("max_beam_width")
    tp: int | None = flag("tensor_parallel_size", "--tp-size", "--tensor-parallel-size", "-tp")
    pp: int | None = flag("pipeline_parallel_size", "--pp-size", "--pipeline-parallel-size", "-pp")
    ep: int | None = flag("moe_expert_parallel_size", "--ep-size", "--moe-expert-parallel-size")
    gpus_per_node: int | None = flag("gpus_per_node")
    cp: int | None = flag("context_parallel_size", "--cp-size", "--context-parallel-size")
    cluster: int | None = flag(
        "moe_cluster_parallel_size", "--cluster-size", "--moe-cluster-parallel-size"
    )
    enable_attention_dp: bool | None = flag("enable_attention_dp")
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="PATH=VALUE",
            help="Any argument of LLM, as in kv_cache_config.dtype=fp8; repeatable.",
        ),
    ] = None


@with_flag_groups
def serve(
    *,
    context: typer.Context,
    model: Annotated[str | None, Argument(metavar="MODEL", help="A folder or a Hub id.")] = None,
    named_model: Annotated[str | None, Option("--model", help="In place of MODEL.")] = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in, with keys.")] = "localhost",
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Let other machines in without keys.")
    ] = False,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    replicas: Annotated[
        int,
        Option(
            "--data-parallel-size",
            "--dp-size",
            "-dp",
            min=1,
            max=256,
            help="Replicas behind the port.",
        ),
    ] = 1,
    server: ServerFlags,
    model_flags: ModelFlags,
    engine: EngineFlags,
    vllm: VllmFlags,
    log_level: LogLevel = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    set_log_level(log_level)
    for hint in hints(context):
        say_no_effect(hint)
    try:
        from tokenmill._server.server import Server, bind, tune_process
    except ModuleNotFoundError as error:
        raise ValueError(f"the server needs {error.name}: pip install 'tokenmill[serve]'") from None

    model = named_model if model is None else model
    typed = merge(vllm.llm_arguments(model), typed_arguments(engine, model_flags))
    for override in model_flags.overrides or ():
        typed = merge(typed, setting(override, "--set"))
    arguments = config_file(context).llm_arguments(_DEFAULTS, typed)
    vllm.complete(arguments)
    if model is None:
        context.fail("Missing argument 'MODEL'.")
    settings = server.settings(model)
    shares = divide(arguments, replicas) if replicas > 1 else None
    serve_if_launched(arguments)  # Before the port is taken.
    with contextlib.ExitStack() as stack:
        bound = bind(host, port, beyond_loopback=bool(settings.api_keys) or allow_unauthenticated)
        sockets = [stack.enter_context(one) for one in bound]
        if shares:
            from tokenmill._server.replicas.front import serve_replicas

            serve_replicas(functools.partial(load, model), shares, settings, sockets)
            return
        llm = stack.enter_context(load(model, arguments))
        running = Server(llm, settings, sockets)
        tune_process()
        running.serve_until_stopped()
