"""FP8 scales that a checkpoint lacks, for the KV cache, or stores for all experts at once."""

import pytest
import torch

from checkpoints import make_config, make_tensors, write_checkpoint
from families import FAMILIES
from reference import (
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
)
from test_reference_fp8 import FORMATS, quantise, write_pair

SMALL = {"num_hidden_layers": 2, "head_dim": 32, "rms_norm_eps": 1e-20}
FP8_KV = {"kv_cache_config": {"dtype": "fp8"}}
# Factors of an attention layer's tensors that leave its function as it is.
RESCALINGS = {
    "values": ("llama", {"self_attn.v_proj": 1, "self_attn.o_proj.weight": -1}),
    "keys_and_biases": ("qwen2", {"self_attn.k_proj": 1, "self_attn.q_proj": -1}),
    "input_norm": (
        "llama",
        {"input_layernorm": 1, "self_attn.q_proj": -2, "self_attn.o_proj": -1},
    ),
    "head_norms": ("qwen3", {"self_attn.k_norm": 1, "self_attn.q_norm": -1}),
}


def prompt_logprobs(folder, device, dtype, **arguments):
    with open_llm(folder, device, dtype, **arguments) as llm:
        return generate(llm, random_prompts(40), max_tokens=1)[0].logprobs


def cache_error(folder, device):
    dtype = "float32" if device == "cpu" else "bfloat16"
    wide, fp8 = (prompt_logprobs(folder, device, dtype, **cache) for cache in ({}, FP8_KV))
    return (wide - fp8).square().mean().sqrt().item()


@pytest.mark.parametrize("name", RESCALINGS)
def test_a_cache_without_scales_is_as_accurate_at_any_magnitude(tmp_path, device, name):
    family, powers = RESCALINGS[name]
    config, errors = make_config(family, **SMALL), []
    for factor in (1, 1 / 4096, 4096):
        tensors = make_tensors(config)
        for tensor, values in tensors.items():
            for part, power in powers.items():
                values *= factor**power if part in tensor else 1
        errors.append(
            cache_error(write_checkpoint(tmp_path / str(factor), config, tensors), device)
        )
    assert 0 < errors[0] < 0.2
    assert errors == pytest.approx([errors[0]] * 3, rel=0.1)


def test_the_cache_scales_follow_those_of_fp8_weights(tmp_path):
    config = make_config(**SMALL)
    tensors = make_tensors(config)
    for name, values in tensors.items():
        values *= 4096 if "v_proj" in name else 1 / 4096 if "o_proj" in name else 1
    quantised, wide = write_pair(tmp_path, FORMATS["block"], config, tensors)
    assert cache_error(quantised, "cpu") == pytest.approx(cache_error(wide, "cpu"), rel=0.01)


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5", "granite"])
def test_hybrids_find_their_cache_scales(tmp_path, family):
    config = FAMILIES[family]
    config = config if "text_config" in config else config | {"head_dim": 32}
    assert 0 < cache_error(write_checkpoint(tmp_path, config), "cpu") < 0.2


GRANITE = FAMILIES["granite"] | {"num_local_experts": 4, "num_experts_per_tok": 4}
QWEN = FAMILIES["qwen3_moe"] | {"num_experts": 4, "num_experts_per_tok": 4}
QWEN |= {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
# The format, the model and what follows the weight's name in that of its scales.
STACKED = {
    "rows": ("compressed_dynamic", GRANITE | {"intermediate_size": 64}, "_scale"),
    "experts": ("compressed_tensor_dynamic", GRANITE | {"intermediate_size": 64}, "_scale"),
    "blocks": ("block", QWEN | {"head_dim": 128, "num_attention_heads": 2}, "_scale_inv"),
}


@pytest.mark.parametrize("name", STACKED)
def test_stacked_experts_match_their_dequantised_weights(tmp_path, device, name):
    """Granite is published with its experts stacked, and Qwen3 is not."""
    format_name, config, suffix = STACKED[name]
    form, wide = FORMATS[format_name], make_tensors(config, published_names=name != "blocks")
    stored, random = dict(wide), torch.Generator().manual_seed(3)
    for tensor in [it for it in wide if wide[it].dim() == 3 and "conv1d" not in it]:
        parts = zip(*(quantise(expert, form, random) for expert in wide[tensor]), strict=True)
        stored[tensor], stored[tensor + suffix], wide[tensor] = map(torch.stack, parts)
    quantised = write_checkpoint(
        tmp_path / "fp8", config | {"quantization_config": form.config}, stored
    )
    twin = write_checkpoint(tmp_path / "wide", config, wide)
    if device == "cuda":
        # Rounding the experts' inputs to FP8 gives hundredths, and a wrong scale far more.
        fp8, exact = (prompt_logprobs(folder, device, "bfloat16") for folder in (quantised, twin))
        assert (fp8 - exact).square().mean().sqrt() < 0.15
        return
    reference = load_reference(twin)
    halves = {"moe_expert_parallel_size": 2}
    for sizes in ({}, halves if name == "experts" else {"tensor_parallel_size": 2}):
        assert_matches_in_fp32(run_tiny(quantised, "cpu", "float32", (23,), **sizes), reference)
