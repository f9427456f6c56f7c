"""FP8 checkpoints of each format, against transformers on their dequantised weights."""

import functools
import json
from dataclasses import dataclass, field

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from checkpoints import SHARDS, make_config, make_tensors, write_checkpoint
from families import BLOCKS, FAMILIES
from reference import (
    assert_close_along_the_same_routes,
    assert_matches_in_fp32,
    load_reference,
    run_tiny,
)

FP8_MAX = 448
BLOCK = 128
CONFIG = make_config(head_dim=64, num_hidden_layers=2, attention_bias=True, intermediate_size=272)
IGNORED = ["lm_head", "model.layers.1.mlp.down_proj"]
INPUT_SCALE, KEY_SCALE, VALUE_SCALE = 0.07, 0.03, 0.4
FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}


@dataclass
class Format:
    weights: str  # what shares a scale: "tensor", "channel" or "block"
    activations: str | None  # "static", "token" or "group"
    config: dict | None = None  # quantization_config
    exported: dict | None = None  # hf_quant_config.json
    scale_name: str = "weight_scale"
    scale_dtype: torch.dtype = torch.float32
    kv_scales: dict = field(default_factory=dict)
    four_dimensions: bool = False  # of block scales: [rows, 1, columns, 1]
    others: dict = field(default_factory=dict)  # formats by the end of a module's name

    def of(self, module):
        return next((form for end, form in self.others.items() if module.endswith(end)), self)


def is_quantised(module):
    endings = ("_proj", "_proj_with_mqa", "_proj_qkvz", ".w1", ".w2", ".w3")
    return module.endswith(endings) and module not in IGNORED


def compressed(weights, activations, targets=("Linear",), **more):
    inputs = {
        "static": FLOAT8 | {"strategy": "tensor", "dynamic": False},
        "token": FLOAT8 | {"strategy": "token", "dynamic": True},
        "group": FLOAT8 | {"strategy": "group", "group_size": BLOCK, "dynamic": True},
    }
    blocks = [BLOCK, BLOCK] if weights == "block" else None
    group = {
        "targets": targets,
        "weights": FLOAT8 | {"strategy": weights, "block_structure": blocks},
        "input_activations": inputs.get(activations),
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": IGNORED,
        "kv_cache_scheme": FLOAT8 | {"strategy": "tensor"} if more else None,
    }
    return Format(weights, activations, config, scale_dtype=torch.bfloat16, **more)


def compressed_groups():
    """A name comes before a pattern, and k_proj differs from the layers that it is fused with."""
    form = compressed("channel", "token")
    name = "model.layers.0.mlp.down_proj"
    form.others = {
        (name, "k_proj"): compressed("tensor", "static", [name, "re:.*k_proj"]),
        ("gate_proj", "up_proj"): compressed("block", "group", [r"re:(?!.*attn).*_proj$"]),
    }
    for index, other in enumerate(form.others.values()):
        form.config["config_groups"][f"more_{index}"] = other.config["config_groups"]["group_0"]
    form.config["format"] = "mixed-precision"
    return form


def modelopt_layers():
    modules = filter(is_quantised, [name.removesuffix(".weight") for name in make_tensors(CONFIG)])
    layers = {it: {"quant_algo": "FP8_PB_WO" if "down" in it else "FP8"} for it in modules}
    exported = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    others = {"down_proj": Format("block", "group")}
    return Format("tensor", "static", exported=exported, others=others)


FORMATS = {
    "modelopt": Format(
        "tensor",
        "static",
        exported={"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": IGNORED},
        kv_scales={"k_proj.k_scale": KEY_SCALE, "v_proj.v_scale": VALUE_SCALE},
    ),
    "modelopt_in_config": Format("tensor", "static", {"quant_algo": "FP8", "ignore": IGNORED}),
    "compressed_static": compressed(
        "tensor", "static", kv_scales={"k_scale": KEY_SCALE, "v_scale": VALUE_SCALE}
    ),
    "compressed_channel_static": compressed("channel", "static"),
    "compressed_tensor_dynamic": compressed("tensor", "token"),
    "compressed_dynamic": compressed("channel", "token"),
    "compressed_block": compressed("block", "group"),
    "compressed_weights_only": compressed("channel", None),
    "block": Format(
        "block",
        "group",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        scale_name="weight_scale_inv",
    ),
    "block_powers_of_two": Format(
        "block",
        "group",
        {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
        scale_name="weight_scale_inv",
        scale_dtype=torch.float8_e8m0fnu,
    ),
    "modelopt_block": Format(
        "block", "group", exported={"quant_algo": "fp8_pb_wo"}, four_dimensions=True
    ),
    "compressed_groups": compressed_groups(),
    "modelopt_layers": modelopt_layers(),
}
# Other models, by the format that they run in.
EXPERTS = {
    "modelopt_in_config": FAMILIES["mixtral"] | BLOCKS,
    "compressed_dynamic": FAMILIES["glm4_moe"] | BLOCKS,
    "compressed_block": FAMILIES["qwen3_moe"] | BLOCKS | {"head_dim": 64},
    "block": FAMILIES["deepseek_v3"] | BLOCKS | {"num_key_value_heads": 4, "q_lora_rank": 128},
}
# Qwen3-Next's rows can change places under block scales only if heads fill whole blocks.
HYBRIDS = {
    "modelopt_in_config": FAMILIES["nemotron_h"],
    "block": FAMILIES["qwen3_next"]
    | {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"linear_num_value_heads": 2, "intermediate_size": 128, "mlp_only_layers": [0, 1, 2]},
}


def to_fp8(values, scale):
    return (values / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def largest_over_448(matrix, height, width):
    """A scale for each tile of this size; tiles at the edges may be partial."""
    tiles = torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)
    return tiles[0] / FP8_MAX


def spread(scales, height, width, like):
    """Each value's scale."""
    repeated = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    return repeated[: like.shape[0], : like.shape[1]]


def quantise(weight, form, random):
    """Its FP8 codes, their scales, and the values that those stand for."""
    tiles = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (BLOCK, BLOCK)}
    tile = tiles[form.weights]
    scales = largest_over_448(weight, *tile)
    # Far apart, so that one tile's scale cannot pass for another's.
    scales = (scales * (1 + 7 * torch.rand(scales.shape, generator=random))).to(form.scale_dtype)
    each = spread(scales, *tile, like=weight)
    codes = to_fp8(weight, each)
    return codes, scales, codes.float() * each


