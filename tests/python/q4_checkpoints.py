"""4-bit checkpoints in each format, and their dequantised twins."""

import json
import re
from dataclasses import dataclass, field

import torch

from checkpoints import SHARDS, make_tensors, write_checkpoint

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
LINEAR = r"(_proj\w*|\.w[123]|_linear|\.c_attn|\.c_fc|query_key_value|\.dense\w*)$"


def pack_words(codes, order=tuple(range(8))):
    """Eight neighbours of the last dimension in each int32, lowest first."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 8))
    nibbles = codes.unflatten(-1, (-1, 8))[..., list(order)].long()
    return (nibbles << 4 * torch.arange(8)).sum(-1).int()


def pack_bytes(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def largest_in_groups(values, groups):
    """`groups` names the group of each value in a row."""
    largest = torch.zeros(*values.shape[:-1], int(groups.max()) + 1)
    return largest.scatter_reduce(-1, groups.expand_as(values), values, "amax")


@dataclass
class Integers:
    """Called with a module's name and weight, it gives its tensors and their values."""

    writer: str  # "awq", "gptq", "gptq_v2" or "compressed"
    group: int = 32  # -1 is the whole row
    symmetric: bool = False
    scattered: str | None = None  # the order of the inputs is each "module"'s or each "parent"'s
    scale_dtype: torch.dtype = torch.float16

    def __call__(self, module, weight):
        inputs = weight.shape[-1]
        groups = torch.arange(inputs) // (self.group if self.group > 0 else inputs)
        if self.scattered:
            name = module if self.scattered == "module" else module.rpartition(".")[0]
            random = torch.Generator().manual_seed(sum(name.encode()))
            groups = groups[torch.randperm(inputs, generator=random)]
        above, below = largest_in_groups(weight, groups), largest_in_groups(-weight, groups)
        span = 2 * torch.maximum(above, below) if self.symmetric else above + below
        scales = (span / 15).clamp(min=1e-4).to(self.scale_dtype)
        zeros = (below / scales).round().clamp(0, 15).long()
        if self.writer == "gptq":
            zeros[2::37, 0] = (
                0  # GPTQModel stores one less, which borrows from the next in its word.
            )
        zeros = torch.full_like(zeros, 8) if self.symmetric else zeros
        each, middle = scales.float()[..., groups], zeros[..., groups]
        codes = ((weight / each).round() + middle).clamp(0, 15).long()
        return self.tensors(codes, scales, zeros, groups.int()), (codes - middle) * each

    def tensors(self, codes, scales, zeros, groups):
        if self.writer == "awq":
            packed = {"qweight": codes.T, "qzeros": zeros.T}
            return {name: pack_words(it, AWQ_ORDER) for name, it in packed.items()} | {
                "scales": scales.T
            }
        if self.writer != "compressed":
            stored = {"qweight": pack_words(codes).T, "scales": scales.T, "g_idx": groups}
            return stored | {"qzeros": pack_words(zeros.T) - 0x11111111 * (self.writer == "gptq")}
        stored = {"weight_packed": pack_words(codes), "weight_scale": scales}
        stored |= {"weight_shape": torch.tensor(codes.shape)}
        stored |= {} if self.symmetric else {"weight_zero_point": pack_words(zeros.mT).mT}
        return stored | ({"weight_g_idx": groups} if self.scattered else {})

    def arguments(self):
        grouped = {"strategy": "group", "group_size": self.group}
        shared = {"type": "int", "num_bits": 4, "symmetric": self.symmetric}
        return shared | (grouped if self.group > 0 else {"strategy": "channel"})

    def config(self):
        shared = {"bits": 4, "group_size": self.group}
        if self.writer == "compressed":
            return compressed_config("pack-quantized", Linear=self)
        if self.writer == "awq":
            return shared | {"quant_method": "awq", "version": "GEMM", "zero_point": True}
        own = {"sym": self.symmetric, "desc_act": bool(self.scattered)}
        return shared | own | {"quant_method": "gptq", "checkpoint_format": self.writer}


