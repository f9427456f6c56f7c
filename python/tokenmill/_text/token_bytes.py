"""The bytes that each token of a tokenizer stands for."""

import functools
import json
import re
from typing import Any


def token_bytes(backend: Any) -> list[bytes]:
    """By id, for a tokenizer of the tokenizers library. An unused id has none."""
    steps = _decoder_steps(json.loads(backend.decoder.__getstate__()) if backend.decoder else {})
    kinds = {step.get("type") for step in steps}
    spaces = [step["replacement"] for step in steps if step.get("type") == "Metaspace"]
    spaces += [
        step["pattern"]["String"]
        for step in steps
        if step.get("type") == "Replace" and step["content"] == " " and "String" in step["pattern"]
    ]
    if "ByteLevel" not in kinds and not spaces:
        raise ValueError("the tokenizer is neither byte-level nor of SentencePiece's kind")
    characters = _byte_level_characters()

    def spell(name: str) -> bytes:
        if "ByteLevel" in kinds:
            return name.translate(characters).encode("latin-1", "replace")
        if "ByteFallback" in kinds and re.fullmatch("<0x[0-9A-Fa-f]{2}>", name):
            return bytes.fromhex(name[3:5])
        return name.replace(spaces[0], " ").encode()

    spelled = {token: spell(name) for name, token in backend.get_vocab(False).items()}
    for token, added in backend.get_added_tokens_decoder().items():
        spelled[token] = (backend.decode([token], False) or added.content).encode()
    return [spelled.get(token, b"") for token in range(max(spelled) + 1)]


def byte_level_name(data: bytes) -> str:
    """How a byte-level vocabulary writes the token of these bytes."""
    return data.decode("latin-1").translate(_unprintable_bytes())


@functools.cache
def _unprintable_bytes() -> dict[int, int]:
    return {byte: character for character, byte in _byte_level_characters().items()}


def _decoder_steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder.get("type") != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _decoder_steps(inner)]


def _byte_level_characters() -> dict[int, int]:
    """A byte that does not print is written as a character from U+0100 on."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return dict(enumerate(unprintable, 0x100))
