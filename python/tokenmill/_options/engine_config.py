"""`LlmArgs` as the core's EngineConfig: the fields' rows, and what is no plain copy."""

import json
import os
from pathlib import Path
from typing import Any

from tokenmill._files import read_yaml, user_path
from tokenmill._launch.parallel import parallel_config
from tokenmill._options.llm_args import CudaGraphConfig, KvCacheConfig, LlmArgs
from tokenmill._options.lora import lora_config
from tokenmill._options.quantization import core_quantization
from tokenmill._options.settings import to_core
from tokenmill._options.speculation import plain_speculation, speculation_config
from tokenmill._text.tokenizer import Tokenizer


def engine_config(args: LlmArgs, folder: Path, tokenizer: Tokenizer | None) -> dict[str, Any]:
    speculation = args.speculative_config
    return plain_config(args) | {
        "model": os.fsencode(folder),
        "quantization": core_quantization(args, folder),
        "model_spec": _model_spec(args.model_spec),
        "speculation": speculation and speculation_config(speculation, tokenizer),
    }


def plain_config(args: LlmArgs) -> dict[str, Any]:
    """All that needs no file."""
    records_stats = args.enable_iter_perf_stats or args.enable_iter_req_stats
    speculation = args.speculative_config
    rows = to_core(args, args.kv_cache_config or KvCacheConfig(), args.scheduler_config)
    if args.gpu_memory_utilization is not None:
        cache = rows["kv_cache"]
        cache["memory_utilization"] = args.gpu_memory_utilization
        if cache["free_memory_fraction"] in (None, KvCacheConfig.free_gpu_memory_fraction):
            cache["free_memory_fraction"] = 1.0
    return rows | {
        "language_model_only": args.language_model_only or args.disable_mm_encoder,
        "config_overrides": _overrides(args.model_kwargs),
        "steps_in_flight": args.pipeline_parallel_size if args.disable_overlap_scheduler else None,
        "graphs": _graphs(args.cuda_graph_config),
        "speculation": speculation and plain_speculation(speculation),
        "enable_sleep": args.enable_sleep or args.sleep_config is not None,
        "lora": lora_config(args),
        "parallel": parallel_config(args),
        "batched_logits_processor": args.batched_logits_processor is not None,
        "iteration_stats_size": args.max_stats_len if records_stats else 0,
    }


def _overrides(model_kwargs: dict[str, Any] | None) -> str | None:
    try:
        return json.dumps(model_kwargs, allow_nan=False) if model_kwargs else None
    except (TypeError, ValueError) as error:
        raise ValueError(f"model_kwargs must hold values for config.json: {error}") from None


def _model_spec(source: str | os.PathLike[str] | dict[str, Any] | None) -> str | None:
    """The content goes to the core, so that ranks on other machines need no copy of the file."""
    if source is None:
        return None
    if source == "":
        raise ValueError("model_spec is empty: give a spec file's path")
    content = source if isinstance(source, dict) else read_yaml(user_path(source))
    try:
        return json.dumps(content)
    except (TypeError, ValueError) as error:
        raise ValueError(f"model_spec must hold only plain values: {error}") from None


def _graphs(config: CudaGraphConfig | None) -> dict[str, Any]:
    if config is None:
        return {"enabled": False}
    return {**to_core(config)["graphs"], "sizes": sorted(set(config.batch_sizes or ()))}
