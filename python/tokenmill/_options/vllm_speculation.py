"""vLLM's form of `speculative_config`."""

from collections.abc import Mapping
from typing import Any

from tokenmill._options.settings import say_no_effect

_KINDS = {"ngram": "NGram", "eagle3": "Eagle3", "mtp": "MTP", "draft_model": "Draft_Target"}
_FIELDS = {
    "num_speculative_tokens": "max_draft_len",
    "model": "speculative_model",
    "prompt_lookup_max": "max_matching_ngram_size",
    "disable_by_batch_size": "max_concurrency",
}
# They choose which drafts are made and how, and a draft is kept only if the model samples it.
_HINTS = (
    "attention_backend",
    "disable_padded_drafter_batch",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
    "moe_backend",
    "prompt_lookup_min",
)


def from_vllm(values: Mapping[str, Any]) -> dict[str, Any]:
    """With a `decoding_type`, if it names a method or a model. Unknown keys stay as they are."""
    rest = dict(values)
    method = rest.pop("method", None)
    if method is None:
        if "model" not in rest:
            return rest
        method = "eagle3" if "eagle3" in str(rest["model"]).lower() else "draft_model"
    # vLLM also has a name for each family's MTP module, such as qwen3_next_mtp.
    kind = _KINDS.get("mtp" if str(method).endswith("_mtp") else str(method))
    if kind is None:
        raise ValueError(
            f"speculative_config's method must be one of {', '.join(_KINDS)}, not {method!r}"
        )
    for name in _HINTS:
        if rest.pop(name, None) is not None:
            say_no_effect(f"speculative_config.{name}")
    return {"decoding_type": kind} | {_FIELDS.get(name, name): rest[name] for name in rest}
