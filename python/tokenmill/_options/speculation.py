"""`speculative_config` as the core's SpeculationConfig, and the calls to a user's drafter."""

from __future__ import annotations

import operator
import os
from dataclasses import dataclass, field
from typing import Any

from tokenmill import _core
from tokenmill._files import find_model
from tokenmill._options import llm_args
from tokenmill._options.settings import INT32_MAX
from tokenmill._text.tokenizer import Tokenizer

_DEFAULT_LENGTH = 3


def speculation_config(
    args: llm_args.LlmArgs, tokenizer: Tokenizer | None
) -> dict[str, Any] | None:
    config = args.speculative_config
    if config is None:
        return None
    schedule = config.draft_len_schedule
    length = config.max_draft_len or (max(1, *schedule.values()) if schedule else _DEFAULT_LENGTH)
    if config.max_concurrency is not None:
        schedule = {config.max_concurrency: length}
    common = {"max_drafts": length, "schedule": schedule, "relaxed": _relaxed(config, tokenizer)}
    return common | _method(config)


def _relaxed(
    config: llm_args.DecodingBaseConfig, tokenizer: Tokenizer | None
) -> dict[str, Any] | None:
    if not isinstance(config, llm_args.MTPDecodingConfig):
        return None
    if not config.use_relaxed_acceptance_for_thinking:
        return None

    def mark(given: int | None, tag: str, which: str) -> int:
        if given is not None:
            return given
        ids = tokenizer.encode(tag, add_special_tokens=False) if tokenizer else []
        if len(ids) != 1:
            raise ValueError(
                f"relaxed acceptance needs a tokenizer with a {tag} token, or "
                f"{which}_thinking_phase_token"
            )
        return ids[0]

    return {
        "top_k": config.relaxed_topk,
        "delta": config.relaxed_delta,
        "open": mark(config.begin_thinking_phase_token, "<think>", "begin"),
        "close": mark(config.end_thinking_phase_token, "</think>", "end"),
    }


def _method(config: llm_args.DecodingBaseConfig) -> dict[str, Any]:
    def folder(*, is_head: bool) -> bytes:
        name = config.speculative_model or ""
        return os.fsencode(find_model(name, None, weights=False, is_head=is_head))

    if isinstance(config, llm_args.NGramDecodingConfig):
        ngram = {"oldest": config.is_use_oldest, "shared": config.is_public_pool}
        return {"method": "ngram", "ngram": ngram | {"max_size": config.max_matching_ngram_size}}
    if isinstance(config, llm_args.SADecodingConfig):
        size = config.max_matching_ngram_size
        size = llm_args._MAX_NGRAM_SIZE if size == -1 else size
        return {"method": "ngram", "ngram": {"max_size": size, "shared": config.enable_global_pool}}
    if isinstance(config, llm_args.Eagle3DecodingConfig):
        layers = sorted(config.eagle3_layers_to_capture or ())
        return {"method": "eagle3", "model": folder(is_head=True), "eagle3_layers": layers}
    if isinstance(config, llm_args.DraftTargetDecodingConfig):
        return {"method": "draft_model", "model": folder(is_head=False)}
    return {"method": "mtp" if isinstance(config, llm_args.MTPDecodingConfig) else "user"}


def user_drafter(args: llm_args.LlmArgs) -> Any:
    config = args.speculative_config
    return config.drafter if isinstance(config, llm_args.UserProvidedDecodingConfig) else None


@dataclass(slots=True)
class DraftRequest:
    """One choice that is about to take a step. The drafter sets `py_draft_tokens`."""

    request_id: int
    choice: int
    _tokens: list[int]
    max_draft_len: int
    py_draft_tokens: Any = field(default_factory=list)

    def get_tokens(self, beam: int = 0) -> list[int]:
        """The prompt and the output so far."""
        return self._tokens


@dataclass(slots=True)
class ScheduledRequests:
    generation_requests: list[DraftRequest]


def ask_drafter(drafter: Any, rows: list[_core.DraftRow]) -> list[list[int]]:
    requests = [DraftRequest(*row) for row in rows]
    if drafter.prepare_draft_tokens(ScheduledRequests(list(requests)), None) is not None:
        raise TypeError("prepare_draft_tokens must set py_draft_tokens, not return the drafts")
    return [_as_token_ids(request.py_draft_tokens) for request in requests]


def _as_token_ids(drafts: Any) -> list[int]:
    """What is no list of ids becomes -1, for which the engine fails that request alone."""
    try:
        ids = [] if drafts is None else list(map(operator.index, drafts))
    except TypeError:
        return [-1]
    return [token if abs(token) <= INT32_MAX else -1 for token in ids]
