"""`LlmArgs` as the core's EngineConfig. None leaves the core's default."""

import json
import os
from pathlib import Path
from typing import Any

from tokenmill._launch.parallel import parallel_config
from tokenmill._options.llm_args import CudaGraphConfig, KvCacheConfig, LlmArgs, SchedulerConfig
from tokenmill._options.lora import lora_config
from tokenmill._options.speculation import speculation_config
from tokenmill._text.tokenizer import Tokenizer


def engine_config(args: LlmArgs, folder: Path, tokenizer: Tokenizer | None) -> dict[str, Any]:
    records_stats = args.enable_iter_perf_stats or args.enable_iter_req_stats
    return {
        "model": os.fsencode(folder),
        "config_overrides": _overrides(args.model_kwargs),
        "device": args.device,
        "dtype": args.dtype,
        "load_format": args.load_format,
        "quantization": args.quantization,
        "cpu_threads": args.cpu_threads,
        "deterministic": args.deterministic,
        "max_batch_size": args.max_batch_size,
        "max_num_tokens": args.max_num_tokens,
        "max_seq_len": args.max_seq_len,
        "max_input_len": args.max_input_len,
        "fail_if_sequence_does_not_fit": args.fail_fast_on_attention_window_too_large,
        "chunked_prefill": args.enable_chunked_prefill,
        "steps_in_flight": (
            args.pipeline_parallel_size if args.disable_overlap_scheduler else None
        ),
        "stream_interval": args.stream_interval,
        "kv_cache": _kv_cache(args.kv_cache_config or KvCacheConfig()),
        "scheduler": _scheduler(args.scheduler_config or SchedulerConfig()),
        "graphs": _graphs(args.cuda_graph_config),
        "speculation": speculation_config(args, tokenizer),
        "lora": lora_config(args),
        "parallel": parallel_config(args),
        "force_async_readback": args.sampler_force_async_worker,
        "batched_logits_processor": args.batched_logits_processor is not None,
        "iteration_stats_size": args.max_stats_len if records_stats else 0,
        "request_stats": args.enable_iter_req_stats,
    }


def _overrides(model_kwargs: dict[str, Any] | None) -> str | None:
    try:
        return json.dumps(model_kwargs, allow_nan=False) if model_kwargs else None
    except (TypeError, ValueError) as error:
        raise ValueError(f"model_kwargs must hold values for config.json: {error}") from None


def _kv_cache(config: KvCacheConfig) -> dict[str, Any]:
    return {
        "free_memory_fraction": config.free_gpu_memory_fraction,
        "max_tokens": config.max_tokens,
        "max_bytes": config.max_gpu_total_bytes or None,
        "tokens_per_block": config.tokens_per_block,
        "dtype": config.dtype,
        "recurrent_dtype": config.mamba_ssm_cache_dtype,
        "block_reuse": config.enable_block_reuse,
        "partial_reuse": config.enable_partial_reuse,
        "copy_on_partial_reuse": config.copy_on_partial_reuse,
        "host_cache_bytes": config.host_cache_size,
        "offload_min_priority": config.secondary_offload_min_priority,
        "max_attention_window": config.max_attention_window,
        "event_buffer_size": config.event_buffer_max_size,
    }


def _scheduler(config: SchedulerConfig) -> dict[str, Any]:
    return {
        "capacity": config.capacity_scheduler_policy,
        "chunking": config.context_chunking_policy,
        "queue": config.waiting_queue_policy,
        "max_queued_requests": config.max_queued_requests,
    }


def _graphs(config: CudaGraphConfig | None) -> dict[str, Any]:
    if config is None:
        return {"enabled": False}
    return {
        "padding": config.enable_padding,
        "max_tokens": config.max_batch_size or None,
        "sizes": sorted(set(config.batch_sizes or ())),
    }
