"""The tokenizer classes of transformers that overrule tokenizer.json.

Such a class takes only the vocabulary and the merges from that file, and brings its own way to
normalise and split text.
"""

from collections.abc import Mapping
from typing import Any

_END = "<|endoftext|>"
_QWEN_TOKENS = {"unk_token": _END, "eos_token": _END, "pad_token": _END}
_GPT_TOKENS = {"unk_token": _END, "bos_token": _END, "eos_token": _END}
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_DEFAULT_TOKENS = {
    "CodeGenTokenizer": _GPT_TOKENS,
    "CodeLlamaTokenizer": _LLAMA_TOKENS,
    "CohereTokenizer": {
        **{f"{role}_token": f"<{role.upper()}>" for role in ("unk", "pad", "cls", "sep")},
        **{f"{role}_token": f"<{role.upper()}_TOKEN>" for role in ("bos", "mask")},
        "eos_token": "<|END_OF_TURN_TOKEN|>",
    },
    "GemmaTokenizer": {
        f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")
    },
    "GPT2Tokenizer": _GPT_TOKENS,
    "GPTNeoXTokenizer": _GPT_TOKENS | {"pad_token": "<|padding|>"},
    "LlamaTokenizer": _LLAMA_TOKENS,
    "Qwen2Tokenizer": _QWEN_TOKENS,
    "Qwen3_5Tokenizer": _QWEN_TOKENS,
}
_OF_PIECES = ("CodeLlamaTokenizer", "GemmaTokenizer", "LlamaTokenizer")  # not byte-level
PAD_ON_THE_LEFT = (*_OF_PIECES, "CohereTokenizer")
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}


def _by_family(families: dict[str | None, str]) -> dict[str, str | None]:
    return {family: name for name, listed in families.items() for family in listed.split()}


# By model_type. None is tokenizer.json as it is.
_WHATEVER_IS_STATED = _by_family(
    {
        None: """aria ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe glm4_moe_lite glm4v_moe
            gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared hyperclovax
            internlm3 iquestcoder jamba kimi_k25 kimi_linear llava llava_next mimo_v2_flash
            minicpm3 minimax_m2 ministral ministral3 mistral mistral3 mixtral nemotron olmo2 olmo3
            olmo_hybrid persimmon phi3 phimoe smolvlm stablelm""",
        "Qwen2Tokenizer": "qwen2",
        "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text",
    }
)
_UNLESS_STATED = _by_family(
    {
        "BioGptTokenizer": "biogpt",
        "CohereTokenizer": "cohere cohere2",
        "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text",
        "GPT2Tokenizer": "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2",
        "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe",
        "Qwen2Tokenizer": "internvl qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next "
        "qwen3_vl qwen3_vl_moe",
        "Qwen3_5Tokenizer": "qwen3_5_text",
    }
)


def choose(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str | None:
    """From the contents of tokenizer_config.json and config.json."""
    family = str(model_config.get("model_type"))
    stated = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = _WHATEVER_IS_STATED.get(family, stated or _UNLESS_STATED.get(family))
    name = name and name.removesuffix("Fast")
    return name if name in (*_DEFAULT_TOKENS, "BioGptTokenizer") else None


def configure(backend: Any, name: str | None, config: Mapping[str, Any]) -> dict[str, str]:
    """Makes `backend` what that class would, and returns the class's special tokens.

    A vocabulary of another kind than the class's is left alone, as in DeepSeek's checkpoints.
    """
    from tokenizers import decoders, models

    is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
    is_bpe = isinstance(backend.model, models.BPE)
    if name is None or not is_bpe or (name in _OF_PIECES) == is_byte_level:
        return {}
    backend.model.dropout, backend.model.ignore_merges = None, False
    if is_byte_level:
        _as_byte_level(backend, name, bool(config.get("add_prefix_space")))
    else:
        _as_pieces(backend, name, config)
    return _DEFAULT_TOKENS[name]


def split_by(backend: Any, pattern: str, add_prefix_space: bool = False) -> None:
    """For a byte-level vocabulary. Another kind is left alone."""
    from tokenizers import Regex, decoders, pre_tokenizers

    if isinstance(backend.decoder, decoders.ByteLevel):
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
        words = pre_tokenizers.Split(Regex(pattern), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])


def _as_pieces(backend: Any, name: str, config: Mapping[str, Any]) -> None:
    from tokenizers import decoders, normalizers, pre_tokenizers

    is_llama = name == "LlamaTokenizer"
    adds_space = name != "GemmaTokenizer" and config.get("add_prefix_space") is not False
    scheme = (
        "never" if not adds_space else "always" if is_llama and config.get("legacy") else "first"
    )
    backend.model.byte_fallback = True
    if name == "GemmaTokenizer":
        backend.normalizer, backend.pre_tokenizer = normalizers.Replace(" ", "▁"), None
    else:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space or name == "CodeLlamaTokenizer":
        steps.append(decoders.Strip(" ", 1, 0))
    backend.decoder = decoders.Sequence(steps)


def _as_byte_level(backend: Any, name: str, add_prefix_space: bool) -> None:
    from tokenizers import normalizers, pre_tokenizers

    backend.normalizer = (
        None if name in ("GPT2Tokenizer", "CodeGenTokenizer") else normalizers.NFC()
    )
    if letters := _QWEN_LETTERS.get(name):
        words = (
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTERS]+|\p{N}"
            r"| ?[^\sLETTERS\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        split_by(backend, words.replace("LETTERS", letters), add_prefix_space)
    else:
        steps = [pre_tokenizers.Digits(individual_digits=True)] * (name == "CohereTokenizer")
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space))
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if name == "GPTNeoXTokenizer":
        backend.post_processor = None
