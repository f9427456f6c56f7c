"""A folder's tokenizer, as transformers' AutoTokenizer loads it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill._files import find_model, find_vocabulary, read_model_json, read_text
from tokenmill._text import encoder_tokenizers, tokenizer_classes
from tokenmill._text.tokenizer import Framing, Templates, Tokenizer
from tokenmill._text.vocabulary import (
    HuggingFaceVocabulary,
    KimiVocabulary,
    SentencePieceVocabulary,
    TekkenVocabulary,
    Vocabulary,
)
from tokenmill.errors import CheckpointError

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_TEKKEN_DEFAULTS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "add_bos_token": True,
}


class _Loaded(NamedTuple):
    vocabulary: Vocabulary
    framing: Framing | None  # None leaves it to add_bos_token and add_eos_token.
    defaults: Mapping[str, Any]  # for what the config does not state


def load_tokenizer(
    source: Any, revision: str | None, model: Path | None = None, *, mistral: bool = False
) -> Tokenizer:
    """From a folder, a Hub id, or a tokenizer of transformers, tokenizers or another LLM.

    `model` is the folder with config.json, if an adapter's is the source. With `mistral`, only
    Mistral's own file and chat format count.
    """
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        folder = find_model(source, revision, weights=False)
        try:
            return _from_folder(folder, model or folder, mistral)
        except CheckpointError:
            raise
        except Exception as error:  # tokenizers raises plain Exception.
            why = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(f"the tokenizer in {folder} cannot be read: {why}") from None
    given = getattr(source, "backend_tokenizer", source)
    if not hasattr(given, "to_str"):
        raise ValueError(
            "tokenizer must be a folder, a Hub id or a fast Hugging Face tokenizer, not "
            f"{type(source).__name__}"
        )
    backend = _parse(given.to_str())
    return Tokenizer(
        HuggingFaceVocabulary(backend),
        _framing_of(backend),
        _named_tokens(getattr(source, "special_tokens_map", {})),
        getattr(source, "chat_template", None),
    )


def _from_folder(folder: Path, model: Path, mistral: bool) -> Tokenizer:
    mistral_file = next(
        iter([*folder.glob("tekken.json"), *folder.glob("tokenizer.model.v*")]), None
    )
    if mistral and mistral_file is None:
        raise ValueError("tokenizer_mode 'mistral' needs a tekken.json or a tokenizer.model.vN")
    if (path := mistral_file if mistral else find_vocabulary(folder)) is None:
        raise ValueError("there is no tokenizer.json, tokenizer.model or other vocabulary")
    config = {} if mistral else read_model_json(folder / "tokenizer_config.json")
    # Older checkpoints name their tokens separately.
    if "added_tokens_decoder" not in config and not mistral:
        config |= read_model_json(folder / "special_tokens_map.json")
    model_config = read_model_json(model / "config.json")
    class_name = tokenizer_classes.choose(config, model_config)
    if class_name == "BioGptTokenizer":
        raise ValueError("BioGPT's is not built: set skip_tokenizer_init and send token ids")
    if path.name == "tekken.json":
        loaded = _Loaded(TekkenVocabulary(read_model_json(path)), None, _TEKKEN_DEFAULTS)
    elif path.name == "tiktoken.model":
        loaded = _kimi(path, config)
    elif path.name.startswith("tokenizer.model"):
        loaded = _sentencepiece(path, config, class_name)
    elif encoder_class := encoder_tokenizers.choose(path, config, model_config):
        loaded = _of_encoder(path, config, encoder_class)
    else:
        loaded = _hugging_face(path, config, class_name)

    config = {**loaded.defaults, **config}
    names = _named_tokens(config)

    def stated(role: str) -> list[int]:
        wanted = config.get(f"add_{role}") and role in names
        token = loaded.vocabulary.id_of(names[role]) if wanted else None
        return [] if token is None else [token]

    framing = loaded.framing or Framing(stated("bos_token"), stated("eos_token"))
    templates = None if mistral else _templates(folder, config)
    tokenizer = Tokenizer(loaded.vocabulary, framing, names, templates, mistral_file)
    # A class that does not fit the vocabulary has no defaults.
    left_pads = loaded.defaults and class_name in tokenizer_classes.PAD_ON_THE_LEFT
    tokenizer.padding_side = config.get("padding_side", "left" if left_pads else "right")
    tokenizer.truncation_side = config.get("truncation_side", "right")
    return tokenizer


def _hugging_face(path: Path, config: Mapping[str, Any], class_name: str | None) -> _Loaded:
    import tokenizers

    if path.name == "tokenizer.json":
        backend = _parse(read_text(path))
    else:
        merges = path.with_name("merges.txt")
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(path), str(merges)))
        backend.decoder = tokenizers.decoders.ByteLevel()
        class_name = class_name or "GPT2Tokenizer"
    defaults = tokenizer_classes.configure(backend, class_name, config)
    if tekken := read_model_json(path.with_name("tekken.json")):
        # Some of Mistral's tokenizer.json files split text by another model's pattern.
        tokenizer_classes.split_by(backend, tekken["config"]["pattern"])
    known = backend.get_added_tokens_decoder()
    declared = _declared_tokens(path.parent, {**defaults, **config}, known)
    backend.add_tokens([entry for entry, _ in declared])
    framing = _framing_of(backend) if path.name == "tokenizer.json" else None
    return _Loaded(HuggingFaceVocabulary(backend), framing, defaults)


def _of_encoder(path: Path, config: Mapping[str, Any], class_name: str) -> _Loaded:
    is_whole = path.name == "tokenizer.json"
    backend = _parse(read_text(path)) if is_whole else encoder_tokenizers.from_list(path)
    defaults = encoder_tokenizers.SPECIAL_TOKENS[class_name]
    config = {**defaults, **config}
    encoder_tokenizers.configure(backend, class_name, config, defaults | _named_tokens(config))
    declared = _declared_tokens(path.parent, config, backend.get_added_tokens_decoder())
    backend.add_tokens([entry for entry, _ in declared])
    return _Loaded(HuggingFaceVocabulary(backend), _framing_of(backend), defaults)


def _kimi(path: Path, config: Mapping[str, Any]) -> _Loaded:
    if config.get("tokenizer_class") != "TikTokenTokenizer":
        raise ValueError(f"{path.name} does not say how text is split; add a tokenizer.json")
    vocabulary = KimiVocabulary(read_text(path), _declared_tokens(path.parent, config, {}))
    return _Loaded(vocabulary, Framing([], []), {"bos_token": "[BOS]", "eos_token": "[EOS]"})


def _sentencepiece(path: Path, config: Mapping[str, Any], class_name: str | None) -> _Loaded:
    try:
        vocabulary = SentencePieceVocabulary(
            path.read_bytes(),
            _declared_tokens(path.parent, config, {}),
            prefix=config.get("add_prefix_space") is not False,
            legacy=config.get("legacy", class_name != "LlamaTokenizer"),
        )
    except RuntimeError:
        raise ValueError(f"{path.name} is no SentencePiece model; add a tokenizer.json") from None
    own = vocabulary.processor
    ids = {"bos_token": own.bos_id(), "eos_token": own.eos_id(), "unk_token": own.unk_id()}
    defaults = {role: own.id_to_piece(token) for role, token in ids.items() if token >= 0}
    return _Loaded(vocabulary, None, defaults | {"add_bos_token": "tokenizer_class" not in config})


def _parse(definition: str) -> Any:
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _framing_of(backend: Any) -> Framing:
    """What the post-processor puts around a text."""
    import tokenizers

    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    probe.post_processor = backend.post_processor
    encoding = probe.encode("a")
    at = encoding.special_tokens_mask.index(0)
    return Framing(encoding.ids[:at], encoding.ids[at + 1 :])


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, Mapping) else token


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The tokens that a template knows by name: those of the usual roles, and the model's own."""
    extra = config.get("extra_special_tokens")
    named = {name: config.get(name) for name in _ROLES}
    named |= {name: token for name, token in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, Mapping) else {}
    texts = {name: _content(token) for name, token in named.items()}
    return {name: text for name, text in texts.items() if text and isinstance(text, str)}


