"""A request's settings, checked and split into the core's part and Python's.

`to_core` takes over each field that has a row. The functions here add what is no plain copy.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from tokenmill._guided import grammars
from tokenmill._guided.compiler import Compiler
from tokenmill._images.media import Media
from tokenmill._options.llm_args import KvCacheRetentionConfig
from tokenmill._options.lora import adapter_ref
from tokenmill._options.settings import INT32_MAX, Use, fields_of, to_core
from tokenmill._requests.beam_endings import BeamEndings, StopTokens
from tokenmill._requests.processors import with_its_tensors
from tokenmill._requests.thinking_budget import TextBudget, choose_block
from tokenmill._text.detokenizer import Detokenizer, Stops
from tokenmill._text.reasoning import Thinking
from tokenmill._text.tokenizer import Tokenizer, check_text
from tokenmill.executor.request import DEFAULT_REQUEST_PRIORITY
from tokenmill.sampling_params import LogprobMode, SamplingParams


@dataclass(frozen=True)
class ModelFacts:
    """What requests need to know of the model and the LLM."""

    tokenizer: Tokenizer | None
    why_no_tokenizer: str
    vocab_size: int
    routes_shape: tuple[int, int]  # layers with experts, experts per token
    tokens_per_block: int
    sampling_defaults: Mapping[str, Any]
    banned_sequences: list[list[int]]  # by the checkpoint, for every request
    return_perf_metrics: bool
    compiler: Compiler | None  # None without a tokenizer
    media: Media

    def placeholder(self, modality: str) -> str:
        """What stands for an image or a video in a chat. Raises unless the model takes it."""
        return self.media.placeholder(self.need_tokenizer("chat"), modality)

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{what} needs a tokenizer, and {self.why_no_tokenizer}")
        return self.tokenizer

    def need_compiler(self, what: str) -> Compiler:
        if self.compiler is None:
            raise ValueError(f"{what} needs a tokenizer, and {self.why_no_tokenizer}")
        return self.compiler


@dataclass(frozen=True)
class Extras:
    """What the server asks for beyond `SamplingParams`."""

    grammar: grammars.Grammars | None = None  # in place of `guided_decoding`
    shown_tokens: frozenset[int] = frozenset()  # special, and in the text all the same
    signed_tokens: frozenset[int] = frozenset()  # those of them that follow `TOKEN_SIGN` there
    template: str | None = None  # that the prompt came from
    thinking: Thinking | None = None  # in place of the block that the template suggests
    continues_prompt: bool = False  # The text keeps the space that joins it to the prompt.
    stop_matcher: Callable[[list[str], bool, int], Stops] | None = None  # in place of StopMatcher
    packs_logprobs: bool = False  # Outputs hold `PackedEntries`, and entries go by rank.
    starts_thinking: bool = False  # The thinking budget counts from the first token.
    # Given a choice and its new tokens: whether the spent thinking budget may close the block now.
    may_end_thinking: Callable[[int, list[int]], bool] | None = None


class CallOptions(NamedTuple):
    """One request's. In a call each is one value for all prompts, or a list with one for each."""

    sampling_params: Any
    kv_cache_retention_config: Any = None
    cache_salt: Any = None
    priority: Any = DEFAULT_REQUEST_PRIORITY
    lora_request: Any = None
    prompt_adapter_request: Any = None
    disaggregated_params: Any = None


