"""The arguments of `LLM`. docs/tensorrt-llm.md says what each does."""

import enum
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar, Literal

from tokenmill._options.settings import (
    INT32_MAX,
    NotBuilt,
    Settings,
    no_effect,
    not_built,
    refuse,
    within,
)
from tokenmill.lora_helper import LoraConfig

__all__ = [
    "CapacitySchedulerPolicy",
    "ContextChunkingPolicy",
    "CudaGraphConfig",
    "DecodingBaseConfig",
    "DraftTargetDecodingConfig",
    "DynamicBatchConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "KvCacheConfig",
    "KvCacheRetentionConfig",
    "LlmArgs",
    "LoraConfig",
    "MTPDecodingConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "PeftCacheConfig",
    "SADecodingConfig",
    "SchedulerConfig",
    "TokenRangeRetentionConfig",
    "TorchLlmArgs",
    "UserProvidedDecodingConfig",
    "WaitingQueuePolicy",
]

_INT64_MAX = 2**63 - 1
_MAX_DRAFT_LEN = 15
_MAX_NGRAM_SIZE = 32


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


class DynamicBatchConfig(NotBuilt):
    """Dynamic batch tuning is not built."""


class MoeConfig(NotBuilt):
    """Its back ends and its load balancer are not built."""


@dataclass(kw_only=True)
class PeftCacheConfig(Settings):
    """The memory of the two caches of adapters."""

    host_cache_size: int | None = within(None, 1, _INT64_MAX)
    device_cache_percent: float | None = within(None, 0, 1, above=True)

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
class DecodingBaseConfig(Settings):
    """What every kind of speculative decoding takes. In a dict, `decoding_type` names the kind."""

    decoding_type: ClassVar[str] = ""
    _loads_model: ClassVar[bool] = False

    max_draft_len: int | None = within(None, 1, _MAX_DRAFT_LEN)
    draft_len_schedule: dict[int, int] | None = None
    max_concurrency: int | None = within(None, 1)
    speculative_model: str | os.PathLike[str] | None = None
    speculative_model_dir: str | os.PathLike[str] | None = None

    enable_penalty: bool = no_effect(False)

    acceptance_rate_window_size: int | None = not_built(None)
    acceptance_rate_threshold: float | None = not_built(None)
    use_rejection_sampling: bool = not_built(False)
    use_dynamic_tree: bool | None = not_built(False, None)
    dynamic_tree_max_topK: int | None = not_built(None)
    max_total_draft_tokens: int | None = not_built(None)
    eagle_choices: Any = not_built(None)
    sa_config: Any = not_built(None)

    @classmethod
    def _from_mapping(cls, values: Mapping[str, Any]) -> Any:
        if cls.decoding_type:
            return super()._from_mapping(values)
        kinds = {kind.decoding_type: kind for kind in DecodingBaseConfig.__subclasses__()}
        kinds["Eagle"] = Eagle3DecodingConfig
        rest = dict(values)
        name = rest.pop("decoding_type", None)
        for known, kind in kinds.items():
            if known.replace("_", "").lower() == str(name).replace("_", "").lower():
                return kind._from_mapping(rest)
        raise ValueError(
            f"speculative_config's decoding_type must be one of {', '.join(kinds)}, not {name!r}"
        )

    def _check_together(self) -> None:
        name = type(self).__name__
        self._take_alias("speculative_model", "speculative_model_dir")
        if self._loads_model != (self.speculative_model is not None):
            wrong = "needs a" if self._loads_model else "takes no"
            raise ValueError(f"{name} {wrong} speculative_model")
        if (schedule := self.draft_len_schedule) is None:
            return
        if self.max_concurrency is not None:
            raise ValueError(f"{name} takes max_concurrency or draft_len_schedule, not both")
        most = self.max_draft_len or _MAX_DRAFT_LEN
        if not schedule or not all(
            type(batch) is type(length) is int and 1 <= batch <= INT32_MAX and 0 <= length <= most
            for batch, length in schedule.items()
        ):
            raise ValueError(
                f"{name}.draft_len_schedule must map batch sizes of 1 or more to lengths from 0 "
                f"to {most}, not {reprlib.repr(schedule)}"
            )
        self.draft_len_schedule = dict(schedule)

    def _take_alias(self, name: str, alias: str) -> None:
        """Moves the alias's value to the field that it stands for."""
        values = vars(self)
        if values[alias] is None:
            return
        if values[name] not in (None, values[alias]):
            raise ValueError(f"{type(self).__name__}.{alias} is another name for {name}: give one")
        values[name], values[alias] = values[alias], None


@dataclass(kw_only=True)
class NGramDecodingConfig(DecodingBaseConfig):
    """Drafts what followed an earlier occurrence of the last few tokens."""

    decoding_type: ClassVar[str] = "NGram"

    max_matching_ngram_size: int = within(2, 1, _MAX_NGRAM_SIZE)
    is_use_oldest: bool = True
    is_public_pool: bool = True

    is_keep_all: bool = no_effect(True)


