"""`tokenmill check`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from tokenmill import _core, _log
from tokenmill._check.trace import DECODED, RecordingLLM, Trace, make_prompt, record
from tokenmill._cli.options import (
    EngineFlags,
    LogLevel,
    flag,
    load,
    set_log_level,
    with_flag_groups,
)
from tokenmill._files import find_model
from tokenmill._launch.parallel import serve_if_launched
from tokenmill._text.tokenizer_files import load_tokenizer

if TYPE_CHECKING:
    from tokenmill._check.reference import Reference

DIFFERS = 3  # the exit status
_WINDOW_KEYS = ("sliding_window", "sliding_window_size", "window_size", "attention_chunk_size")
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len")
# Prompts that are made longer to cross a window stay within these.
_MOST_RECORDED_VALUES = 2**30
_MOST_CPU_MULTIPLICATIONS = 2e12


@dataclass
class CheckFlags:
    tokenizer: str | None = flag("tokenizer", meaning="A folder or a Hub id. Default: MODEL.")
    revision: str | None = flag("revision")
    tp: int | None = flag("tensor_parallel_size", "--tp-size", "--tensor-parallel-size")
    pp: int | None = flag("pipeline_parallel_size", "--pp-size", "--pipeline-parallel-size")
    ep: int | None = flag("moe_expert_parallel_size", "--ep-size", "--moe-expert-parallel-size")


@with_flag_groups
def check(
    *,
    model: Annotated[str, Argument(metavar="MODEL", help="A folder or a Hub id.")],
    prompt: Annotated[str | None, Option(help="Default: a passage of prose and code.")] = None,
    tokens: Annotated[
        int | None, Option(min=1, help="Repeat or cut the prompt to this length.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let transformers run the checkpoint's own code.")
    ] = False,
    flags: CheckFlags,
    engine: EngineFlags,
    log_level: LogLevel = None,
) -> None:
    """Compare each layer with transformers, and name the first that differs."""
    set_log_level(log_level)
    if prompt == "":
        raise ValueError("the prompt is empty")
    arguments = engine.llm_arguments({}, flags)
    if arguments.get("load_format") == "dummy":
        raise ValueError("check needs the model's own weights, not load_format: dummy")
    serve_if_launched(arguments)
    try:
        from tokenmill._check import reference
    except ModuleNotFoundError as error:
        raise ValueError(f"check needs {error.name}: pip install 'tokenmill[check]'") from None

    folder = find_model(model, arguments.get("revision"), weights=False)
    peer = reference.Reference(
        model, folder, arguments.get("model_kwargs") or {}, trust_remote_code
    )
    on_gpu = arguments.get("device") != "cpu" and bool(_core.gpu_ids())
    if tokens is None and prompt is not None:
        source = arguments.get("tokenizer") or folder
        tokens = len(load_tokenizer(source, arguments.get("tokenizer_revision")).encode(prompt))
    length = tokens or _usual_length(peer, on_gpu, arguments.get("max_seq_len"))
    # transformers sees all tokens at once, so it would give the prompt the long factors too.
    if length <= (short := peer.short_context()) < length + DECODED:
        length = short + 1
    with load(model, _sized(arguments, length, on_gpu), RecordingLLM) as llm:
        if llm.info["encoder"]:
            raise ValueError(f"check compares only models that generate, and {model} is an encoder")
        trace = record(llm, make_prompt(llm, prompt, length))
    _log.info(f"running transformers {reference.VERSION}")
    if not _report(trace, peer):
        raise typer.Exit(DIFFERS)


def _usual_length(peer: "Reference", on_gpu: bool, max_seq_len: Any) -> int:
    """Enough for two chunks, and to leave a sliding window well behind if that is affordable."""
    length = 768 if on_gpu else 192
    window = peer.size(*_WINDOW_KEYS)
    beyond = window + max(window // 4, 64)
    hidden, layers = peer.size("hidden_size"), peer.size("num_hidden_layers")
    is_quick = on_gpu or beyond * 12 * layers * hidden**2 <= _MOST_CPU_MULTIPLICATIONS
    if window <= 4096 and is_quick and beyond * layers * hidden <= _MOST_RECORDED_VALUES:
        length = max(length, beyond)
    limits = [peer.size(*_POSITION_KEYS), max_seq_len]
    room = [limit - DECODED - 1 for limit in limits if isinstance(limit, int) and limit > 0]
    return max(min([length, *room]), 1)


def _sized(arguments: dict[str, Any], length: int, on_gpu: bool) -> dict[str, Any]:
    """For one request. On a GPU its first chunk is too large for a graph, and its second is not."""
    total = length + DECODED + 1
    cache = {"max_tokens": total + 512, "enable_block_reuse": False}
    return (
        {"max_num_tokens": 640 if on_gpu else 128, "language_model_only": True}
        | arguments
        | {
            # Some kinds of RoPE depend on the length, which transformers takes from the input.
            "max_seq_len": total,
            "max_batch_size": 1,
            "kv_cache_config": (arguments.get("kv_cache_config") or {}) | cache,
            "fail_fast_on_attention_window_too_large": True,
        }
    )


def _report(trace: Trace, peer: "Reference") -> bool:
    """Prints the comparison, and returns whether everything agrees."""
    from tokenmill._check.verdict import judge, stretches

    info = trace.info
    window = info["attention_window"] or peer.size(*_WINDOW_KEYS)
    paths = stretches(trace.prompt_length, len(trace.tokens), window)
    verdicts = [judge(errors, paths) for errors in peer.errors(trace)]
    precision = ", ".join(filter(None, [info["dtype"], info["quantization"]]))
    print(
        f"{info['architecture']} on {info['device_name']} in {precision}: "
        f"{trace.prompt_length} tokens of prompt and {DECODED} of decode\n"
    )
    print(f"{'':14}{'error':>9}{'rounding':>10}")
    for one in verdicts:
        note = f"  differs in {' and in '.join(one.differs_in)}" if one.differs_in else ""
        print(f"{one.name.removeprefix('the '):14}{one.error:9.1e}{one.rounding:10.1e}{note}")
    print()
    positions = peer.size(*_POSITION_KEYS)
    for name, size in {"The window": window, "LongRoPE's length": peer.short_context()}.items():
        enough = min(size * 5 // 4, positions - DECODED - 1) if positions else size * 5 // 4
        if trace.prompt_length <= size < enough:
            print(f"{name} of {size} tokens was not crossed; --tokens {enough} would.")
    first = next((one for one in verdicts if one.differs_in), None)
    if first is None:
        print("tokenmill agrees with transformers, to within rounding.")
        return True
    print(f"The first part that differs is {first.name}, in {' and in '.join(first.differs_in)}.")
    return False