class RequestOptions:
    """Shared by all the requests of one call that have the same settings; never changed."""

    _stop_tokens: StopTokens  # of a beam search with stop strings

    def __init__(
        self, model: ModelFacts, call: CallOptions, streaming: bool, extras: Extras
    ) -> None:
        params, retention, salt, _, lora, *_ = call
        priority: float = call.priority
        self.model = model
        self.call = call
        self.extras = extras
        self.lora = lora  # The server's copy of an adapter's files lasts as long as this.
        self.params = params = _resolve(params, model.sampling_defaults)
        self.streaming = streaming
        self.stops = _as_list(params.stop)
        # Special tokens are left out of the text, so a stop string that names one matches by id.
        self.special_stops: dict[int, str] = {}
        if self.stops:
            tokenizer = model.need_tokenizer("stop")
            for text in self.stops:
                token = tokenizer._special_id_of(text)
                if params.skip_special_tokens and token is not None and token < model.vocab_size:
                    self.special_stops[token] = text
        self.shown_tokens = extras.shown_tokens
        if params.include_stop_str_in_output:
            self.shown_tokens = self.shown_tokens.union(self.special_stops)
        self.processors = list(map(with_its_tensors, _as_list(params.logits_processor)))

        best_of = params._sequences
        self.searches = params.use_beam_search and best_of > 1
        if streaming and best_of > params.n and not self.searches:
            raise ValueError("best_of above n cannot stream: the best are known only at the end")
        # The core cannot rank choices whose ends Python cuts off.
        cuts_ends = bool(self.stops or params.stop_token_ids)
        self.selects = best_of > params.n and cuts_ends and not self.searches
        self.choices = best_of if self.selects else params.n
        if not isinstance(priority, numbers.Real) or not 0 <= priority <= 1:
            raise ValueError(f"priority must be a number from 0 to 1, not {priority!r}")
        self.text_budget: TextBudget | None = None
        budget = self._thinking_budget()
        rows = to_core(params, without=Use.FILTER if params._greedy else Use.NONE)
        self.core: dict[str, Any] = rows | {
            "n": self.choices,
            "best_of": best_of,
            "priority": priority,
            "sampling": rows["sampling"] | _sampling(params, model) | {"thinking_budget": budget},
            "may_end_thinking": extras.may_end_thinking is not None,
            "stop": rows["stop"] | _stop(params, model, list(self.special_stops), extras.template),
            "output": rows["output"] | self._output(),
            "cache": _cache(retention, salt),
            "adapter": None if lora is None else adapter_ref(lora),
            "logits_processor": bool(self.processors or self.text_budget),
            "make_constraint": None,
            "beam_search": rows["beam_search"] if self.searches else None,
            "beam_endings": bool(self.stops),
        }
        if self.searches and self.stops:
            self._stop_tokens = StopTokens(
                model.need_tokenizer("stop"), self.stops, self._is_silent
            )
        guide = params.guided_decoding
        if grammar := extras.grammar or (guide and grammars.from_params(guide)):
            self._constrain(grammar)

    def _is_silent(self, token: int) -> bool:
        skips = self.params.skip_special_tokens and token not in self.shown_tokens
        return self.model.need_tokenizer("stop")._is_silent(token, skips)

    def new_beam_endings(self, prompt: list[int]) -> BeamEndings:
        """For a beam search with stop strings."""
        params, extras = self.params, self.extras
        tokenizer, skips = self.model.need_tokenizer("stop"), params.skip_special_tokens
        detokenizer = Detokenizer(tokenizer, skips, self.shown_tokens, extras.signed_tokens)
        if extras.continues_prompt or not params.exclude_input_from_output:
            detokenizer.follow(prompt)
        matcher = extras.stop_matcher
        new_matcher = (lambda stop: matcher([stop], False, 0)) if matcher else None
        return BeamEndings(self._stop_tokens, params.min_tokens or 0, detokenizer, new_matcher)

    def _thinking_budget(self) -> dict[str, Any] | None:
        """The core's, if each tag is one token. For other tags this sets `text_budget`."""
        tokens, extras = self.params.thinking_token_budget, self.extras
        if tokens is None or tokens == -1:
            return None
        tokenizer = self.model.need_tokenizer("thinking_token_budget")
        block = extras.thinking or choose_block(tokenizer, extras.template)
        block = block._replace(has_begun=extras.starts_thinking)
        opening, closing = (tokenizer.encode(tag, False) for tag in (block.open, block.close))
        if len(opening) == len(closing) == 1:
            ids = {"open": opening[0], "close": closing[0]}
            return {"tokens": tokens, "starts_open": block.has_begun, **ids}
        self.text_budget = TextBudget(tokenizer, block, tokens, extras.may_end_thinking)
        return None

    def _constrain(self, grammar: grammars.Grammars) -> None:
        stop = self.core["stop"]
        for name in ("ignore_eos", "min_tokens"):
            if stop[name]:
                raise ValueError(f"{name} cannot go with guided decoding, which decides the end")
        compiler = self.model.need_compiler("guided decoding")
        self.core["make_constraint"] = compiler.compile(grammar)
        stop["end_tokens"] += compiler.end_tokens

    def _output(self) -> dict[str, Any]:
        params = self.params
        # The last prompt log-probability is that of the first generated token.
        counts = [params.logprobs, params.prompt_logprobs, 0 if self.selects else None]
        return {
            "streaming": self.streaming or bool(self.stops),
            "logprobs": max((count for count in counts if count is not None), default=None),
            "processed_logprobs": params.logprobs is not None
            and params.logprobs_mode is LogprobMode.PROCESSED,
        }


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]