def _declared_tokens(
    folder: Path, config: Mapping[str, Any], known: Mapping[int, Any]
) -> list[tuple[Any, int | None]]:
    """Every added token in the order of its id, with that id if it is stated."""
    from tokenizers import AddedToken

    def entry(stated: Any, **overrides: bool) -> Any:
        fields = stated if isinstance(stated, Mapping) else {"content": stated}
        return AddedToken(
            **{key: fields[key] for key in _TOKEN_FIELDS if key in fields} | overrides
        )

    named = _named_tokens(config)
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special = [config.get(role) or text for role, text in named.items()]
    special += extra if isinstance(extra, list) else []
    if "added_tokens_decoder" in config:
        stated = config["added_tokens_decoder"].items()
        by_id = {**known, **{int(token): entry(fields) for token, fields in stated}}
    else:
        texts = set(map(_content, special))
        stated = read_model_json(folder / "added_tokens.json").items()
        by_id = {**{token: entry(text, special=text in texts) for text, token in stated}, **known}
    declared: dict[str, tuple[Any, int | None]]
    declared = {by_id[token].content: (by_id[token], token) for token in sorted(by_id)}
    for token in special:
        found, _ = declared.setdefault(_content(token), (entry(token, special=True), None))
        if found.content in named.values():
            found.special = True
    return list(declared.values())


def _templates(folder: Path, config: Mapping[str, Any]) -> Templates:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files = {"default": default} | files
    if list(files) == ["default"]:
        return read_text(default)
    stated: Templates | list[dict[str, str]] = config.get("chat_template")
    for of_processor in ("chat_template.json", "processor_config.json"):
        stated = stated or read_model_json(folder / of_processor).get("chat_template")
    if isinstance(stated, list):
        stated = {one["name"]: one["template"] for one in stated}
    return {name: read_text(path) for name, path in files.items()} or stated
