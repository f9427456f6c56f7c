"""How one request generates."""

import abc
import enum
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenmill._options.settings import INT32_MAX, Settings, no_effect, not_built, within

__all__ = [
    "BatchedLogitsProcessor",
    "GuidedDecodingParams",
    "LogitsProcessor",
    "LogprobMode",
    "SamplingParams",
]


class LogprobMode(str, enum.Enum):
    RAW = "raw"
    PROCESSED = "processed"


@dataclass
class GuidedDecodingParams(Settings):
    """What the reply must match. At most one field is set."""

    json: Any = None  # a schema: JSON text, a dict or a pydantic model
    regex: str | None = None
    grammar: str | None = None  # EBNF (GBNF) or Lark
    json_object: bool = False

    structural_tag: str | None = not_built(None)

    @property
    def _given(self) -> list[str]:
        names = [name for name in ("json", "regex", "grammar") if getattr(self, name) is not None]
        return names + ["json_object"] * self.json_object

    def _check_together(self) -> None:
        if len(self._given) > 1:
            raise ValueError(f"guided decoding takes one guide, not {' and '.join(self._given)}")


class LogitsProcessor(abc.ABC):
    """Edits one choice's logits before each token. Any callable of this shape will do."""

    @abc.abstractmethod
    def __call__(
        self,
        req_id: int,
        logits: Any,
        token_ids: list[list[int]],
        stream_ptr: int | None,
        client_id: int | None,
    ) -> None:
        """Edits `logits`, a float32 numpy array [1, 1, vocab], in place.

        `token_ids[0]` is the prompt and the output so far. The last two arguments are None.
        """


class BatchedLogitsProcessor(abc.ABC):
    """Edits the logits of a whole step. Any callable of this shape will do."""

    @abc.abstractmethod
    def __call__(
        self,
        req_ids: list[int],
        logits: list[Any],
        token_ids: list[list[list[int]]],
        stream_ptr: int | None,
        client_ids: list[int | None],
    ) -> None:
        """Like `LogitsProcessor`, with one list entry per choice."""


@dataclass(kw_only=True, repr=False)
class SamplingParams(Settings):
    """The settings of a request. With none of the four filters set, decoding is greedy."""

    max_tokens: int | None = within(32, 1, 2**63)
    min_tokens: int | None = within(None, 0)
    n: int = within(1, 1)
    best_of: int | None = within(None, 1)

    temperature: float | None = within(None, 0)
    top_k: int | None = within(None, 0)
    top_p: float | None = within(None, 0, 1)
    min_p: float | None = within(None, 0, 1)
    top_p_decay: float | None = within(None, 0, 1, above=True)
    top_p_min: float | None = within(None, 0, 1, above=True)
    top_p_reset_ids: int | None = within(None, -1)
    seed: int | None = within(None, -(2**63), 2**64 - 1)

    repetition_penalty: float | None = within(None, 0, above=True)
    presence_penalty: float | None = within(None, -INT32_MAX)
    frequency_penalty: float | None = within(None, -INT32_MAX)
    prompt_ignore_length: int | None = within(None, 0)
    no_repeat_ngram_size: int | None = within(None, 0)
    bad: str | list[str] | None = None
    bad_token_ids: list[int] | None = within(None, 0)
    embedding_bias: Any = None
    logits_processor: Callable[..., Any] | list[Callable[..., Any]] | None = None
    apply_batched_logits_processor: bool = False
    thinking_token_budget: int | None = within(None, -1)
    guided_decoding: GuidedDecodingParams | None = None

    end_id: int | None = within(None, -1)
    ignore_eos: bool = False
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = within(None, 0)
    include_stop_str_in_output: bool = False

    logprobs: int | None = within(None, 0, 100)
    prompt_logprobs: int | None = within(None, 0, 100)
    logprobs_mode: LogprobMode = LogprobMode.RAW
    logprobs_simple_format: bool = False
    prompt_logprobs_simple_format: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_routed_experts: bool = False
    return_perf_metrics: bool = False
    exclude_input_from_output: bool = True

    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = within(None, 1)

    pad_id: int | None = no_effect(None)
    spaces_between_special_tokens: bool = no_effect(True)

    use_beam_search: bool = not_built(False)
    length_penalty: float | None = not_built(None, 0)
    early_stopping: int | None = not_built(None, 1)
    beam_search_diversity_rate: float | None = not_built(None, 0)
    beam_width_array: list[int] | None = not_built(None)
    additional_model_outputs: list[str] | None = not_built(None, [])
    return_encoder_output: bool = not_built(False)

    def __repr__(self) -> str:
        fields = self.__dataclass_fields__
        changed = [
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if name not in fields or value is not fields[name].default
        ]
        return f"SamplingParams({', '.join(changed)})"

    @property
    def _greedy(self) -> bool:
        if self.temperature == 0 or self.top_k == 1 or self.top_p == 0 or self.min_p == 1:
            return True
        filters = (self.temperature, self.top_k, self.top_p, self.min_p)
        return all(value is None for value in filters) and self.top_p_decay in (None, 1)

    def _allows_equal_choices(self) -> bool:
        return bool(os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING"))

    def _check(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(value := getattr(self, name), bool):
                setattr(self, name, 0 if value else None)
        super()._check()

    def _check_together(self) -> None:
        choices = self.best_of or self.n
        if choices < self.n:
            raise ValueError(f"best_of ({choices}) must be at least n ({self.n})")
        if choices > 1 and self._greedy and not self._allows_equal_choices():
            raise ValueError(
                f"greedy decoding would give {choices} equal choices: set a temperature above 0, "
                "or leave n and best_of at 1"
            )
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})"
            )
        if self.logprobs_simple_format and self.logprobs:
            raise ValueError("logprobs_simple_format needs logprobs=0")
        if self.prompt_logprobs_simple_format and self.prompt_logprobs:
            raise ValueError("prompt_logprobs_simple_format needs prompt_logprobs=0")
        for name, texts in (("stop", self.stop), ("bad", self.bad)):
            if texts == "" or (isinstance(texts, list) and "" in texts):
                raise ValueError(f"{name} must not hold an empty string")
