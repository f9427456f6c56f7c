"""The arguments of `LLM`. docs/arguments.md is made from them."""

import enum
import os
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from datetime import timedelta
from typing import Any, Literal

from tokenmill._options.decoding_configs import (
    DecodingBaseConfig,
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SADecodingConfig,
    UserProvidedDecodingConfig,
)
from tokenmill._options.settings import (
    NATURAL,
    POSITIVE,
    Settings,
    Use,
    no_effect,
    not_built,
    own,
    raise_together,
    refuse,
    row,
)
from tokenmill._options.training import ExecutorMemoryType, RayPlacementConfig, SleepConfig
from tokenmill._options.tuning import (
    AttentionDpConfig,
    DynamicBatchConfig,
    MoeConfig,
    TorchCompileConfig,
    untunable_variables,
    warn_of_attention_dp,
)
from tokenmill.lora_helper import LoraConfig

__all__ = [
    "AttentionDpConfig",
    "CapacitySchedulerPolicy",
    "ContextChunkingPolicy",
    "CudaGraphConfig",
    "DecodingBaseConfig",
    "DraftTargetDecodingConfig",
    "DynamicBatchConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "ExecutorMemoryType",
    "KvCacheConfig",
    "KvCacheRetentionConfig",
    "LlmArgs",
    "LoraConfig",
    "MTPDecodingConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "PeftCacheConfig",
    "RayPlacementConfig",
    "SADecodingConfig",
    "SchedulerConfig",
    "SleepConfig",
    "TokenRangeRetentionConfig",
    "TorchCompileConfig",
    "TorchLlmArgs",
    "UserProvidedDecodingConfig",
    "WaitingQueuePolicy",
]

PoolingName = Literal[
    "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "none"
]

MAX_IMAGE_PIXELS = 2**26


class CapacitySchedulerPolicy(str, enum.Enum):
    GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"
    MAX_UTILIZATION = "MAX_UTILIZATION"
    STATIC_BATCH = "STATIC_BATCH"


class ContextChunkingPolicy(str, enum.Enum):
    FIRST_COME_FIRST_SERVED = "FIRST_COME_FIRST_SERVED"
    EQUAL_PROGRESS = "EQUAL_PROGRESS"
    FORCE_CHUNK = "FORCE_CHUNK"


class WaitingQueuePolicy(str, enum.Enum):
    FCFS = "fcfs"
    PRIORITY = "priority"


@dataclass(kw_only=True)
class PeftCacheConfig(Settings):
    """The memory of the two caches of adapters."""

    host_cache_size: int | None = row("lora.host_bytes")
    device_cache_percent: float | None = row("lora.device_memory_fraction")

    optimal_adapter_size: int = no_effect(8)
    max_adapter_size: int = no_effect(64)
    num_put_workers: int = no_effect(1)
    num_ensure_workers: int = no_effect(1)
    num_copy_streams: int = no_effect(1)
    max_pages_per_block_host: int = no_effect(24)
    max_pages_per_block_device: int = no_effect(8)

    num_host_module_layer: int = not_built(0)
    num_device_module_layer: int = not_built(0)
    lora_prefetch_dir: str | None = not_built(None)


@dataclass(kw_only=True)
class KvCacheConfig(Settings):
    """The cache takes the least of its three limits. The type `nvfp4` is not built."""

    free_gpu_memory_fraction: float | None = row("kv_cache.free_memory_fraction")
    max_tokens: int | None = row("kv_cache.max_tokens")
    max_gpu_total_bytes: int = row("kv_cache.max_bytes", 0, unset=0)
    tokens_per_block: int = row("kv_cache.tokens_per_block")
    dtype: Literal["auto", "fp8", "nvfp4"] = row("kv_cache.dtype")
    mamba_ssm_cache_dtype: Literal["auto", "float32", "float16", "bfloat16"] = row(
        "kv_cache.recurrent_dtype"
    )
    enable_block_reuse: bool = row("kv_cache.block_reuse")
    enable_partial_reuse: bool = row("kv_cache.partial_reuse")
    copy_on_partial_reuse: bool = row("kv_cache.copy_on_partial_reuse")
    host_cache_size: int | None = row("kv_cache.host_cache_bytes", None)
    secondary_offload_min_priority: int | None = row("kv_cache.offload_min_priority", None)
    max_attention_window: list[int] | None = row("kv_cache.max_attention_window")
    event_buffer_max_size: int = row("kv_cache.event_buffer_size")
    sink_token_length: int | None = own(
        None,
        "Not built with an attention window; without one, every token sees the first",
        range=NATURAL,
    )

    onboard_blocks: bool = no_effect(True)
    use_uvm: bool = no_effect(False)
    use_kv_cache_manager_v2: bool | Literal["auto"] = no_effect("auto")
    mamba_ssm_philox_rounds: int = no_effect(10, "they are for stochastic rounding")

    cross_kv_cache_fraction: float | None = not_built(None)
    mamba_ssm_stochastic_rounding: bool = not_built(False)
    mamba_state_config: Any = not_built(None)

    def _check_together(self) -> None:
        if self.dtype == "nvfp4":
            refuse("KvCacheConfig.dtype='nvfp4'")
        self._refuse_sinks(min(self.max_attention_window or [0]))

    def _refuse_sinks(self, window: int) -> None:
        """Without a window every token attends to the first ones anyway."""
        if self.sink_token_length and window:
            refuse(f"KvCacheConfig.sink_token_length with an attention window (here {window})")


