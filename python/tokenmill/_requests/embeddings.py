"""Rows that stand in for a prompt's tokens: `prompt_embeds`, and PEFT's prompt tables."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from tokenmill import _core
from tokenmill._files import find_adapter, read_model_json
from tokenmill._images.layout import Expanded
from tokenmill.executor.request import PromptAdapterRequest, _as_float32

# Both are saved as the table that they come to.
_METHODS = ("PROMPT_TUNING", "P_TUNING")
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def as_rows(name: str, given: Any, width: int) -> Any:
    """float32 [rows, width], from an array or a tensor that may have dimensions before those."""
    try:
        values = _as_float32(given)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array or a tensor of numbers") from None
    if values.ndim < 2 or values.shape[-1] != width or not values.size:
        raise ValueError(f"{name} must have the shape [rows, {width}], not {list(values.shape)}")
    return values.reshape(-1, width)


def with_embeddings(
    given: Any, ids: list[int] | None, mask: Any, width: int, filler: int
) -> Expanded:
    """The rows go where `mask` is true, or else everywhere."""
    import numpy as np

    if len(shape := list(getattr(given, "shape", ()))) > 2 and shape[0] != 1:
        raise ValueError(f"prompt_embeds are one prompt's, and not of the shape {shape}")
    rows = as_rows("prompt_embeds", given, width)
    if ids is None and mask is not None:
        raise ValueError("prompt_embeds_mask needs prompt_token_ids")
    ids = [filler] * len(rows) if ids is None else ids
    chosen = np.ones(len(ids), bool) if mask is None else _as_float32(mask) != 0
    if chosen.shape != (len(ids),):
        raise ValueError(f"prompt_embeds_mask needs a value for each of the {len(ids)} tokens")
    if chosen.sum() != len(rows):
        raise ValueError(f"prompt_embeds has {len(rows)} rows for {chosen.sum()} tokens")
    segments = []
    for begin, end in np.flatnonzero(np.diff(chosen, prepend=0, append=0)).reshape(-1, 2).tolist():
        content = _core.SegmentContent("embeddings", rows[: end - begin])
        segments.append({"begin": begin, "end": end, "content": content})
        rows = rows[end - begin :]
    return Expanded(ids, segments)


def with_table(prompt: Expanded, request: Any, width: int) -> Expanded:
    """Its rows go before the prompt."""
    if not isinstance(request, PromptAdapterRequest):
        kind = type(request).__name__
        raise TypeError(f"prompt_adapter_request must be a PromptAdapterRequest, not {kind}")
    if not prompt.ids:
        raise ValueError("the prompt is empty")
    path = find_adapter(request.local_path) / "adapter_model.safetensors"
    try:
        stat = path.stat()
        rows, content = _load_table(path, width, (stat.st_ino, stat.st_size, stat.st_mtime_ns))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    moved = [
        one | {"begin": one["begin"] + rows, "end": one["end"] + rows} for one in prompt.segments
    ]
    # A token that the prompt has anyway adds none to those that are penalised.
    ids = prompt.ids[:1] * rows + prompt.ids
    return Expanded(ids, [{"begin": 0, "end": rows, "content": content}, *moved], prompt.items)


@functools.lru_cache(maxsize=64)
def _load_table(path: Path, width: int, stamp: object) -> tuple[int, _core.SegmentContent]:
    import numpy as np

    method = read_model_json(path.with_name("adapter_config.json")).get("peft_type", _METHODS[0])
    if method not in _METHODS:
        hint = "; use a LoRARequest" if method == "LORA" else ""
        raise ValueError(f"{path.parent} holds PEFT's {method}, and not PROMPT_TUNING{hint}")
    data = path.read_bytes()
    try:
        start = 8 + int.from_bytes(data[:8], "little")
        tensors = json.loads(data[8:start])
        entry = tensors["prompt_embeddings"]
        begin, end = entry["data_offsets"]
        stored = np.frombuffer(data[start + begin : start + end], _DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        stored = stored.reshape(entry["shape"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is damaged, or lacks the tensor prompt_embeddings") from None
    if others := tensors.keys() - {"prompt_embeddings", "__metadata__"}:
        raise ValueError(f"{path} also holds {min(others)}, which a prompt table cannot apply")
    rows = as_rows(f"prompt_embeddings in {path}", stored, width)
    return len(rows), _core.SegmentContent("embeddings", rows)
