"""Log-probabilities in the shapes of the two routes."""

from collections.abc import Sequence
from typing import Any

from tokenmill._text.tokenizer import Tokenizer
from tokenmill.executor.result import Logprob

Position = dict[int, Logprob]
_LEAST = -9999.0  # JSON has no infinity.


def chat_logprobs(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    positions: Sequence[Position],
    top: int,
    by_id: bool,
) -> dict[str, Any]:
    def entry(token: int, position: Position) -> dict[str, Any]:
        data = _spelling(tokenizer, token)
        name = _id_name(token) if by_id else _name(data)
        return {"token": name, "logprob": _value(position[token]), "bytes": list(data)}

    content = [
        entry(token, position)
        | {"top_logprobs": [entry(other, position) for other in list(position)[:top]]}
        for token, position in zip(tokens, positions, strict=True)
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    positions: Sequence[Position | None],
    offsets: list[int],
    by_id: bool,
) -> dict[str, Any]:
    def name(token: int) -> str:
        return _id_name(token) if by_id else _name(_spelling(tokenizer, token))

    def by_name(position: Position) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, entry in position.items():  # Of two that are spelled alike, the likelier stays.
            named.setdefault(name(token), _value(entry))
        return named

    return {
        "tokens": list(map(name, tokens)),
        "token_logprobs": [
            position and _value(position[token])
            for token, position in zip(tokens, positions, strict=True)
        ],
        "top_logprobs": [position and by_name(position) for position in positions],
        "text_offset": offsets,
    }


def _spelling(tokenizer: Tokenizer, token: int) -> bytes:
    known = tokenizer._token_bytes
    return known[token] if token < len(known) else b""


def _id_name(token: int) -> str:
    return f"token_id:{token}"


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _value(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LEAST else _LEAST