@dataclass(kw_only=True)
class SADecodingConfig(DecodingBaseConfig):
    """NGram with other defaults. A size of -1 is the largest."""

    decoding_type: ClassVar[str] = "SA"

    max_matching_ngram_size: int = within(-1, -1, _MAX_NGRAM_SIZE)
    enable_global_pool: bool = False

    def _check_together(self) -> None:
        if self.max_matching_ngram_size == 0:
            raise ValueError("SADecodingConfig.max_matching_ngram_size must be -1 or above 0")
        super()._check_together()


@dataclass(kw_only=True)
class Eagle3DecodingConfig(DecodingBaseConfig):
    """`speculative_model` is a head that was trained for the model."""

    decoding_type: ClassVar[str] = "Eagle3"
    _loads_model: ClassVar[bool] = True

    eagle3_layers_to_capture: list[int] | None = within(None, 0)

    eagle3_one_model: bool | None = no_effect(True)


EagleDecodingConfig = Eagle3DecodingConfig


@dataclass(kw_only=True)
class MTPDecodingConfig(DecodingBaseConfig):
    """Drafts with the checkpoint's own multi-token prediction module."""

    decoding_type: ClassVar[str] = "MTP"

    num_nextn_predict_layers: int | None = within(None, 1, _MAX_DRAFT_LEN)

    use_relaxed_acceptance_for_thinking: bool = False
    relaxed_topk: int = within(1, 1)
    relaxed_delta: float = within(0.0, 0, 1)
    begin_thinking_phase_token: int | None = within(None, 0)
    end_thinking_phase_token: int | None = within(None, 0)

    use_mtp_vanilla: bool = not_built(False)

    def _check_together(self) -> None:
        self._take_alias("max_draft_len", "num_nextn_predict_layers")
        marks = (self.begin_thinking_phase_token, self.end_thinking_phase_token)
        is_default = (self.relaxed_topk, self.relaxed_delta, *marks) == (1, 0, None, None)
        if not (is_default or self.use_relaxed_acceptance_for_thinking):
            raise ValueError(
                "MTPDecodingConfig's relaxed_topk, relaxed_delta and thinking phase tokens need "
                "use_relaxed_acceptance_for_thinking=True"
            )
        super()._check_together()


@dataclass(kw_only=True)
class DraftTargetDecodingConfig(DecodingBaseConfig):
    """`speculative_model` is a smaller model with the same vocabulary."""

    decoding_type: ClassVar[str] = "Draft_Target"
    _loads_model: ClassVar[bool] = True


@dataclass(kw_only=True)
class UserProvidedDecodingConfig(DecodingBaseConfig):
    """`drafter.prepare_draft_tokens(scheduled_requests, resource_manager)` runs before a step."""

    decoding_type: ClassVar[str] = "User_Provided"

    drafter: Any = None

    resource_manager: Any = not_built(None)

    def _check_together(self) -> None:
        if not callable(getattr(self.drafter, "prepare_draft_tokens", None)):
            raise ValueError(
                "UserProvidedDecodingConfig.drafter must have a method prepare_draft_tokens"
            )
        super()._check_together()


@dataclass(kw_only=True)
class KvCacheConfig(Settings):
    """The pool takes the least of its three limits."""

    free_gpu_memory_fraction: float | None = within(0.9, 0, 1, above=True)
    max_tokens: int | None = within(None, 1, _INT64_MAX)
    max_gpu_total_bytes: int = within(0, 0, _INT64_MAX)
    tokens_per_block: int = within(64, 4, 256)
    dtype: Literal["auto", "fp8", "nvfp4"] = "auto"
    mamba_ssm_cache_dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    copy_on_partial_reuse: bool = True
    host_cache_size: int | None = within(None, 0, _INT64_MAX)
    secondary_offload_min_priority: int | None = within(None, 0, 100)
    max_attention_window: list[int] | None = within(None, 1)
    event_buffer_max_size: int = within(0, 0)
    sink_token_length: int | None = within(None, 0)

    onboard_blocks: bool = no_effect(True)
    use_uvm: bool = no_effect(False)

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
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
    context_chunking_policy: ContextChunkingPolicy | None = None
    waiting_queue_policy: WaitingQueuePolicy = WaitingQueuePolicy.FCFS
    max_queued_requests: int = within(2**20, 1, _INT64_MAX)

    dynamic_batch_config: DynamicBatchConfig | None = not_built(None)


