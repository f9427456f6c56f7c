"""How one request generates."""

import abc
import enum
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenmill._options.settings import (
    NATURAL,
    POSITIVE,
    Settings,
    Use,
    no_effect,
    not_built,
    own,
    row,
)

__all__ = [
    "BatchedLogitsProcessor",
    "GuidedDecodingParams",
    "LogitsProcessor",
    "LogprobMode",
    "SamplingParams",
]

_PENALTY = Use.SERVER | Use.CHECKPOINT
# Settings by name, each with the value that leaves it off.
_OF_SEARCH = {
    "length_penalty": 0,
    "early_stopping": 1,
    "beam_search_diversity_rate": 0,
    "beam_width_array": [],
}
_OF_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "top_p_decay": 1, "min_p": 0}
_EARLY_STOPPING: dict[Any, int] = {False: 0, True: 1, "never": 2}


class LogprobMode(str, enum.Enum):
    RAW = "raw"
    PROCESSED = "processed"


@dataclass
class GuidedDecodingParams(Settings):
    """What the reply must match. At most one field is set."""

    json: Any = own(None, "A schema: JSON text, a dict or a pydantic model")
    regex: str | None = own(None, "A regular expression")
    grammar: str | None = own(None, "EBNF (GBNF) or Lark")
    json_object: bool = own(False, "Any JSON object")
    structural_tag: Any = own(
        None, "Text with tagged parts, in xgrammar's form: JSON text or a dict"
    )

    @property
    def _given(self) -> list[str]:
        kinds = ("json", "regex", "grammar", "structural_tag")
        names = [name for name in kinds if getattr(self, name) is not None]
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

    max_tokens: int | None = row("stop.max_tokens", range=(1, 2**63))
    min_tokens: int | None = row("stop.min_tokens", None, Use.SERVER)
    n: int = row("n", use=Use.SERVER)
    best_of: int | None = row("best_of", None, Use.SERVER)

    use_beam_search: bool = own(
        False, "Searches with `best_of` beams, up to the LLM's `max_beam_width`", Use.SERVER
    )
    length_penalty: float | None = row("beam_search.length_penalty", None, Use.SERVER)
    early_stopping: int | None = row("beam_search.early_stopping", None, Use.SERVER)
    beam_search_diversity_rate: float | None = row("beam_search.diversity_rate", None, Use.SERVER)
    beam_width_array: list[int] | None = row("beam_search.widths", None, Use.SERVER)

    temperature: float | None = row("sampling.temperature", None, Use.FILTER | Use.EVERYWHERE)
    top_k: int | None = row("sampling.top_k", None, Use.FILTER | Use.EVERYWHERE)
    top_p: float | None = row("sampling.top_p", None, Use.FILTER | Use.EVERYWHERE)
    min_p: float | None = row("sampling.min_p", None, Use.FILTER | Use.EVERYWHERE)
    top_p_decay: float | None = row("sampling.top_p_decay", None, Use.FILTER)
    top_p_min: float | None = row("sampling.top_p_min", None, Use.FILTER)
    top_p_reset_ids: int | None = row("sampling.top_p_reset_token", None, Use.FILTER, unset=-1)
    seed: int | None = row(
        "sampling.seed", None, Use.FLAG | Use.SERVER, range=(-(2**63), 2**64 - 1)
    )

    repetition_penalty: float | None = row("sampling.repetition_penalty", None, Use.EVERYWHERE)
    presence_penalty: float | None = row("sampling.presence_penalty", None, _PENALTY)
    frequency_penalty: float | None = row("sampling.frequency_penalty", None, _PENALTY)
    prompt_ignore_length: int | None = row("sampling.prompt_ignore_length", None)
    no_repeat_ngram_size: int | None = row("sampling.no_repeat_ngram_size", None, Use.CHECKPOINT)
    bad: str | list[str] | None = own(None, "Banned strings, each as it tokenises alone")
    bad_token_ids: list[int] | None = own(None, "Banned tokens", range=NATURAL)
    embedding_bias: Any = own(None, "A number for each token, added to its logit")
    logits_processor: Callable[..., Any] | list[Callable[..., Any]] | None = own(
        None, "Edits the logits before each token"
    )
    apply_batched_logits_processor: bool = row("use_batched_logits_processor")
    thinking_token_budget: int | None = row(
        "sampling.thinking_budget.tokens", None, Use.SERVER, unset=-1
    )
    guided_decoding: GuidedDecodingParams | None = own(None, "What the output must match")

    end_id: int | None = own(
        None,
        "Replaces the tokenizer's end token; those of the configs still count. -1 is `ignore_eos`",
        range=NATURAL,
        unset=-1,
    )
    ignore_eos: bool = row("stop.ignore_eos", use=Use.SERVER)
    stop: str | list[str] | None = own(None, "Strings that end the output", Use.SERVER)
    stop_token_ids: list[int] | None = own(None, "Tokens that end it", Use.SERVER, range=NATURAL)
    include_stop_str_in_output: bool = own(False, "Keeps the stop string or token", Use.SERVER)

    logprobs: int | None = row("output.logprobs")
    prompt_logprobs: int | None = row("output.prompt_logprobs")
    logprobs_mode: LogprobMode = own(LogprobMode.RAW, "Before or after penalties and filters")
    logprobs_simple_format: bool = own(False, "Plain numbers in place of dicts. Needs `logprobs=0`")
    prompt_logprobs_simple_format: bool = own(False, "The same for the prompt")
    return_context_logits: bool = row("output.context_logits")
    return_generation_logits: bool = row("output.generation_logits")
    return_routed_experts: bool = row("output.routed_experts")
    return_perf_metrics: bool = own(False, "Fills `request_perf_metrics`")
    exclude_input_from_output: bool = own(
        True, "If false, tokens and text begin with the prompt; log-probabilities and logits do not"
    )

    detokenize: bool = own(True, "Outputs have text")
    add_special_tokens: bool = own(True, "The tokenizer adds its own to a text prompt, such as BOS")
    skip_special_tokens: bool = own(True, "The text leaves out special tokens", Use.SERVER)
    truncate_prompt_tokens: int | None = own(
        None, "Keeps this many of the prompt's last tokens", Use.SERVER, range=POSITIVE
    )

    pad_id: int | None = no_effect(None, "nothing is padded")
    spaces_between_special_tokens: bool = no_effect(True, "fast tokenizers add none")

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
    def _sequences(self) -> int:
        """How many run at once."""
        widths = self.beam_width_array
        return widths[-1] if widths else self.best_of or self.n

    @property
    def _greedy(self) -> bool:
        return self.use_beam_search or self._takes_likeliest

    @property
    def _takes_likeliest(self) -> bool:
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
        if isinstance(self.early_stopping, bool | str):  # as transformers spells it
            self.early_stopping = _EARLY_STOPPING.get(self.early_stopping, self.early_stopping)
        super()._check()

    def _turned_on(self, settings: dict[str, Any]) -> list[str]:
        return [name for name, off in settings.items() if getattr(self, name) not in (None, off)]

    def _check_search(self) -> None:
        names = [] if self._takes_likeliest else self._turned_on(_OF_SAMPLING)
        names += self._turned_on({"thinking_token_budget": -1, "logprobs_mode": LogprobMode.RAW})
        if names:
            raise ValueError(f"{names[0]} cannot go with use_beam_search; leave it unset")
        widths = self.beam_width_array
        if widths and widths != sorted(widths):
            raise ValueError("beam_width_array must not fall from one step to the next")
        if widths and widths[-1] < self.n:
            raise ValueError(f"beam_width_array must reach n ({self.n}), not {widths[-1]}")
        if widths and widths[-1] > (self.best_of or widths[-1]):
            raise ValueError(f"beam_width_array must not exceed best_of ({self.best_of})")

    def _check_together(self) -> None:
        choices = self.best_of or self.n
        if choices < self.n:
            raise ValueError(f"best_of ({choices}) must be at least n ({self.n})")
        if self.use_beam_search:
            self._check_search()
        elif names := self._turned_on(_OF_SEARCH):
            raise ValueError(f"{names[0]} needs use_beam_search")
        elif choices > 1 and self._greedy and not self._allows_equal_choices():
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
