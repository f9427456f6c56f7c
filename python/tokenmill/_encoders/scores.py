"""Logits to scores, and embeddings to similarities. numpy is imported on first use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

Array: TypeAlias = Any  # of numpy


def _sigmoid(logits: Array) -> Array:
    import numpy as np

    return np.exp(-np.logaddexp(0, -logits))


def _tanh(logits: Array) -> Array:
    import numpy as np

    return np.tanh(logits)


def softmax(logits: Array) -> Array:
    import numpy as np

    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _length(vector: Array) -> float:
    return math.sqrt(vector @ vector)


# By the name of torch's class.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": _sigmoid,
    "Tanh": _tanh,
}
# By sentence-transformers' name. Larger is closer.
SIMILARITIES: dict[str, Callable[[Array, Array], float]] = {
    "cosine": lambda a, b: a @ b / max(_length(a) * _length(b), 1e-12),
    "dot": lambda a, b: a @ b,
    "dot_product": lambda a, b: a @ b,
    "euclidean": lambda a, b: -_length(a - b),
    "manhattan": lambda a, b: -abs(a - b).sum(),
}
