"""Experts that are stored transposed, have biases or weigh their inputs, with other features."""

import json

import pytest
import torch

from catalogue import CATALOGUE
from checkpoints import make_tensors, write_checkpoint, write_in_bf16
from families import BLOCKS
from peft_adapters import load_adapted, run_together, write_variants
from reference import (
    assert_close_in_16_bits,
    assert_matches_in_fp32,
    assert_same_routes,
    load_reference,
    open_llm,
    run_tiny,
)
from test_reference_fp8 import FORMATS, INPUT_SCALE, quantise
from tokenmill.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about its targets

GPT_OSS, LLAMA4 = CATALOGUE["gpt_oss"], CATALOGUE["llama4_text"]
ADAPTER = {"r": 5, "target_modules": ["q_proj"]}
ADAPTER |= {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    "config",
    # One tensor of each is square, so that only PEFT's version says which factor is which.
    [GPT_OSS | {"intermediate_size": 96}, LLAMA4 | {"intermediate_size": 48}],
    ids=lambda config: config["model_type"],
)
def test_two_ranks_match_peft_with_and_without_an_adapter(tmp_path, config):
    base, adapters = write_variants(tmp_path, config, {"experts": ADAPTER})
    models = [load_adapted(base, adapter) for adapter in adapters]
    for layout in ("tensor_parallel_size", "moe_expert_parallel_size"):
        for runs, model in zip(run_together(base, adapters, **{layout: 2}), models, strict=True):
            assert_matches_in_fp32(runs, model)


@pytest.mark.parametrize("config", [GPT_OSS, LLAMA4], ids=lambda config: config["model_type"])
def test_16_bits_at_widths_that_fused_kernels_take(tmp_path, device, config):
    """On a GPU, the long prompt fills wide tiles, and decoding runs as GEMVs."""
    write_in_bf16(tmp_path, config | (BLOCKS | {"head_dim": 64} if device == "cuda" else {}))
    lengths = (23, 700) if device == "cuda" else (70,)
    runs = run_tiny(tmp_path, device, "bfloat16", lengths, max_num_tokens=600)
    assert_close_in_16_bits(runs, tmp_path)


def write_fp8_experts(root, config, form, one_by_one):
    """Returns the folders of the checkpoint and of its dequantised twin."""
    wide = make_tensors(config)
    stored, random = dict(wide), torch.Generator().manual_seed(3)
    for name in [name for name in wide if ".experts." in name and name.endswith("_proj")]:
        parts = [quantise(weight.T, form, random) for weight in stored.pop(name)]
        codes, scales, values = (torch.stack(part) for part in zip(*parts, strict=True))
        wide[name] = values.mT.contiguous()
        if not one_by_one:
            stored |= {name: codes.mT.contiguous(), f"{name}_weight_scale": scales.mT.contiguous()}
            stored[f"{name}_input_scale"] = torch.tensor(INPUT_SCALE)
            continue
        module, _, fused = name.rpartition(".")
        roles = fused.removesuffix("_proj").split("_")
        for suffix, tensor in {"weight": codes, "weight_scale": scales}.items():
            for role, experts in zip(roles, tensor.chunk(len(roles), 1), strict=True):
                for index, own in enumerate(experts):
                    stored[f"{module}.{index}.{role}_proj.{suffix}"] = own.clone()
    fp8 = write_checkpoint(root / "fp8", config | {"quantization_config": form.config}, stored)
    return fp8, write_checkpoint(root / "wide", config, wide)


@pytest.mark.parametrize(
    ("config", "form", "one_by_one"),
    [
        (LLAMA4, "compressed_dynamic", True),
        (LLAMA4, "modelopt_in_config", False),
        (GPT_OSS, "compressed_channel_static", False),
    ],
)
def test_fp8_experts_match_their_dequantised_weights(tmp_path, config, form, one_by_one):
    quantised, wide = write_fp8_experts(tmp_path, config, FORMATS[form], one_by_one)
    assert_same_routes(run_tiny(quantised, lengths=(40,)), load_reference(wide))


def test_kimi_k2_is_deepseek_v3_under_another_type(tmp_path):
    config = CATALOGUE["kimi_k25"]["text_config"] | {"n_routed_experts": 384}
    config |= {"model_type": "deepseek_v3", "moe_intermediate_size": 8}
    model = load_reference(write_checkpoint(tmp_path, config))
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    assert_same_routes(run_tiny(tmp_path, lengths=(23,)), model)


def test_gpt_oss_also_ends_at_a_call(tmp_path):
    write_checkpoint(tmp_path, GPT_OSS | {"vocab_size": 201088, "eos_token_id": 200002}, {})
    with open_llm(tmp_path, load_format="dummy", model_kwargs={"hidden_size": 8}) as llm:
        assert llm.info["end_tokens"] == [200002, 200012]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gpt_oss", "hidden_act", "gelu"),
        ("llama4_text", "attention_chunk_size", 48),
        ("llama4_text", "no_rope_layers", [1]),
        ("llama4_text", "layer_types", ["sliding_attention"] * 2),
        ("minimax_m2", "attn_type_list", [1, 0]),
        ("minimax_m2", "qk_norm_type", "per_head"),
        ("minimax_m2", "use_routing_bias", False),
    ],
)
def test_other_equations_are_refused_by_their_key(tmp_path, name, key, value):
    write_checkpoint(tmp_path, CATALOGUE[name] | {key: value}, {})
    with pytest.raises(CheckpointError, match=key):
        open_llm(tmp_path, load_format="dummy")
