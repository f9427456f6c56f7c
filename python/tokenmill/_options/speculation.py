"""`speculative_config` as the core's SpeculationConfig, and the calls to a user's drafter."""

from __future__ import annotations

import operator
import os
from dataclasses import dataclass, field
from typing import Any

from tokenmill import _core
from tokenmill._files import find_model
from tokenmill._options import llm_args
from tokenmill._options.settings import INT32_MAX, largest, to_core
from tokenmill._text.tokenizer import Tokenizer


def plain_speculation(config: llm_args.DecodingBaseConfig) -> dict[str, Any]:
    """With the model as it was named, and any thinking tokens that were left out still unset."""
    core: dict[str, Any] = to_core(config)["speculation"] | {"method": config._method}
    schedule = config.draft_len_schedule
    usual = max(1, *schedule.values()) if schedule else _core.ROWS["speculation.max_drafts"][2]
    core["max_drafts"] = config.max_draft_len or usual
    if config.max_concurrency is not None:
        core["schedule"] = {config.max_concurrency: core["max_drafts"]}
    if (name := config.speculative_model) is not None:
        core["model"] = os.fsencode(name)
    if ngram := core.get("ngram"):
        ngram["max_size"] = ngram["max_size"] or largest("speculation.ngram.max_size")
    if layers := core.get("eagle3_layers"):
        core["eagle3_layers"] = sorted(layers)
    relaxed = core.pop("relaxed", None)
    if (
        isinstance(config, llm_args.MTPDecodingConfig)
        and config.use_relaxed_acceptance_for_thinking
    ):
        core["relaxed"] = relaxed
    return core


def speculation_config(
    config: llm_args.DecodingBaseConfig, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    core = plain_speculation(config)
    if (name := config.speculative_model) is not None:
        is_head = config._method == "eagle3"
        core["model"] = os.fsencode(find_model(name, None, weights=False, is_head=is_head))
    for key, tag, which in (("open", "<think>", "begin"), ("close", "</think>", "end")):
        if "relaxed" in core and core["relaxed"][key] is None:
            core["relaxed"][key] = _thinking_token(tokenizer, tag, which)
    return core


def _thinking_token(tokenizer: Tokenizer | None, tag: str, which: str) -> int:
    ids = tokenizer.encode(tag, add_special_tokens=False) if tokenizer else []
    if len(ids) != 1:
        raise ValueError(
            f"relaxed acceptance needs a tokenizer with a {tag} token, or "
            f"{which}_thinking_phase_token"
        )
    return ids[0]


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
