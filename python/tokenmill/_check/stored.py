"""What a check has to know of a checkpoint's tensors before transformers loads them."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from tokenmill._check.four_bits import MARKS, FourBits
from tokenmill._files import weight_files

_BLOCK = 128
_SCALES = ("_scale", "_scale_inv")


def _tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """Each name, with its open file. A pickled checkpoint has none."""
    for shard in (one for one in weight_files(folder) if one.endswith(".safetensors")):
        with safe_open(folder / shard, "pt") as file:
            names = file.keys()
            yield from ((name, file) for name in names)


def _types(folder: Path) -> collections.Counter[str]:
    return collections.Counter(file.get_slice(name).get_dtype() for name, file in _tensors(folder))


def stored_type(folder: Path) -> torch.dtype:
    """That of most 16-bit tensors, or FP32 without any. A config may misstate it."""
    counts = _types(folder)
    if not counts["BF16"] and not counts["F16"]:
        return torch.float32
    return torch.float16 if counts["F16"] > counts["BF16"] else torch.bfloat16


def needs_dequantising(folder: Path) -> bool:
    """Whether it has FP8 or 4-bit weights. gpt-oss's are left to transformers."""
    return "F8_E4M3" in _types(folder) or any(name.endswith(MARKS) for name, _ in _tensors(folder))


def has_fp8(folder: Path) -> bool:
    """Weights, as opposed to NVFP4's scales."""
    types = {name: file.get_slice(name).get_dtype() for name, file in _tensors(folder)}
    return any(kind == "F8_E4M3" and not name.endswith(_SCALES) for name, kind in types.items())


def dequantised(folder: Path, dtype: torch.dtype, conv1d: bool) -> dict[str, torch.Tensor]:
    """All its tensors. transformers would read ModelOpt's without their scales.

    With `conv1d`, the layers' weights are [inputs, outputs], as GPT-2's.
    """
    tensors = {name: file.get_tensor(name) for name, file in _tensors(folder)}
    four_bits = FourBits(folder, tensors)
    for name, values in map(four_bits.weight, [it for it in tensors if it.endswith(MARKS)]):
        tensors[name] = (values.T if conv1d and "lm_head" not in name else values).to(dtype)
    for name in [name for name, values in tensors.items() if values.dtype == torch.float8_e4m3fn]:
        for scales in (tensors.pop(name + end) for end in _SCALES if name + end in tensors):
            tensors[name] = _scaled(tensors[name], scales.float()).to(dtype)
    return tensors


def _scaled(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Each matrix, of which experts may stack several, has one scale, a row's or a block's."""
    rows, columns = codes.shape[-2:]
    matrices = codes.reshape(-1, rows, columns).float()
    scales = scales.reshape(min(len(matrices), scales.numel()), -1)
    if scales.shape[1] in (1, rows):
        each = scales[:, :, None]
    else:
        each = scales.view(len(matrices), -(-rows // _BLOCK), -1)
        each = each.repeat_interleave(_BLOCK, 1).repeat_interleave(_BLOCK, 2)[:, :rows, :columns]
    return (matrices * each).view(codes.shape)
