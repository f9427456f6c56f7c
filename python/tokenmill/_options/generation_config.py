"""What a checkpoint's generation_config.json says about sampling."""

from pathlib import Path
from typing import Any

from tokenmill._files import read_model_json
from tokenmill._options.settings import Use, fields_of
from tokenmill.errors import CheckpointError
from tokenmill.sampling_params import SamplingParams

_FILE = "generation_config.json"
# Settings that change transformers' output and are not built, with the values that leave them off.
_NOT_BUILT: dict[str, Any] = {
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """For `generation_config="auto"`: values for the fields that a request leaves unset."""
    path = folder / _FILE
    stated = read_model_json(path)
    for name, off in _NOT_BUILT.items():
        if stated.get(name) not in (None, off):
            raise CheckpointError(
                f"{path}: {name} is not supported; remove it, or leave generation_config at "
                "'trtllm' and set the sampling in each request"
            )
    defaults: dict[str, Any] = {}
    if (samples := stated.get("do_sample")) is not None:
        # None also replaces the server's default: greedy, unless a request asks to sample.
        defaults["temperature"] = 1.0 if samples else None
    names = set(fields_of(SamplingParams, Use.CHECKPOINT))
    if samples is False:
        names -= set(fields_of(SamplingParams, Use.FILTER))
    defaults |= {name: stated[name] for name in sorted(names) if stated.get(name) is not None}
    if stops := stated.get("stop_strings"):
        defaults["stop"] = stops
    try:
        SamplingParams._from_mapping(defaults)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from None
    return defaults


def banned_sequences(folder: Path) -> list[list[int]]:
    """`suppress_tokens` and `bad_words_ids`. Like the end tokens, they hold for every request."""
    path = folder / _FILE
    stated = read_model_json(path)
    tokens, words = stated.get("suppress_tokens") or [], stated.get("bad_words_ids") or []
    if not _are_ids(tokens):
        raise CheckpointError(f"{path}: suppress_tokens must be a list of token ids")
    if not (isinstance(words, list) and all(word and _are_ids(word) for word in words)):
        raise CheckpointError(f"{path}: bad_words_ids must be a list of lists of token ids")
    ends = stated.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    # As in transformers, an end token alone is no bad word.
    words = [word for word in words if len(word) > 1 or word[0] not in ends]
    return [[token] for token in tokens] + words


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)
