"""vLLM's flags that take effect under another name or in another form."""

import dataclasses
import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from tokenmill._cli.config_file import merge
from tokenmill._cli.options import flag, typed_arguments

JsonObjects = list[str] | None  # They merge, as each of `--flag.key value` makes one.
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_WHATEVER_FITS = -1
_Task = Literal[
    "auto", "none", "generate", "pooling", "embed", "embedding", "classify", "score", "reward"
]


def json_flag(meaning: str) -> Any:
    return dataclasses.field(
        default=None, metadata={"option": Option(metavar="JSON", help=meaning)}
    )


def merged_objects(texts: JsonObjects, name: str) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for text in texts or ():
        try:
            value = json.loads(text)
        except ValueError as error:
            raise ValueError(f"{name} takes a JSON object, not {text!r}: {error}") from None
        if not isinstance(value, dict):
            raise ValueError(f"{name} takes a JSON object, not {text!r}")
        merged = merge(merged, value)
    return merged


def _count(text: str) -> int:
    """1.5k is 1,500, and 2K is 2,048."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgKMG]?)", str(text).strip())
    count = found and Decimal(found[1]) * _SCALES[found[2]]
    if count is None or count % 1:
        raise BadParameter(f"{text!r} is not a whole number, such as 8192, 8K or 8k")
    return int(count)


def _length(text: str) -> int:
    return _WHATEVER_FITS if text in ("auto", "-1") else _count(text)


def _count_flag(argument: str, name: str) -> Any:
    return flag(argument, name, parser=_count, metavar="COUNT")


@dataclass
class VllmFlags:
    max_model_len: int | None = flag(
        "max_seq_len", "--max-model-len", parser=_length, metavar="COUNT"
    )
    max_num_batched_tokens: int | None = _count_flag("max_num_tokens", "--max-num-batched-tokens")
    max_num_seqs: int | None = flag("max_batch_size", "--max-num-seqs")
    gpu_memory_utilization: float | None = flag(
        "gpu_memory_utilization",
        meaning="The share of the device's whole memory for the model and its cache.",
    )
    kv_cache_memory_bytes: int | None = _count_flag(
        "kv_cache_config.max_gpu_total_bytes", "--kv-cache-memory-bytes"
    )
    block_size: int | None = flag(
        "kv_cache_config.tokens_per_block",
        "--block-size",
        meaning="Tokens in a block of the KV cache.",
    )
    enable_prefix_caching: bool | None = flag(
        "kv_cache_config.enable_block_reuse", "--enable-prefix-caching/--no-enable-prefix-caching"
    )
    mamba_ssm_cache_dtype: Literal["auto", "float32", "float16", "bfloat16"] | None = flag(
        "kv_cache_config.mamba_ssm_cache_dtype"
    )
    stream_interval: int | None = flag("stream_interval")
    enable_sleep_mode: bool | None = flag("enable_sleep", "--enable-sleep-mode")
    enable_lora: bool | None = flag("enable_lora")
    max_lora_rank: int | None = flag(
        "lora_config.max_lora_rank", meaning="The largest adapter's rank."
    )
    max_loras: int | None = flag("lora_config.max_loras")
    max_cpu_loras: int | None = flag("lora_config.max_cpu_loras")
    enforce_eager: Annotated[bool, Option(help="Turns CUDA graphs off.")] = False
    enable_expert_parallel: Annotated[
        bool,
        Option(
            "--enable-expert-parallel/--no-enable-expert-parallel",
            help="Makes --ep-size the tensor size.",
        ),
    ] = False
    distributed_executor_backend: Annotated[
        Literal["mp", "uni", "ray"] | None, Option(help="Ranks are processes, or Ray's actors.")
    ] = None
    runner: Annotated[_Task | None, Option(help="As --encode-only, or its opposite.")] = None
    task: Annotated[_Task | None, Option("--task", "--convert", help="As --runner.")] = None
    speculative_config: JsonObjects = json_flag("Speculative decoding, in either engine's form.")
    hf_overrides: JsonObjects = json_flag("Replaces known keys of config.json.")
    mm_processor_kwargs: JsonObjects = json_flag("How images are scaled, unless a request says.")
    limit_mm_per_prompt: JsonObjects = json_flag("The most of image and of video in a request.")
    allowed_media_domains: list[str] | None = flag("allowed_media_domains", metavar="HOST[:PORT]")
    allowed_local_media_path: str | None = flag("allowed_local_media_path", metavar="FOLDER")
    max_image_pixels: int | None = _count_flag("max_image_pixels", "--max-image-pixels")

    def llm_arguments(self, model: str | None) -> dict[str, Any]:
        arguments = typed_arguments(self)
        if self.max_model_len == _WHATEVER_FITS:
            arguments["max_seq_len"] = None
        for task in {self.runner, self.task} - {None, "auto", "none"}:
            encodes = task != "generate"
            if arguments.setdefault("encode_only", encodes) != encodes:
                raise ValueError(f"--runner {self.runner} does not go with the task {self.task}")
        if self.enforce_eager:
            arguments["cuda_graph_config"] = None
        if backend := self.distributed_executor_backend:
            arguments["orchestrator_type"] = "ray" if backend == "ray" else "mpi"
        sections = {
            "speculative_config": merged_objects(self.speculative_config, "--speculative-config"),
            "model_kwargs": merged_objects(self.hf_overrides, "--hf-overrides"),
            "mm_processor_kwargs": merged_objects(
                self.mm_processor_kwargs, "--mm-processor-kwargs"
            ),
            "limit_mm_per_prompt": merged_objects(
                self.limit_mm_per_prompt, "--limit-mm-per-prompt"
            ),
        }
        drafting = sections["speculative_config"]
        if str(drafting.get("method")).endswith("mtp") and drafting.get("model") == model:
            drafting.pop("model", None)  # It only says where the module is.
        return arguments | {name: section for name, section in sections.items() if section}

    def complete(self, arguments: dict[str, Any]) -> None:
        """Adds what depends on other arguments."""
        if self.enable_expert_parallel:
            arguments.setdefault("moe_expert_parallel_size", arguments.get("tensor_parallel_size"))
