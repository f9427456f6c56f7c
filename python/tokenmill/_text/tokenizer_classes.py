"""The tokenizer classes of transformers that overrule tokenizer.json.

Such a class takes only the vocabulary and the merges from that file, and brings its own way to
normalise and split text.
"""

from collections.abc import Mapping
from typing import Any

_END = "<|endoftext|>"
_QWEN_TOKENS = {"unk_token": _END, "eos_token": _END, "pad_token": _END}
_GPT_TOKENS = {"unk_token": _END, "bos_token": _END, "eos_token": _END}
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GPT2Tokenizer": _GPT_TOKENS,
    "GPTNeoXTokenizer": _GPT_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": _QWEN_TOKENS,
    "Qwen3_5Tokenizer": _QWEN_TOKENS,
}
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}

# By model_type. None is tokenizer.json as it is.
_WHATEVER_IS_STATED = {
    **dict.fromkeys(["mistral", "ministral", "mixtral", "glm4_moe", "granitemoehybrid"]),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"], "Qwen3_5Tokenizer"),
    "qwen2": "Qwen2Tokenizer",
}
_UNLESS_STATED = {
    **dict.fromkeys(["qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"], "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    "mamba2": "GPTNeoXTokenizer",
}


def choose(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str | None:
    """From the contents of tokenizer_config.json and config.json."""
    family = str(model_config.get("model_type"))
    stated = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = _WHATEVER_IS_STATED.get(family, stated or _UNLESS_STATED.get(family))
    name = name and name.removesuffix("Fast")
    return name if name in _DEFAULT_TOKENS else None


def configure(backend: Any, name: str | None, config: Mapping[str, Any]) -> dict[str, str]:
    """Makes `backend` what that class would, and returns the class's special tokens.

    A vocabulary of another kind than the class's is left alone, as in DeepSeek's checkpoints.
    """
    from tokenizers import decoders, models

    is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
    is_llama = name == "LlamaTokenizer"
    if name is None or not isinstance(backend.model, models.BPE) or is_llama == is_byte_level:
        return {}
    backend.model.dropout, backend.model.ignore_merges = None, False
    if is_llama:
        _as_llama(backend, config.get("add_prefix_space") is not False, config.get("legacy", False))
    else:
        _as_byte_level(backend, name, bool(config.get("add_prefix_space")))
    return _DEFAULT_TOKENS[name]


def _as_llama(backend: Any, add_prefix_space: bool, legacy: bool) -> None:
    from tokenizers import decoders, pre_tokenizers

    scheme = "never" if not add_prefix_space else "always" if legacy else "first"
    backend.model.byte_fallback = True
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(add_prefix_space), 0)])


def _as_byte_level(backend: Any, name: str, add_prefix_space: bool) -> None:
    from tokenizers import Regex, normalizers, pre_tokenizers

    backend.normalizer = None if name == "GPT2Tokenizer" else normalizers.NFC()
    letters = _QWEN_LETTERS.get(name)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=letters is None)]
    if letters:
        words = (
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTERS]+|\p{N}"
            r"| ?[^\sLETTERS\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        steps.insert(0, pre_tokenizers.Split(Regex(words.replace("LETTERS", letters)), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if name == "GPTNeoXTokenizer":
        backend.post_processor = None
