"""The values of 4-bit weights, decoded with torch and none of the engine's code.

transformers needs another package for each format, reads none of ModelOpt's, and rounds to BF16.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tokenmill._files import read_model_json

MARKS = (".qweight", "_packed", ".weight_scale_2")  # one such tensor for each 4-bit weight
_PLAIN, _AWQ = (0, 1, 2, 3, 4, 5, 6, 7), (0, 4, 1, 5, 2, 6, 3, 7)  # each neighbour's nibble
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _nibbles(packed: torch.Tensor, order: tuple[int, ...] = _PLAIN) -> torch.Tensor:
    """Of bytes or words, along the last dimension."""
    shifts = 4 * torch.tensor(order[: 2 * packed.element_size()], dtype=packed.dtype)
    return (packed[..., None] >> shifts & 15).flatten(-2).int()


def _stated(settings: Any, *keys: str) -> Iterator[Any]:
    """The values of these keys, at any depth."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        yield from [value] if key in keys else _stated(value, *keys)


class FourBits:
    """Takes the stored tensors of each weight out of `tensors`."""

    def __init__(self, folder: Path, tensors: dict[str, torch.Tensor]) -> None:
        files = [folder / it for it in ("config.json", "quantize_config.json", "quant_config.json")]
        settings = {file.name: read_model_json(file) for file in files if file.exists()}
        sizes = _stated(settings, "group_size", "q_group_size")
        self._group_sizes = [size for size in sizes if type(size) is int and size > 0]
        self._gptq_v2 = "gptq_v2" in _stated(settings, "checkpoint_format", "format")
        self._take = tensors.pop

    def weight(self, marked: str) -> tuple[str, torch.Tensor]:
        """From the name that ends in one of `MARKS`: the weight's own, and [outputs, inputs]."""
        if marked.endswith("_packed"):
            name = marked.removesuffix("_packed")
            return name, self._compressed_tensors(name)
        module = marked.rpartition(".")[0]
        name = f"{module}.weight"
        if marked.endswith(".qweight"):
            return name, self._awq_or_gptq(module)
        return name, self._fp4(self._take(name), self._take(f"{name}_scale")) * self._take(marked)

    def _awq_or_gptq(self, module: str) -> torch.Tensor:
        codes, zeros, scales = (
            self._take(f"{module}.{it}") for it in ("qweight", "qzeros", "scales")
        )
        outputs = scales.shape[1]
        if codes.shape[1] == outputs:
            zeros = zeros if self._gptq_v2 else zeros + 0x11111111
            codes, zeros = _nibbles(codes.T), _nibbles(zeros).T
        else:
            codes, zeros = _nibbles(codes, _AWQ).T, _nibbles(zeros, _AWQ).T
        groups = self._groups(f"{module}.g_idx", codes.shape[-1], len(scales))
        return (codes[:outputs] - zeros[:outputs, groups]) * scales.T.float()[:, groups]

    def _compressed_tensors(self, name: str) -> torch.Tensor:
        codes, scales = self._take(f"{name}_packed"), self._take(f"{name}_scale")
        points = self._take(f"{name}_zero_point", None)
        if codes.dtype == torch.uint8:
            return self._fp4(codes, scales) / self._take(f"{name}_global_scale", 1)
        codes = _nibbles(codes)
        groups = self._groups(f"{name}_g_idx", codes.shape[-1], scales.shape[-1])
        if points is None or points.dtype != torch.int32:
            return (codes - 8) * scales.float()[..., groups]
        zeros = _nibbles(points.mT).mT[..., : codes.shape[-2], groups]
        return (codes - zeros) * scales.float()[..., groups]

    def _groups(self, name: str, inputs: int, count: int) -> torch.Tensor:
        """Each input's."""
        stored = self._take(name, None)
        if stored is not None and stored.min() >= 0:
            return stored
        size = next((it for it in self._group_sizes if -(-inputs // it) == count), inputs)
        return torch.arange(inputs) // size

    @staticmethod
    def _fp4(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        values = _FP4[_nibbles(codes)]
        if scales.dtype == torch.float8_e4m3fn:
            each = scales.float().repeat_interleave(16, -1)
        else:
            each = (scales.view(torch.uint8) - 127.0).exp2().repeat_interleave(32, -1)
        return values * each[..., : values.shape[-1]]
