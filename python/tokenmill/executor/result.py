"""What one choice of a request has produced."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

__all__ = [
    "CompletionOutput",
    "KvCacheMetrics",
    "Logprob",
    "RequestPerfMetrics",
    "SpeculativeDecodingMetrics",
    "TimingMetrics",
]


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # 1 is the likeliest


@dataclass(slots=True)
class TimingMetrics:
    """On the clock of `time.monotonic()`; None until it has happened."""

    arrival_time: timedelta
    first_scheduled_time: timedelta | None
    first_token_time: timedelta | None
    last_token_time: timedelta | None


@dataclass(slots=True)
class KvCacheMetrics:
    """The prompt's blocks. One that was partly reused counts as reused."""

    num_reused_blocks: int
    num_missed_blocks: int
    kv_cache_hit_rate: float


@dataclass(slots=True)
class SpeculativeDecodingMetrics:
    acceptance_rate: float
    total_accepted_draft_tokens: int
    total_draft_tokens: int


@dataclass(slots=True)
class RequestPerfMetrics:
    timing_metrics: TimingMetrics
    kv_cache_metrics: KvCacheMetrics
    speculative_decoding: SpeculativeDecodingMetrics


@dataclass(slots=True)
class CompletionOutput:
    """One choice. In a stream it is cumulative, and the `_diff` properties hold what is new."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    # Per position a dict[int, Logprob], or a float in the simple format.
    logprobs: list[Any] = field(default_factory=list)
    prompt_logprobs: list[Any] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "cancelled"] | None = None
    stop_reason: int | str | None = None
    generation_logits: Any = field(default=None, compare=False)  # float32 [length, vocab]
    request_perf_metrics: RequestPerfMetrics | None = field(default=None, compare=False)
    routed_experts: Any = field(default=None, compare=False)  # int16 [positions, layers, experts]
    # The bytes of the core's `layer_outputs`, in pieces.
    _layer_outputs: tuple[bytearray, ...] = field(default=(), init=False, repr=False, compare=False)
    # The lengths of the text, the ids and the log-probabilities before the latest news.
    _seen: tuple[int, int, int] = field(default=(0, 0, 0), init=False, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def text_diff(self) -> str:
        return self.text[self._seen[0] :]

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self._seen[1] :]

    @property
    def logprobs_diff(self) -> list[Any]:
        return self.logprobs[self._seen[2] :]