def _resolve(given: SamplingParams | None, defaults: Mapping[str, Any]) -> SamplingParams:
    if given is not None and not isinstance(given, SamplingParams):
        raise TypeError(f"sampling_params must be a SamplingParams, not {type(given).__name__}")
    given = given or SamplingParams()
    params = object.__new__(type(given))  # a copy, checked below
    vars(params).update(vars(given))
    unwanted = fields_of(SamplingParams, Use.FILTER) if params.use_beam_search else ()
    for name, value in defaults.items():
        if getattr(params, name) is None and name not in unwanted:
            setattr(params, name, value)
    params._check()
    return params


def _sampling(params: SamplingParams, model: ModelFacts) -> dict[str, Any]:
    banned = model.banned_sequences + [[token] for token in params.bad_token_ids or ()]
    for text in _as_list(params.bad):
        banned.append(model.need_tokenizer("bad").encode(text, add_special_tokens=False))
    return {
        "temperature": 0 if params._greedy else params.temperature or 1.0,
        "seed": None if params.seed is None else params.seed % 2**64,
        "bad_sequences": banned,
        "bias": _bias(params.embedding_bias, model.vocab_size),
    }


def _bias(bias: Any, vocab_size: int) -> list[tuple[int, float]]:
    if bias is None:
        return []
    import numpy as np

    wanted = f"embedding_bias must be {vocab_size} numbers, one for each token"
    try:
        values = np.asarray(bias.tolist() if hasattr(bias, "detach") else bias, dtype=np.float32)
    except (TypeError, ValueError):
        raise ValueError(f"{wanted}, not {type(bias).__name__}") from None
    if values.shape != (vocab_size,):
        raise ValueError(f"{wanted}, not of shape {list(values.shape)}")
    if not (values < math.inf).all():
        raise ValueError("embedding_bias must not hold NaN or +infinity")
    tokens = np.flatnonzero(values)
    return list(zip(tokens.tolist(), values[tokens].tolist(), strict=True))


def _stop(
    params: SamplingParams, model: ModelFacts, special_stops: list[int], template: str | None
) -> dict[str, Any]:
    end, tokenizer = params.end_id, model.tokenizer
    ends = [] if end in (None, -1) else [end]
    if end is None and tokenizer is not None:
        own = (tokenizer.eos_token_id, *tokenizer._end_tokens(template))
        ends = [one for one in dict.fromkeys(own) if one is not None and one < model.vocab_size]
    return {
        "max_tokens": min(params.max_tokens or INT32_MAX, INT32_MAX),
        "ignore_eos": params.ignore_eos or end == -1,
        "end_tokens": ends,
        "stop_tokens": [*(params.stop_token_ids or ()), *special_stops],
    }


def _cache(retention: KvCacheRetentionConfig | None, salt: str | None) -> dict[str, Any]:
    if salt is not None:
        if not isinstance(salt, str):
            raise TypeError(f"cache_salt must be text, not {type(salt).__name__}")
        check_text(salt)
        if not 0 < len(salt.encode()) <= 256:
            raise ValueError(f"cache_salt must be 1 to 256 bytes, not {len(salt.encode())}")
    if retention is None:
        return {"salt": salt}
    if isinstance(retention, Mapping):
        retention = KvCacheRetentionConfig._from_mapping(retention)
    if not isinstance(retention, KvCacheRetentionConfig):
        raise TypeError(
            "kv_cache_retention_config must be a KvCacheRetentionConfig, not "
            f"{type(retention).__name__}"
        )
    retention._check()
    cache = to_core(retention)["cache"]
    ranges = [
        to_core(part)["cache"]["prompt_retention"]
        for part in retention.token_range_retention_configs
    ]
    for kept in (cache["output_retention"], *(part["retention"] for part in ranges)):
        if isinstance(duration := kept["duration"], timedelta):
            duration /= timedelta(milliseconds=1)
        kept["duration"] = None if duration is None else math.ceil(duration)
    return {**cache, "salt": salt, "prompt_retention": ranges}
