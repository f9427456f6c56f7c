"""Deciding, before any weights are read, whether a model encodes and how."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill import _core
from tokenmill._encoders import qwen3_reranker
from tokenmill._encoders.conventions import Conventions, read_conventions
from tokenmill._files import fetch_modules, read_model_json
from tokenmill._options.llm_args import LlmArgs
from tokenmill._text.tokenizer import Tokenizer

_LM_HEADS = "ForCausalLM|ForConditionalGeneration|LMHead"


class EncoderSetup(NamedTuple):
    conventions: Conventions
    pair_template: str | None  # for a reranker that reads a prompt
    is_guessed: bool  # It is a causal LM, and nothing says that it was trained to embed.


def set_up_encoder(
    args: LlmArgs, folder: Path, tokenizer: Tokenizer | None, config: dict[str, Any]
) -> EncoderSetup | None:
    """Completes the engine's `config`. None for a model that generates."""
    if args.encode_only and (folder / "generation_config.json").exists():
        fetch_modules(args.model, folder)  # Without that file, finding the model has asked.
    model_config = read_model_json(folder / "config.json") | (args.model_kwargs or {})
    has_modules = (folder / "modules.json").exists()
    has_lm_head = re.search(_LM_HEADS, str(model_config.get("architectures"))) is not None
    is_unstated = has_lm_head and not (has_modules or args.pooling or args.score_tokens)
    is_qwen3_reranker = qwen3_reranker.is_named(folder, model_config)
    words = args.score_tokens or []
    if is_qwen3_reranker and is_unstated and args.encode_only is not False:
        words = qwen3_reranker.SCORE_TOKENS
    config["encoder"] = {
        "enabled": args.encode_only,
        "pooling": [args.pooling] if args.pooling else [],
        "score_tokens": [_score_token(word, tokenizer) for word in words],
    }
    if (info := _core.encoder_info(config)) is None:
        if args.auto_truncate:
            raise ValueError("auto_truncate is for encoders: a request has truncate_prompt_tokens")
        return None

    conventions = read_conventions(folder, model_config)
    pair_template = None
    if info["classifies"] and not info["bidirectional"]:
        pair_template = _own_pair_template(tokenizer)
        is_qwen3 = model_config.get("model_type") == "qwen3"
        if is_qwen3_reranker or (is_qwen3 and words == qwen3_reranker.SCORE_TOKENS):
            pair_template = pair_template or qwen3_reranker.TEMPLATE
    is_guessed = is_unstated and not (words or info["bidirectional"])
    return EncoderSetup(conventions, pair_template, is_guessed)


def _score_token(word: str, tokenizer: Tokenizer | None) -> int:
    if tokenizer is None:
        raise ValueError("score_tokens needs a tokenizer")
    if len(ids := tokenizer.encode(word, add_special_tokens=False)) != 1:
        raise ValueError(f"score_tokens has {word!r}, which is {len(ids)} tokens and must be one")
    return ids[0]


def _own_pair_template(tokenizer: Tokenizer | None) -> str | None:
    """A chat model's template knows no such role, and would drop both texts."""
    own = tokenizer and tokenizer.chat_template
    templates = own.values() if isinstance(own, dict) else [own] if isinstance(own, str) else []
    return next((one for one in templates if re.search("""["']document["']""", one)), None)
