"""What calling a tokenizer returns: ids and masks, padded, as lists or as tensors."""

from __future__ import annotations

from typing import Any


class BatchEncoding(dict[str, Any]):
    """Its keys are attributes too, as in transformers."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, device: Any) -> BatchEncoding:
        return BatchEncoding({name: tensor.to(device) for name, tensor in self.items()})


def padded(rows: list[list[int]], width: int, filler: int, side: str) -> list[list[int]]:
    if side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', not {side!r}")
    fills = ([filler] * (width - len(row)) for row in rows)
    pairs = zip(rows, fills, strict=True)
    return [fill + row if side == "left" else row + fill for row, fill in pairs]


def as_tensor(rows: list[list[int]], kind: str) -> Any:
    """int64 [rows, tokens]."""
    if kind not in ("np", "pt"):
        raise ValueError(f"return_tensors must be 'np' or 'pt', not {kind!r}")
    if len(set(map(len, rows))) > 1:
        raise ValueError("the texts differ in length: return_tensors needs padding=True")
    import numpy as np

    array = np.array(rows, np.int64)
    if kind == "np":
        return array
    import torch

    return torch.from_numpy(array)
