"""The arguments of `LLM`. docs/arguments.md is made from them."""

import enum
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from datetime import timedelta
from typing import Any, ClassVar, Literal

from tokenmill._options.settings import (
    INT32_MAX,
    NATURAL,
    POSITIVE,
    NotBuilt,
    Settings,
    Use,
    largest,
    no_effect,
    not_built,
    own,
    refuse,
    row,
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
class DecodingBaseConfig(Settings):
    """What every kind of speculative decoding takes. In a dict, `decoding_type` names the kind."""

    decoding_type: ClassVar[str] = ""
    _method: ClassVar[str] = "none"  # the core's name

    max_draft_len: int | None = row("speculation.max_drafts", None)
    draft_len_schedule: dict[int, int] | None = row("speculation.schedule")
    max_concurrency: int | None = own(None, "No drafts above this batch size", range=POSITIVE)
    speculative_model: str | os.PathLike[str] | None = own(None, "A folder or a Hub id")
    speculative_model_dir: str | os.PathLike[str] | None = own(None, "Another name for it")

    enable_penalty: bool = no_effect(False, "penalties always apply")

    acceptance_rate_window_size: int | None = not_built(None)
    acceptance_rate_threshold: float | None = not_built(None, why="the length follows acceptance")
    use_rejection_sampling: bool = not_built(False)
    use_dynamic_tree: bool | None = not_built(False, None, why="drafts form one chain")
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
        loads = self._method in ("eagle3", "draft_model")
        if loads != (self.speculative_model is not None):
            raise ValueError(f"{name} {'needs a' if loads else 'takes no'} speculative_model")
        if (schedule := self.draft_len_schedule) is None:
            return
        if self.max_concurrency is not None:
            raise ValueError(f"{name} takes max_concurrency or draft_len_schedule, not both")
        most = self.max_draft_len or largest("speculation.max_drafts")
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
    _method: ClassVar[str] = "ngram"

    max_matching_ngram_size: int = row("speculation.ngram.max_size")
    is_use_oldest: bool = row("speculation.ngram.oldest")
    is_public_pool: bool = row("speculation.ngram.shared")

    is_keep_all: bool = no_effect(True)


@dataclass(kw_only=True)
class SADecodingConfig(DecodingBaseConfig):
    """NGram with other defaults. A size of -1 is the largest."""

    decoding_type: ClassVar[str] = "SA"
    _method: ClassVar[str] = "ngram"

    max_matching_ngram_size: int = row("speculation.ngram.max_size", -1, unset=-1)
    enable_global_pool: bool = row("speculation.ngram.shared", False)


@dataclass(kw_only=True)
class Eagle3DecodingConfig(DecodingBaseConfig):
    """`speculative_model` is a head that was trained for the model. Also `EagleDecodingConfig`."""

    decoding_type: ClassVar[str] = "Eagle3"
    _method: ClassVar[str] = "eagle3"

    eagle3_layers_to_capture: list[int] | None = row("speculation.eagle3_layers")

    eagle3_one_model: bool | None = no_effect(True)


EagleDecodingConfig = Eagle3DecodingConfig


@dataclass(kw_only=True)
class MTPDecodingConfig(DecodingBaseConfig):
    """Drafts with the checkpoint's own multi-token prediction module."""

    decoding_type: ClassVar[str] = "MTP"
    _method: ClassVar[str] = "mtp"

    num_nextn_predict_layers: int | None = own(
        None, "Another name for `max_draft_len`", range=(1, largest("speculation.max_drafts"))
    )

    use_relaxed_acceptance_for_thinking: bool = own(
        False, "Keeps near misses while the model thinks, which changes the output"
    )
    relaxed_topk: int = row("speculation.relaxed.top_k", 1)
    relaxed_delta: float = row("speculation.relaxed.delta", 0.0)
    begin_thinking_phase_token: int | None = row("speculation.relaxed.open")
    end_thinking_phase_token: int | None = row("speculation.relaxed.close")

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
    _method: ClassVar[str] = "draft_model"


@dataclass(kw_only=True)
class UserProvidedDecodingConfig(DecodingBaseConfig):
    """Drafts come from your own code."""

    decoding_type: ClassVar[str] = "User_Provided"
    _method: ClassVar[str] = "user"

    drafter: Any = own(None, "Its `prepare_draft_tokens` runs before each step")

    resource_manager: Any = not_built(None)

    def _check_together(self) -> None:
        if not callable(getattr(self.drafter, "prepare_draft_tokens", None)):
            raise ValueError(
                "UserProvidedDecodingConfig.drafter must have a method prepare_draft_tokens"
            )
        super()._check_together()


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

    dynamic_batch_config: DynamicBatchConfig | None = not_built(None)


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

    max_batch_size: int | None = row("max_batch_size", use=Use.FLAG)
    max_num_tokens: int | None = row("max_num_tokens", use=Use.FLAG)
    max_seq_len: int | None = row("max_seq_len", use=Use.FLAG)
    max_input_len: int | None = row("max_input_len")
    fail_fast_on_attention_window_too_large: bool = row("fail_if_sequence_does_not_fit")
    enable_chunked_prefill: bool = row("chunked_prefill")
    disable_overlap_scheduler: bool = own(False, "Plans a step only when the last has ended")
    stream_interval: int = row("stream_interval")
    kv_cache_config: KvCacheConfig | None = own(KvCacheConfig, "The KV cache")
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

    tokenizer_mode: Literal["auto", "slow"] = no_effect("auto")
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
        if self.orchestrator_type == "rpc":
            refuse("orchestrator_type='rpc'")
        if self.orchestrator_type != "ray" and self.ray_worker_extension_cls is not None:
            raise ValueError("ray_worker_extension_cls needs orchestrator_type='ray'")
        if self.orchestrator_type == "ray" and self.gpus_per_node is not None:
            raise ValueError("gpus_per_node cannot go with Ray, which gives each rank a GPU itself")


TorchLlmArgs = LlmArgs
