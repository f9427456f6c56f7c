"""Settings that tune TensorRT-LLM's internals. They are checked, and have no effect."""

import functools
from dataclasses import dataclass
from typing import Any

from tokenmill import _log
from tokenmill._options.settings import Settings

# Variables of TensorRT-LLM and of the libraries that it tunes.
_TUNING_PREFIXES = ("TRTLLM_", "TLLM_", "NCCL_", "UCX_", "PYTORCH_", "TORCH")
_READ_HERE = "TLLM_ALLOW_N_GREEDY_DECODING"


@dataclass(kw_only=True)
class MoeConfig(Settings):
    backend: str = "AUTO"
    max_num_tokens: int | None = None
    load_balancer: Any = None
    disable_finalize_fusion: bool = False
    use_low_precision_moe_combine: bool = False


@dataclass(kw_only=True)
class AttentionDpConfig(Settings):
    enable_balance: bool = False
    timeout_iters: int = 50
    batching_wait_iters: int = 10
    enable_kv_cache_aware_routing: bool = False


@dataclass(kw_only=True)
class TorchCompileConfig(Settings):
    enable_fullgraph: bool = True
    enable_inductor: bool = False
    enable_piecewise_cuda_graph: bool = False
    capture_num_tokens: list[int] | None = None
    enable_userbuffers: bool = True
    max_num_streams: int = 1


@dataclass(kw_only=True)
class DynamicBatchConfig(Settings):
    enable_batch_size_tuning: bool = True
    enable_max_num_tokens_tuning: bool = False
    dynamic_batch_moving_average_window: int = 128


def untunable_variables(variables: dict[str, Any]) -> list[str]:
    """Those that could matter here, and may have been read already."""
    return [
        name
        for name in map(str, variables)
        if name == _READ_HERE or not name.startswith(_TUNING_PREFIXES)
    ]


@functools.cache
def warn_of_attention_dp(ranks: int) -> None:
    _log.warning(
        f"enable_attention_dp is not built, so the {ranks} ranks run one batch together: "
        "max_batch_size and max_num_tokens count for all of them, and not for each"
    )
