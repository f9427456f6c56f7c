"""Where published checkpoints with experts differ from those that transformers saves."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from catalogue import CATALOGUE
from checkpoints import make_tensors, write_checkpoint
from families import FULL, SLIDING, without
from peft_adapters import assert_adapter_matches, load_adapted, write_adapter
from reference import assert_matches_in_fp32, load_reference, open_llm, run_tiny
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import MTPDecodingConfig

MIMO_ROPES = {
    FULL: {"rope_type": "default", "rope_theta": 3e4, "partial_rotary_factor": 0.5},
    SLIDING: {"rope_type": "default", "rope_theta": 200.0, "partial_rotary_factor": 0.5},
}
# A config for transformers, the keys that its authors' config lacks, and those that it has instead.
AUTHORS_KEYS = {
    "dbrx": (CATALOGUE["dbrx"], ["rope_theta"], {}),
    "phimoe": (CATALOGUE["phimoe"], [], {"architectures": ["PhiMoEForCausalLM"]}),
    "mimo_v2_flash": (
        CATALOGUE["mimo_v2_flash"]
        | {"rope_parameters": MIMO_ROPES, "layer_types": [SLIDING, FULL, SLIDING]}
        | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
        ["rope_parameters", "layer_types", "mlp_layer_types", "rms_norm_eps"],
        {"rope_theta": 3e4, "swa_rope_theta": 200, "partial_rotary_factor": 0.5}
        | {"hybrid_layer_pattern": [1, 0, 1], "moe_layer_freq": [1, 0, 1]}
        | {"layernorm_epsilon": 0.01, "swa_num_key_value_heads": 4, "sliding_window": 18},
    ),
}


def run_briefly(folder, **arguments):
    return run_tiny(folder, lengths=[30], **arguments)


@pytest.mark.parametrize("name", AUTHORS_KEYS)
def test_the_authors_keys_say_the_same(tmp_path, name):
    config, lacking, own = AUTHORS_KEYS[name]
    model = load_reference(write_checkpoint(tmp_path, config))
    (tmp_path / "config.json").write_text(json.dumps(without(config, *lacking) | own))
    assert_matches_in_fp32(run_briefly(tmp_path), model)


def test_axk1_has_no_router_bias_and_a_norm_that_dense_layers_ignore(tmp_path):
    config = CATALOGUE["axk1"] | {"topk_method": "none"}
    tensors = {name: it for name, it in make_tensors(config).items() if "e_score" not in name}
    tensors["model.layers.1.post_mlp_layernorm.weight"] = torch.zeros(config["hidden_size"])
    write_checkpoint(tmp_path, config, tensors)
    assert_matches_in_fp32(run_briefly(tmp_path), load_reference(tmp_path))


def test_qwen3_vl_has_transposed_experts(tmp_path):
    config = CATALOGUE["qwen3_vl_moe"]
    tensors = make_tensors(config)
    model = load_reference(write_checkpoint(tmp_path / "saved", config, tensors))
    turned = {name: it.mT.contiguous() for name, it in tensors.items() if ".experts." in name}
    assert {it.shape for it in turned.values()} == {(7, 96, 80), (7, 40, 96)}
    assert_matches_in_fp32(run_briefly(write_checkpoint(tmp_path, config, tensors | turned)), model)


def test_phimoe_takes_its_long_factors_and_scale_for_a_long_sequence(tmp_path):
    """transformers never takes the long factors, so it gets them as the short ones."""
    config = CATALOGUE["phimoe"]
    rope = config["rope_scaling"] | {"original_max_position_embeddings": 8}
    long = rope | {"short_factor": rope["long_factor"], "short_mscale": rope["long_mscale"]}
    model = load_reference(write_checkpoint(tmp_path, config | {"rope_scaling": long}))
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": rope}))
    assert_matches_in_fp32(run_briefly(tmp_path), model)


def test_an_adapter_may_have_sarvams_fused_module_or_transformers_three(tmp_path):
    base = write_checkpoint(tmp_path / "base", CATALOGUE["sarvam_moe"])
    pieces = ["q_proj", "k_proj", "v_proj"]
    folder = write_adapter(base, tmp_path / "adapter", r=4, target_modules=pieces, use_dora=True)
    file = folder / "adapter_model.safetensors"
    tensors, fused = load_file(file), {}
    for name in [name for name in tensors if "q_proj" in name]:
        names = [name.replace("q_proj", piece) for piece in pieces]
        if "lora_A" in name:
            tensors |= {one: tensors[name].clone() for one in names}
        whole = tensors[name] if "lora_A" in name else torch.cat([tensors[one] for one in names])
        fused[name.replace("self_attn.q_proj", "attention.query_key_value")] = whole
    save_file(tensors, file)
    model = load_adapted(base, folder)
    assert_adapter_matches(base, folder, model)
    save_file(fused, file)
    assert_adapter_matches(base, folder, model)


def test_a_module_for_mtp_that_cannot_run_stops_only_mtp(tmp_path):
    config = CATALOGUE["mimo_v2_flash"]
    tensors = make_tensors(config) | {"model.mtp.layers.0.enorm.weight": torch.ones(96)}
    open_llm(write_checkpoint(tmp_path, config, tensors)).shutdown()
    with pytest.raises(CheckpointError, match=r"MTP needs .* that tokenmill can run"):
        open_llm(tmp_path, speculative_config=MTPDecodingConfig())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("afmoe", {"score_func": "softmax"}, 'score_func .* only "sigmoid"'),
        ("dbrx", {"rope_theta": 1e4}, "rope_theta is 700.* make them agree"),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}, "moe_norm_min"),
        ("exaone_moe", {"swiglu_limits": [0, 7.0, 0]}, r"swiglu_limits\[1\]"),
        ("exaone_moe", {"sliding_windows": [19, 0, 64]}, r"sliding_windows\[2\]"),
        ("hunyuan_v1_moe", {"moe_topk": [3, 2, 3]}, "the same in all layers"),
        ("hunyuan_v1_moe", {"use_cla": True}, "use_cla"),
        ("hy_v3", {"mlp_layer_types": ["dense"]}, "must name all 3 layers"),
        ("laguna", {"num_attention_heads_per_layer": [8, 3, 4]}, "multiple of the 2 KV heads"),
        ("mimo_v2_flash", {"add_full_attention_sink_bias": True}, "add_full_attention_sink_bias"),
        ("phimoe", {"num_experts_per_tok": 3}, "SparseMixer takes two"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(tmp_path, name, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(CATALOGUE[name] | settings))
    with pytest.raises(CheckpointError, match=message):
        open_llm(tmp_path, load_format="dummy")