def write_pair(folder, form, model=CONFIG, tensors=None):
    """Writes the checkpoint and its dequantised twin, and returns their folders."""
    wide = tensors or make_tensors(model)
    stored = dict(wide)
    random = torch.Generator().manual_seed(3)
    for module in filter(is_quantised, [name.removesuffix(".weight") for name in wide]):
        weight, own = wide[f"{module}.weight"], form.of(module)
        codes, scales, wide[f"{module}.weight"] = quantise(weight, own, random)
        stored[f"{module}.weight"] = codes
        scalar = own.weights == "tensor"
        if own.four_dimensions:
            scales = scales[:, None, :, None]
        stored[f"{module}.{own.scale_name}"] = scales.reshape(()) if scalar else scales
        if own.activations == "static":
            stored[f"{module}.input_scale"] = torch.tensor([INPUT_SCALE])
    for layer in range(model["num_hidden_layers"]):
        for name, scale in form.kv_scales.items():
            stored[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale)
    config = model | ({"quantization_config": form.config} if form.config else {})
    quantised = write_checkpoint(folder / "fp8", config, stored, SHARDS)
    if form.exported:
        (quantised / "hf_quant_config.json").write_text(json.dumps({"quantization": form.exported}))
    return quantised, write_checkpoint(folder / "wide", model, wide)


def rounded(values, scale):
    return (to_fp8(values.float(), scale).float() * scale).to(values.dtype)


def attend_to_rounded_kv(module, query, key, value, *rest, **options):
    key, value = rounded(key, KEY_SCALE), rounded(value, VALUE_SCALE)
    return sdpa_attention_forward(module, query, key, value, *rest, **options)


def rounded_input(values, activations):
    x = values.flatten(0, -2)
    tile = (1, BLOCK if activations == "group" else x.shape[1])
    dynamic = spread(largest_over_448(x.float(), *tile), *tile, like=x)
    return rounded(x, INPUT_SCALE if activations == "static" else dynamic).view_as(values)


def round_inputs_of_experts(activations, experts, x, chosen, weights):
    out = torch.zeros_like(x)
    for expert in chosen.unique():
        rows, places = torch.where(chosen == expert)
        both = rounded_input(x[rows], activations) @ experts.gate_up_proj[expert].T
        gate, up = both.chunk(2, -1)
        y = rounded_input(experts.act_fn(gate) * up, activations) @ experts.down_proj[expert].T
        out.index_add_(0, rows, (y * weights[rows, places, None]).to(x.dtype))
    return out


def load_imitation(folder, activations, fp8_kv):
    """transformers, rounding to FP8 what the format says is rounded."""

    def round_input(_module, arguments):
        return rounded_input(arguments[0], activations)

    AttentionInterface.register("rounded_kv", attend_to_rounded_kv)
    model = load_reference(
        folder, "bfloat16", attn_implementation="rounded_kv" if fp8_kv else "sdpa"
    )
    for name, module in model.named_modules():
        if activations and is_quantised(name) and not name.endswith("kv_b_proj"):
            module.register_forward_pre_hook(round_input)
        elif activations and name.endswith(".experts"):
            module.forward = functools.partial(round_inputs_of_experts, activations, module)
    return model


@pytest.mark.parametrize(
    ("name", "config"), [*((name, CONFIG) for name in FORMATS), *EXPERTS.items(), *HYBRIDS.items()]
)
def test_fp8_matches_the_dequantised_weights_and_its_roundings(tmp_path, device, name, config):
    form = FORMATS[name]
    quantised, wide = write_pair(tmp_path, form, config)
    exact = load_reference(wide)
    if device == "cpu":
        assert_matches_in_fp32(run_tiny(quantised), exact)
    cache = {"dtype": "fp8" if form.kv_scales else "auto"}
    runs = run_tiny(quantised, device, "bfloat16", kv_cache_config=cache)
    activations = form.activations if device == "cuda" else None
    peer = load_imitation(wide, activations, fp8_kv=bool(form.kv_scales))
    assert_close_along_the_same_routes(runs, exact, peer)


@pytest.mark.parametrize("name", EXPERTS)
def test_two_ranks_each_take_their_part_of_the_fp8_scales(tmp_path, name):
    config = EXPERTS[name] | {"intermediate_size": 256, "moe_intermediate_size": 256}
    if "kv_lora_rank" in config:  # Each rank needs whole blocks.
        config |= dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 64)
    else:
        config |= {"head_dim": 128}
    quantised, wide = write_pair(tmp_path, FORMATS[name], config)
    runs = run_tiny(quantised, lengths=(23,), tensor_parallel_size=2)
    assert_matches_in_fp32(runs, load_reference(wide))