@dataclass(kw_only=True)
class SchedulerConfig(Settings):
    """Which requests a step runs."""

    capacity_scheduler_policy: CapacitySchedulerPolicy = row(
        "scheduler.capacity", CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    )
    context_chunking_policy: ContextChunkingPolicy | None = row("scheduler.chunking", None)
    waiting_queue_policy: WaitingQueuePolicy = row("scheduler.queue", WaitingQueuePolicy.FCFS)
    max_queued_requests: int = row("scheduler.max_queued_requests")
    enable_pacing: bool = row("scheduler.pacing")
    enable_batch_trimming: bool = row("scheduler.batch_trimming")

    dynamic_batch_config: DynamicBatchConfig | None = no_effect(None)


@dataclass(kw_only=True)
class CudaGraphConfig(Settings):
    """Sizes count the tokens of a step, which is its batch size when it only decodes."""

    batch_sizes: list[int] | None = row("graphs.sizes")
    max_batch_size: int = row("graphs.max_tokens", 0, unset=0)
    enable_padding: bool = row("graphs.padding")

    def _check_together(self) -> None:
        if self.batch_sizes and self.max_batch_size not in (0, max(self.batch_sizes)):
            raise ValueError(
                f"CudaGraphConfig.max_batch_size ({self.max_batch_size}) must be the largest of "
                f"batch_sizes ({max(self.batch_sizes)}), or be left out"
            )


@dataclass
class TokenRangeRetentionConfig(Settings):
    """The priority of the cached blocks of a part of the prompt."""

    token_start: int = row("cache.prompt_retention.begin", 0)
    token_end: int | None = row("cache.prompt_retention.end")
    priority: int = row("cache.prompt_retention.retention.priority", 35)
    duration_ms: timedelta | float | None = row("cache.prompt_retention.retention.duration")


_TokenRange = TokenRangeRetentionConfig  # The class below takes the name for its attribute.


@dataclass
class KvCacheRetentionConfig(Settings):
    """Priorities for a request's cached blocks. The `decode_` fields are for its output."""

    TokenRangeRetentionConfig = _TokenRange

    token_range_retention_configs: list[_TokenRange] = own(list, "Those of the prompt")
    decode_retention_priority: int = row("cache.output_retention.priority")
    decode_duration_ms: timedelta | float | None = row("cache.output_retention.duration")

    transfer_mode: Any = not_built(None)
    directory: str | None = not_built(None, "")