@dataclass(kw_only=True)
class CudaGraphConfig(Settings):
    """Sizes count the tokens of a step, which is its batch size when it only decodes."""

    batch_sizes: list[int] | None = within(None, 1)
    max_batch_size: int = within(0, 0)
    enable_padding: bool = True

    def _check_together(self) -> None:
        if self.batch_sizes and self.max_batch_size not in (0, max(self.batch_sizes)):
            raise ValueError(
                f"CudaGraphConfig.max_batch_size ({self.max_batch_size}) must be the largest of "
                f"batch_sizes ({max(self.batch_sizes)}), or be left out"
            )


@dataclass
class TokenRangeRetentionConfig(Settings):
    """Prompt positions [token_start, token_end); None is the prompt's end."""

    token_start: int = within(0, 0)
    token_end: int | None = within(None, 1)
    priority: int = within(35, 0, 100)
    duration_ms: timedelta | float | None = None


_TokenRange = TokenRangeRetentionConfig  # The class below takes the name for its attribute.


@dataclass
class KvCacheRetentionConfig(Settings):
    """Priorities from 0 to 100 for a request's cached blocks; the lowest are evicted first."""

    TokenRangeRetentionConfig = _TokenRange

    token_range_retention_configs: list[_TokenRange] = field(default_factory=list)
    decode_retention_priority: int = within(35, 0, 100)
    decode_duration_ms: timedelta | float | None = None

    transfer_mode: Any = not_built(None)
    directory: str | None = not_built(None, "")


@dataclass(kw_only=True)
class LlmArgs(Settings):
    model: str | os.PathLike[str]
    tokenizer: Any = None
    skip_tokenizer_init: bool = False
    revision: str | None = None
    tokenizer_revision: str | None = None
    model_kwargs: dict[str, Any] | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantization: Literal["fp8"] | None = None
    cpu_threads: int | None = within(None, 1)
    deterministic: bool = False

    max_batch_size: int | None = within(2048, 1)
    max_num_tokens: int | None = within(None, 1)
    max_seq_len: int | None = within(None, 1)
    max_input_len: int | None = within(None, 1)
    fail_fast_on_attention_window_too_large: bool = False
    enable_chunked_prefill: bool = True
    disable_overlap_scheduler: bool = False
    stream_interval: int = within(1, 1)
    kv_cache_config: KvCacheConfig | None = field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig | None = field(default_factory=SchedulerConfig)
    cuda_graph_config: CudaGraphConfig | None = field(default_factory=CudaGraphConfig)
    speculative_config: DecodingBaseConfig | None = None

    tensor_parallel_size: int = within(1, 1)
    pipeline_parallel_size: int = within(1, 1)
    moe_expert_parallel_size: int | None = within(None, -1)
    moe_tensor_parallel_size: int | None = within(None, -1)
    gpus_per_node: int | None = within(None, 1)
    orchestrator_type: Literal["mpi", "ray", "rpc"] | None = None
    ray_worker_extension_cls: str | None = None

    generation_config: Literal["trtllm", "auto"] = "trtllm"
    enable_lora: bool = False
    lora_config: LoraConfig | None = None
    peft_cache_config: PeftCacheConfig | None = None
    batched_logits_processor: Callable[..., Any] | None = None
    guided_decoding_backend: Literal["llguidance", "xgrammar"] | None = None
    sampler_force_async_worker: bool = False
    enable_iter_perf_stats: bool = False
    enable_iter_req_stats: bool = False
    return_perf_metrics: bool = False
    max_stats_len: int = within(1000, 1)

    tokenizer_mode: Literal["auto", "slow"] = no_effect("auto")
    trust_remote_code: bool = no_effect(False)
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

    max_beam_width: int | None = not_built(1, None)
    context_parallel_size: int = not_built(1)
    moe_cluster_parallel_size: int | None = not_built(None, 1, -1)
    enable_attention_dp: bool = not_built(False)
    moe_config: MoeConfig | None = not_built(None)
    cache_transceiver_config: Any = not_built(None)
    sparse_attention_config: Any = not_built(None)

    def _check(self) -> None:
        # torch.bfloat16 and its kind name a type too.
        name = str(self.dtype).removeprefix("torch.")
        vars(self)["dtype"] = {"half": "float16", "float": "float32"}.get(name, name)
        super()._check()

    def _check_together(self) -> None:
        for name in ("moe_expert_parallel_size", "moe_tensor_parallel_size"):
            if getattr(self, name) == 0:
                raise ValueError(f"{name} must be positive, or None")
        if self.orchestrator_type == "rpc":
            refuse("orchestrator_type='rpc'")
        if self.orchestrator_type != "ray" and self.ray_worker_extension_cls is not None:
            raise ValueError("ray_worker_extension_cls needs orchestrator_type='ray'")
        if self.orchestrator_type == "ray" and self.gpus_per_node is not None:
            raise ValueError("gpus_per_node cannot go with Ray, which gives each rank a GPU itself")


TorchLlmArgs = LlmArgs
