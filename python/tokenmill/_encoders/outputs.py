"""An encoder's requests, and their results as callers get them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tokenmill import _core
from tokenmill._encoders.scores import Array
from tokenmill._requests.submitted import Submitted


@dataclass(slots=True, eq=False)
class PoolingOutput:
    """A result under vLLM's names."""

    data: Array  # float32

    @property
    def embedding(self) -> list[float]:
        return list(self.data.tolist())

    probs = embedding

    @property
    def score(self) -> float:
        return float(self.data.item())


@dataclass(slots=True, eq=False)
class EncoderOutput:
    """For one input, or one pair."""

    logits: Array  # float32 [width], or [tokens, width] without pooling: an embedding, or logits
    prompt_token_ids: list[int]
    prompt: str | None
    outputs: PoolingOutput = field(repr=False)  # after the activation of `classify` and `score`
    cached_tokens: int = 0


class EncodingRequest(Submitted):
    """One input in the engine."""

    _values: bytearray | None = None  # None unless it has succeeded

    def __init__(self, prompt: str | None, ids: list[int], settings: dict[str, Any]) -> None:
        super().__init__(prompt, ids)
        self._core_settings = settings

    @property
    def _settings(self) -> dict[str, Any]:
        return self._core_settings

    @property
    def cached_tokens(self) -> int:
        return self._metrics[4] if self._metrics else 0

    def _deliver(self, response: _core.Response, engine: _core.Engine) -> None:
        self._values, self._metrics = response[5], response[6]
        cancelled = "the request was cancelled" if self._values is None else None
        self._end(response[2] or cancelled)

    def values(self, per_token: bool) -> Array:
        import numpy as np

        self._raise_if_failed()
        values = np.frombuffer(self._values or b"", np.float32)
        return values.reshape(len(self.prompt_token_ids), -1) if per_token else values
