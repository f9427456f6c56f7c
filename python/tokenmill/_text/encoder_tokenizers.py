"""The tokenizer classes of BERT and its relatives in transformers.

Such a class takes only the vocabulary from the files, which may be a plain list of tokens, and
brings its own way to normalise, split and frame text.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill._files import read_text

_BERT = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA = {f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")}
_ROBERTA |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
SPECIAL_TOKENS = {
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "MPNetTokenizer": _ROBERTA | {"unk_token": "[UNK]"},
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _ROBERTA,
}
_BY_FAMILY = {name.removesuffix("Tokenizer").lower(): name for name in SPECIAL_TOKENS}


def choose(vocabulary: Path, config: Mapping[str, Any], model: Mapping[str, Any]) -> str | None:
    """From the contents of tokenizer_config.json and config.json. None for any other class."""
    stated = config.get("tokenizer_class") or model.get("tokenizer_class")
    family = str(model.get("model_type")).replace("-", "")
    name = str(stated or _BY_FAMILY.get(family)).removesuffix("Fast")
    if name in SPECIAL_TOKENS:
        return name
    if vocabulary.name == "vocab.txt":
        raise ValueError(f"{stated or 'its class'} is not built; add a tokenizer.json")
    return None


def from_list(vocabulary: Path) -> Any:
    """From vocab.txt, or from vocab.json and its merges."""
    from tokenizers import Tokenizer, decoders, models

    if vocabulary.name == "vocab.json":
        merges = vocabulary.with_name("merges.txt")
        backend = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
        backend.decoder = decoders.ByteLevel()
        return backend
    lines = enumerate(read_text(vocabulary).split("\n"))
    backend = Tokenizer(models.WordPiece({token: number for number, token in lines if token}))
    backend.decoder = decoders.WordPiece()
    return backend


def configure(backend: Any, name: str, config: Mapping[str, Any], named: Mapping[str, str]) -> None:
    """Makes `backend` what that class would. A vocabulary of another kind is left alone."""
    from tokenizers import models, normalizers, pre_tokenizers, processors

    kinds = {"RobertaTokenizer": models.BPE, "XLMRobertaTokenizer": models.Unigram}
    if not isinstance(backend.model, kinds.get(name, models.WordPiece)):
        return
    adds_space = config.get("add_prefix_space")
    if name == "RobertaTokenizer":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(adds_space))
    elif name == "XLMRobertaTokenizer":
        own = backend.normalizer
        steps = list(own) if isinstance(own, normalizers.Sequence) else [own]
        tables = [step for step in steps if isinstance(step, normalizers.Precompiled)]
        backend.normalizer = tables[0] if tables else own
        scheme = "never" if adds_space is False else "always"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace("▁", scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        backend.model.unk_token = named["unk_token"]
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    ends = [(named[role], backend.token_to_id(named[role])) for role in ("sep_token", "cls_token")]
    for text, token in ends:
        if token is None:
            raise ValueError(f"the vocabulary lacks {text}")
    is_bert = SPECIAL_TOKENS[name] is _BERT
    framing = processors.BertProcessing if is_bert else processors.RobertaProcessing
    backend.post_processor = framing(*ends)