@dataclass
class Fp4:
    writer: str  # "modelopt" or "compressed"
    group: int = 16  # NVFP4, or at 32 MXFP4

    def __call__(self, module, weight):
        groups = torch.arange(weight.shape[-1]) // self.group
        largest = largest_in_groups(weight.abs(), groups)
        if self.group == 16:
            # Far apart, so that one module's cannot pass for another's.
            whole = largest.max() / 2688 * (1 + sum(module.encode()) % 5)
            scales = (largest / 6 / whole).to(torch.float8_e4m3fn)
            each = (scales.float() * whole)[..., groups]
        else:
            exponents = (largest / 6).log2().ceil()
            scales, each = (exponents + 127).to(torch.uint8), exponents.exp2()[..., groups]
        magnitudes = torch.bucketize((weight / each).abs().contiguous(), (FP4[:7] + FP4[1:8]) / 2)
        codes = magnitudes + 8 * (weight < 0)
        if self.writer == "modelopt":
            stored = {"weight": pack_bytes(codes), "weight_scale_2": whole}
            stored["input_scale"] = torch.tensor(0.01)
        else:
            stored = {"weight_packed": pack_bytes(codes)}
            stored |= {"weight_global_scale": 1 / whole[None]} if self.group == 16 else {}
        return stored | {"weight_scale": scales}, FP4[codes] * each

    def arguments(self):
        strategy = "tensor_group" if self.group == 16 else "group"
        return {"type": "float", "num_bits": 4, "strategy": strategy, "group_size": self.group}

    def config(self):
        if self.writer == "modelopt":
            return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
        packing = f"{'nv' if self.group == 16 else 'mx'}fp4-pack-quantized"
        return compressed_config(packing, Linear=self)


def static_fp8(_module, weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.07)}
    return stored, codes.float() * scale


def compressed_config(packing, **by_target):
    groups = {
        f"group_{index}": {"targets": [target], "weights": quantiser.arguments()}
        for index, (target, quantiser) in enumerate(by_target.items())
    }
    config = {"quant_method": "compressed-tensors", "format": packing, "ignore": ["lm_head"]}
    return config | {"config_groups": groups}


@dataclass
class Scheme:
    name: str  # as `info` gives it
    usual: Integers | Fp4 | None  # for all linear layers but the head and the routers
    others: dict = field(default_factory=dict)  # by a pattern in the name; None stays unquantised
    config: dict | None = None  # unless it is that of `usual`
    file: str | None = None  # which has the config, in place of config.json

    def of(self, module):
        usual = self.usual if re.search(LINEAR, module) else None
        return next((it for key, it in self.others.items() if re.search(key, module)), usual)


def gpt_oss_experts(name, weight):
    """From [experts, inputs, outputs]."""
    stored, values = Fp4("compressed", 32)(name, weight.mT)
    blocks = stored["weight_packed"].unflatten(-1, (-1, 16))
    return {f"{name}_blocks": blocks, f"{name}_scales": stored["weight_scale"]}, values.mT


def quantise_tensors(scheme, tensors, conv1d=False):
    """Those to store, and the values that they stand for."""
    stored, wide = {}, dict(tensors)
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        if scheme.usual is None and name.endswith("_proj") and weight.ndim == 3:
            own, wide[name] = gpt_oss_experts(name, weight)
        elif module != name and weight.ndim > 1 and (quantiser := scheme.of(module)):
            own, values = quantiser(module, weight.T if conv1d else weight)
            own = {f"{module}.{key}": it for key, it in own.items()}
            wide[name] = values.T if conv1d else values
        else:
            own = {name: weight}
        stored |= own
    return ({name: it.contiguous() for name, it in one.items()} for one in (stored, wide))


def write_q4_pair(folder, scheme, model, tensors=None):
    """Writes the checkpoint and its dequantised twin, and returns their folders."""
    conv1d = model["model_type"] == "gpt2"
    stored, wide = quantise_tensors(scheme, tensors or make_tensors(model), conv1d)
    settings = scheme.config or scheme.usual.config()
    own = {} if scheme.file else {"quantization_config": settings}
    config = model | (
        {"text_config": model["text_config"] | own} if "text_config" in model else own
    )
    quantised = write_checkpoint(folder / "q4", config, stored, SHARDS)
    if scheme.file:
        (quantised / scheme.file).write_text(json.dumps(settings))
    return quantised, write_checkpoint(folder / "wide", model, wide)
