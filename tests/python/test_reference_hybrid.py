"""The families with Mamba-2 or gated delta layers, against transformers."""

import pytest
import torch

from checkpoints import make_config, write_checkpoint
from hybrid_checkpoints import FAMILIES, NEMOTRON_EXPERTS, QWEN, make_hybrid_tensors
from reference import (
    assert_at_most_twice_the_error,
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
    teacher_forced,
)
from test_reference_experts import assert_close_along_the_same_routes
from test_reference_fp8 import FORMATS, load_imitation, write_pair
from tokenmill.errors import CheckpointError

VARIANTS = {
    "mamba2_biases_and_limits": FAMILIES["mamba2"]
    | {"use_bias": True, "use_conv_bias": False, "time_step_limit": [0.2, 0.6]}
    | {"n_groups": 1, "tie_word_embeddings": True},
    "nemotron_h_biases": FAMILIES["nemotron_h"] | {"use_bias": True, "mlp_bias": True},
    "nemotron_3_without_latent": make_config("nemotron_h", **NEMOTRON_EXPERTS),
    "granite_dense_with_rope": FAMILIES["granite"]
    | {"num_local_experts": 0, "position_embedding_type": "rope", "attention_bias": True}
    | {"mamba_proj_bias": True, "mamba_n_groups": 2, "mamba_d_head": "auto"},
    "qwen3_5_text_alone": make_config("qwen3_5_text", **QWEN)
    | {"layer_types": None, "full_attention_interval": 3}
    | {"attention_bias": True, "tie_word_embeddings": True},
}
# Qwen3-Next's rows can change places under block scales only if heads fill whole blocks.
FP8_CASES = {
    "modelopt_in_config": FAMILIES["nemotron_h"],
    "block": FAMILIES["qwen3_next"]
    | {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"linear_num_value_heads": 2, "intermediate_size": 128, "mlp_only_layers": [0, 1, 2]},
}


def write_hybrid(folder, config):
    """In BF16, as published, so that what is kept in FP32 is converted while it loads."""
    tensors = {name: values.bfloat16() for name, values in make_hybrid_tensors(config).items()}
    return write_checkpoint(folder, config, tensors)


def assert_close(folder, runs, dtype):
    exact, peer = load_reference(folder), load_reference(folder, dtype)
    dense = runs[0].routes is None
    check = assert_at_most_twice_the_error if dense else assert_close_along_the_same_routes
    check(runs, exact, peer)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_fp32_matches_transformers(tmp_path, name):
    write_hybrid(tmp_path, (FAMILIES | VARIANTS)[name])
    assert_matches_in_fp32(run_tiny(tmp_path, "cpu", "float32"), load_reference(tmp_path))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_16_bit_error_is_at_most_twice_transformers(tmp_path, device, name, dtype):
    write_hybrid(tmp_path, FAMILIES[name])
    assert_close(tmp_path, run_tiny(tmp_path, device, dtype), dtype)


@pytest.mark.parametrize("name", FP8_CASES)
def test_fp8_matches_the_dequantised_weights_and_its_roundings(tmp_path, device, name):
    quantised, wide = write_pair(tmp_path, FORMATS[name], FP8_CASES[name], make_hybrid_tensors)
    exact = load_reference(wide)
    if device == "cpu":
        assert_matches_in_fp32(run_tiny(quantised, "cpu", "float32"), exact)
    else:
        peer = load_imitation(wide, "bfloat16", FORMATS[name].activations, fp8_kv=False)
        assert_at_most_twice_the_error(run_tiny(quantised, device, "bfloat16"), exact, peer)


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_5"])
def test_4096_decoded_tokens_do_not_drift(tmp_path, device, name):
    write_hybrid(tmp_path, FAMILIES[name])
    dtype = "float32" if device == "cpu" else "bfloat16"
    arguments = {"max_seq_len": 4200, "kv_cache_config": {"max_tokens": 4200}}
    arguments["model_kwargs"] = {"max_position_embeddings": 4200}
    with open_llm(tmp_path, device, dtype, skip_tokenizer_init=True, **arguments) as llm:
        runs = generate(llm, random_prompts(40), max_tokens=4096)
    if device == "cpu":
        assert_matches_in_fp32(runs, load_reference(tmp_path))
    else:
        assert_close(tmp_path, runs, dtype)


@pytest.mark.parametrize("name", ["mamba2", "nemotron_3", "granite", "qwen3_5_moe"])
def test_a_checkpoint_saved_by_transformers(tmp_path, name):
    model = load_reference(write_hybrid(tmp_path / "made", FAMILIES[name]))
    for published_names in (True, False):
        folder = tmp_path / str(published_names)
        model.save_pretrained(folder, save_original_format=published_names)
        assert_matches_in_fp32(run_tiny(folder, "cpu", "float32", lengths=[23]), model)


def test_the_state_has_the_type_that_the_caller_or_else_the_config_names(tmp_path):
    write_hybrid(tmp_path, FAMILIES["nemotron_h"] | {"mamba_ssm_cache_dtype": "float16"})
    model = load_reference(tmp_path)
    errors, sizes = {}, {}
    for dtype in ("auto", "float32", "float16", "bfloat16"):
        cache = {"mamba_ssm_cache_dtype": dtype, "max_tokens": 16}
        arguments = {"kv_cache_config": cache, "max_batch_size": 32, "max_seq_len": 128}
        with open_llm(tmp_path, "cpu", "float32", skip_tokenizer_init=True, **arguments) as llm:
            [run] = generate(llm, random_prompts(60))
            sizes[dtype] = llm.info["kv_cache_bytes"]
        errors[dtype] = torch.dist(run.logprobs, teacher_forced(model, [run])).item()
    assert errors["float32"] < errors["auto"] == errors["float16"] < errors["bfloat16"]
    assert sizes["auto"] == sizes["bfloat16"] < 0.7 * sizes["float32"]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mamba2", {"conv_kernel": 3}, "conv_kernel is 3"),
        ("mamba2", {"n_groups": 3}, "n_groups is 3.*8 heads"),
        ("mamba2", {"state_size": 512}, "state_size is 512"),
        ("mamba2", {"head_dim": 20}, "head_dim is 20.*multiple of 8"),
        ("mamba2", {"time_step_limit": [2, 1]}, r"time_step_limit is \[2,1\]"),
        ("mamba2", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("nemotron_h", {"hybrid_override_pattern": "M*-X"}, "hybrid_override_pattern"),
        ("nemotron_h", {"num_hidden_layers": 3}, "pattern has 4 layers"),
        ("nemotron_h", {"mlp_hidden_act": "mish"}, 'mlp_hidden_act is "mish"'),
        ("nemotron_h", {"mamba_ssm_cache_dtype": "int8"}, 'mamba_ssm_cache_dtype is "int8"'),
        ("nemotron_3", {"mlp_bias": True}, "mlp_bias is true"),
        ("granite", {"intermediate_size": 48}, r"input_linear.weight has shape \[6, 80, 96\]"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3_5", {"text_config": {"attn_output_gate": False}}, "attn_output_gate is false"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, settings, message):
    write_hybrid(tmp_path, FAMILIES[family])
    with pytest.raises(CheckpointError, match=message):
        open_llm(tmp_path, "cpu", "auto", skip_tokenizer_init=True, model_kwargs=settings)
