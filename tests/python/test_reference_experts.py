"""The families with experts or latent attention, against transformers."""

import os

import pytest
import torch

from checkpoints import VOCAB, write_checkpoint, write_in_bf16
from families import BLOCKS, FAMILIES
from reference import (
    assert_close_along_the_same_routes,
    assert_close_in_16_bits,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
)
from tiny import exactly
from tokenmill._bench import presets

# Shapes that Hopper's kernels for few rows, and for MLA's expanded form, take.
HOPPER_CASES = {
    "deepseek_v2": {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"num_key_value_heads": 4},
    "qwen2_moe": {"shared_expert_intermediate_size": 192, "mlp_only_layers": []},
    "glm4_moe": {"head_dim": 256},
}


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", HOPPER_CASES)
def test_long_prompts_and_few_rows_keep_that_error(tmp_path, device, name):
    write_checkpoint(tmp_path, FAMILIES[name] | BLOCKS | HOPPER_CASES[name])
    runs = run_tiny(
        tmp_path, device, "bfloat16", lengths=(23, 700, 2400), max_num_tokens=600, max_seq_len=2500
    )
    assert_close_in_16_bits(runs, tmp_path)


@pytest.mark.skipif(not os.environ.get("TOKENMILL_FULL_WIDTH"), reason="needs 20 GiB of memory")
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v2-lite"])
def test_two_layers_at_full_width(tmp_path, device, name):
    sizes = {"num_hidden_layers": 2, "vocab_size": VOCAB, "eos_token_id": 2}
    write_in_bf16(tmp_path, presets.CONFIGS[name] | sizes)
    runs = run_tiny(tmp_path, device, "bfloat16", lengths=(300, 23), max_num_tokens=256)
    assert_close_in_16_bits(runs, tmp_path)


def test_routes_are_whole_after_a_prefix_hit_and_grow_in_a_stream(tmp_path):
    write_checkpoint(tmp_path, FAMILIES["qwen2_moe"])
    [prompt] = random_prompts(70)
    params = exactly(6, return_routed_experts=True)
    with open_llm(tmp_path) as llm:
        cold = llm.generate(prompt, params).outputs[0].routed_experts
        assert cold.shape == (75, 2, 3)
        for warm in llm.generate_async(prompt, params, streaming=True):
            choice = warm.outputs[0]
            assert choice.routed_experts.tolist() == cold[: 69 + choice.length].tolist()
        assert warm.cached_tokens == 69


def test_routes_are_refused_for_a_dense_model(cpu_llm):
    with pytest.raises(ValueError, match="no mixture of experts"):
        cpu_llm.generate([7], exactly(1, return_routed_experts=True))


def test_an_fp8_cache_rounds_the_latents(tmp_path, device):
    write_checkpoint(tmp_path, FAMILIES["deepseek_v2"])
    runs = run_tiny(tmp_path, device, "bfloat16", kv_cache_config={"dtype": "fp8"})
    peer = load_reference(tmp_path, "bfloat16")
    for layer in peer.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(
            lambda _, __, latent: (16 * latent).to(torch.float8_e4m3fn).to(latent.dtype) / 16
        )
    assert_close_along_the_same_routes(runs, load_reference(tmp_path), peer)


def test_an_fp8_cache_refuses_a_latent_that_it_cannot_align(tmp_path):
    write_checkpoint(tmp_path, FAMILIES["deepseek_v2"] | {"kv_lora_rank": 40})
    with pytest.raises(ValueError, match="kv_lora_rank that is a multiple of 16"):
        open_llm(tmp_path, "cpu", "auto", kv_cache_config={"dtype": "fp8"})