@dataclass(kw_only=True)
class LlmArgs(Settings):
    """The arguments of `LLM(...)`, and the keys of a `--config` file."""

    model: str | os.PathLike[str] = own(MISSING, "A Hugging Face folder or a Hub id")
    tokenizer: Any = own(None, "A folder, a Hub id or a fast tokenizer. `None` is the model's")
    skip_tokenizer_init: bool = own(False, "Prompts are token ids, and outputs have no text")
    tokenizer_mode: Literal["auto", "slow", "mistral"] = own(
        "auto", "`mistral` takes Mistral's own vocabulary file and chat format. `slow` is `auto`"
    )
    revision: str | None = own(None, "The Hub's branch, tag or commit")
    tokenizer_revision: str | None = own(None, "The same for the tokenizer")
    model_kwargs: dict[str, Any] | None = own(None, "Replace known keys of config.json")
    model_spec: str | os.PathLike[str] | dict[str, Any] | None = own(
        None, "A spec file, or its content, for an architecture that is not known"
    )
    load_format: Literal["auto", "dummy"] = row("load_format")
    device: Literal["auto", "cuda", "cpu"] = row("device", use=Use.FLAG)
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = row("dtype", use=Use.FLAG)
    quantization: (
        Literal[
            "fp8",
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
            "moe_wna16",
            "compressed-tensors",
            "mxfp4",
            "modelopt",
            "modelopt_fp4",
            "modelopt_mixed",
        ]
        | None
    ) = own(
        None,
        "`fp8` quantises the weights while loading. The others only check the checkpoint's method",
        Use.FLAG,
    )
    cpu_threads: int | None = row("cpu_threads", use=Use.FLAG)
    deterministic: bool = row("deterministic", use=Use.FLAG)
    seed: int | None = own(
        None, "Requests without a seed draw theirs from it, in the order of their arrival"
    )

    max_batch_size: int | None = row("max_batch_size", use=Use.FLAG)
    max_beam_width: int | None = row("max_beam_width")
    max_num_tokens: int | None = row("max_num_tokens", use=Use.FLAG)
    max_seq_len: int | None = row("max_seq_len", use=Use.FLAG)
    max_input_len: int | None = row("max_input_len")
    fail_fast_on_attention_window_too_large: bool = row("fail_if_sequence_does_not_fit")
    enable_chunked_prefill: bool = row("chunked_prefill")
    disable_overlap_scheduler: bool = own(False, "Plans a step only when the last has ended")
    stream_interval: int = row("stream_interval")
    kv_cache_config: KvCacheConfig | None = own(KvCacheConfig, "The KV cache")
    gpu_memory_utilization: float | None = own(
        None,
        "The share of the device's whole memory for the model and its cache. With it, "
        "`free_gpu_memory_fraction` is of what that leaves, and its default counts as 1",
        range=(0, 1, True),
    )
    scheduler_config: SchedulerConfig | None = own(SchedulerConfig, "The scheduler")
    cuda_graph_config: CudaGraphConfig | None = own(CudaGraphConfig, "`None` turns graphs off")
    speculative_config: DecodingBaseConfig | None = own(None, "Speculative decoding")

    tensor_parallel_size: int = row("parallel.tensor")
    pipeline_parallel_size: int = row("parallel.pipeline")
    moe_expert_parallel_size: int | None = row("parallel.experts", unset=-1)
    moe_tensor_parallel_size: int | None = own(
        None, "Ranks in such a group, which cut its experts by width", range=POSITIVE, unset=-1
    )
    gpus_per_node: int | None = row("parallel.gpus_per_node")
    orchestrator_type: Literal["mpi", "ray", "rpc"] | None = own(
        None, "`mpi`, the default, starts child processes or joins `mpirun`'s. `rpc` is not built"
    )
    ray_worker_extension_cls: str | None = own(None, "A `module.Class` for `collective_rpc`")
    ray_placement_config: RayPlacementConfig | None = own(None, "Where Ray puts the ranks")
    enable_sleep: bool = row("enable_sleep")
    sleep_config: SleepConfig | None = own(None, "Implies `enable_sleep`")

    encode_only: bool | None = own(
        None, "Embeds or scores, and cannot generate. `None` follows the model's files"
    )
    pooling: PoolingName | None = own(
        None, "How an encoder makes one vector of its tokens. `None` is the model's"
    )
    score_tokens: list[str] | None = own(
        None, "Makes a reranker of a causal model: its words for a match and for none"
    )
    auto_truncate: bool = own(False, "An encoder cuts an input that is too long to fit")

    language_model_only: bool = row("language_model_only", use=Use.FLAG)
    disable_mm_encoder: bool = own(False, "TensorRT-LLM's name for `language_model_only`")
    max_image_tokens: int = row("max_image_tokens", use=Use.FLAG)
    max_image_pixels: int = own(
        MAX_IMAGE_PIXELS, "An image with more is refused unread", range=POSITIVE
    )
    mm_processor_kwargs: dict[str, Any] | None = own(
        None, "How images are scaled, unless a prompt says"
    )
    limit_mm_per_prompt: dict[str, Any] | None = own(None, "The most of `image` and of `video`")
    allowed_media_domains: list[str] | None = own(
        None, "Hosts that a message's image may be fetched from"
    )
    allowed_local_media_path: str | os.PathLike[str] | None = own(
        None, "A folder that a message's image may be read from"
    )

    generation_config: Literal["trtllm", "auto"] = own(
        "trtllm", "`auto` fills unset sampling settings from generation_config.json"
    )
    enable_lora: bool = row("lora.reserve")
    lora_config: LoraConfig | None = own(None, "Implies `enable_lora`")
    peft_cache_config: PeftCacheConfig | None = own(None, "Implies `enable_lora`")
    batched_logits_processor: Callable[..., Any] | None = own(None, "Edits a whole step's logits")
    guided_decoding_backend: Literal["llguidance", "xgrammar"] | None = own(
        None, "Optional: prepares the vocabulary while loading. Both mean llguidance"
    )
    sampler_force_async_worker: bool = row("force_async_readback")
    enable_iter_perf_stats: bool = own(False, "Records each step for `get_stats`")
    enable_iter_req_stats: bool = row("request_stats")
    return_perf_metrics: bool = own(False, "Fills every output's `request_perf_metrics`")
    max_stats_len: int = own(1000, "Unread records that are kept", range=POSITIVE)

    trust_remote_code: bool = no_effect(False, "a checkpoint's own code never runs")
    backend: str | None = no_effect("pytorch")
    attn_backend: str = no_effect("TRTLLM")
    sampler_type: str = no_effect("auto")
    enable_autotuner: bool = no_effect(True)
    num_postprocess_workers: int = no_effect(0)
    postprocess_tokenizer_dir: str | None = no_effect(None)
    torch_compile_config: Any = no_effect(None)
    allreduce_strategy: str | None = no_effect("AUTO")
    batch_wait_timeout_ms: float = no_effect(0)
    garbage_collection_gen0_threshold: int = no_effect(20000)
    gather_generation_logits: bool = no_effect(False)
    print_iter_log: bool = no_effect(False)
    moe_config: MoeConfig | None = no_effect(None)
    enable_attention_dp: bool = no_effect(False, "attention is sharded by head")
    attention_dp_config: AttentionDpConfig | None = no_effect(None)
    enable_lm_head_tp_in_adp: bool = no_effect(False)
    pp_partition: list[int] | None = no_effect(None, "stages get equal numbers of layers")
    env_overrides: dict[str, Any] | None = no_effect(None, "of other libraries' tuning variables")
    nvfp4_gemm_config: dict[str, Any] | None = no_effect(None)
    use_cute_dsl_blockscaling_mm: bool = no_effect(False)
    use_cute_dsl_blockscaling_bmm: bool = no_effect(False)
    disable_flashinfer_sampling: bool = no_effect(False)
    enable_min_latency: bool = no_effect(False)
    enable_layerwise_nvtx_marker: bool = no_effect(False)
    batch_wait_timeout_iters: int = no_effect(0)
    batch_wait_max_tokens_ratio: float = no_effect(0)
    iter_stats_max_iterations: int | None = no_effect(None, "see `max_stats_len`")
    request_stats_max_iterations: int | None = no_effect(None)
    perf_metrics_max_requests: int = no_effect(0)

    context_parallel_size: int = not_built(1)
    moe_cluster_parallel_size: int | None = not_built(None, 1, -1)
    cp_config: Any = not_built(None, {})
    kv_connector_config: Any = not_built(None)
    cache_transceiver_config: Any = not_built(None)
    sparse_attention_config: Any = not_built(None)
    force_dynamic_quantization: bool = not_built(False)
    checkpoint_format: str | None = not_built(None, "HF")
    custom_tokenizer: str | None = not_built(None)
    mm_encoder_only: bool = not_built(False, why="use `MultimodalEncoder`")
    otlp_traces_endpoint: str | None = not_built(None)

    @classmethod
    def _checked(cls, name: str, value: Any) -> Any:
        if name == "dtype":  # torch.bfloat16 and its kind name a type too.
            value = str(value).removeprefix("torch.")
            value = {"half": "float16", "float": "float32"}.get(value, value)
        return super()._checked(name, value)

    def _check_together(self) -> None:
        if self.enable_attention_dp and self.tensor_parallel_size > 1:
            warn_of_attention_dp(self.tensor_parallel_size)
        faults: list[Exception] = []
        if others := untunable_variables(self.env_overrides or {}):
            faults.append(
                ValueError(f"env_overrides cannot set {', '.join(others)}: use the environment")
            )
        if self.orchestrator_type == "rpc":
            faults.append(NotImplementedError("orchestrator_type='rpc' is not built in tokenmill"))
        for name in ("ray_worker_extension_cls", "ray_placement_config"):
            if self.orchestrator_type != "ray" and getattr(self, name) is not None:
                faults.append(ValueError(f"{name} needs orchestrator_type='ray'"))
        if self.orchestrator_type == "ray" and self.gpus_per_node is not None:
            faults.append(
                ValueError("gpus_per_node cannot go with Ray, which gives each rank a GPU itself")
            )
        if faults:
            raise_together(faults)


TorchLlmArgs = LlmArgs
