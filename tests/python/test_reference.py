"""Tiny checkpoints of every family and variant, against transformers."""

import pytest
import torch

from checkpoints import SHARDS, make_config, make_tensors, write_checkpoint, write_in_bf16
from families import FAMILIES, FULL, LLAMA3, SLIDING, VARIANTS, YARN
from reference import (
    FP32_BOUND,
    assert_close_in_16_bits,
    assert_matches_in_fp32,
    assert_same_routes,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
    teacher_forced,
)
from tokenmill import SamplingParams
from tokenmill.errors import CheckpointError, OutOfMemoryError, RequestError

ROPES = {
    "default": ("default", {}),
    "linear": ("linear", {"factor": 2.5}),
    "llama3": ("llama3", LLAMA3),
    "yarn": ("yarn", YARN),
    "yarn_tuned": ("yarn", YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}),
    "yarn_mscale": ("yarn", YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}),
    "yarn_attention_factor": ("yarn", YARN | {"attention_factor": 1.3}),
}


# Between them these have every op. On a GPU all run, since sizes choose the kernels there.
EVERY_OP = ["qwen2", "gpt2", "gemma3_text", "deepseek_v3", "nemotron_3", "granite", "qwen3_next"]
IN_16_BITS = [("cpu", name) for name in EVERY_OP] + [("cuda", name) for name in FAMILIES]
SAVED = ["qwen3_layer_types", "gpt2", "gemma3_text", "gemma3", "stablelm", "mixtral", "deepseek_v3"]
SAVED += ["mamba2", "nemotron_3", "granite", "qwen3_5_moe"]
UNGATED = FAMILIES["qwen3_5"]["text_config"] | {"attn_output_gate": False}


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_fp32_and_its_routes_match_transformers(tmp_path, name):
    write_in_bf16(tmp_path, (FAMILIES | VARIANTS)[name])
    runs, model = run_tiny(tmp_path), load_reference(tmp_path)
    assert_matches_in_fp32(runs, model)
    if runs[0].routes is not None:
        assert_same_routes(runs, model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("device", "name"), IN_16_BITS, indirect=["device"])
def test_16_bit_error_is_at_most_twice_transformers(tmp_path, device, name, dtype):
    write_in_bf16(tmp_path, FAMILIES[name])
    assert_close_in_16_bits(run_tiny(tmp_path, device, dtype), tmp_path, dtype)


def test_reported_logprobs_match_transformers(tmp_path):
    write_checkpoint(tmp_path, FAMILIES["llama"])
    [prompt] = random_prompts(40)
    params = SamplingParams(max_tokens=8, seed=1, temperature=1, logprobs=0, prompt_logprobs=0)
    with open_llm(tmp_path) as llm:
        choice = llm.generate(prompt, params).outputs[0]
    tokens = prompt + list(choice.token_ids)
    expected = load_reference(tmp_path)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    reported = choice.prompt_logprobs[: len(prompt) - 1] + choice.logprobs
    for row, token, entry in zip(expected[:-1], tokens[1:], reported, strict=True):
        assert entry[token].logprob == pytest.approx(row[token].item(), abs=FP32_BOUND)


@pytest.mark.parametrize("name", ROPES)
def test_rope_in_every_spelling_on_a_long_prompt(tmp_path, name):
    kind, settings = ROPES[name]
    theta = {"rope_theta": 500000.0}
    spellings = [
        theta | {"rope_scaling": {"type": kind} | settings},
        theta | {"rope_scaling": {"rope_type": kind} | settings},
        {"rope_parameters": theta | {"rope_type": kind} | settings},
    ]
    for spelling in spellings:
        write_checkpoint(tmp_path, make_config(num_hidden_layers=1, **spelling))
        assert_matches_in_fp32(run_tiny(tmp_path, lengths=[1100]), load_reference(tmp_path))


@pytest.mark.parametrize(
    ("tied", "stored"),
    [(True, "table"), (True, "head"), (True, "equal"), (True, "distinct"), (False, "equal")],
)
def test_tied_and_untied_heads(tmp_path, tied, stored):
    tensors = make_tensors(make_config())
    if stored == "equal":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    elif stored != "distinct":
        del tensors["lm_head.weight" if stored == "table" else "model.embed_tokens.weight"]
    write_checkpoint(tmp_path, make_config(tie_word_embeddings=tied), tensors)
    assert_matches_in_fp32(run_tiny(tmp_path), load_reference(tmp_path))


@pytest.mark.parametrize(
    ("setting", "stored"),
    [({"torch_dtype": "bfloat16"}, "bfloat16"), ({"dtype": "float16"}, "float16"), ({}, "float16")],
)
def test_shards_of_16_bit_weights(tmp_path, setting, stored):
    config = FAMILIES["qwen2"] | setting
    tensors = {name: t.to(getattr(torch, stored)) for name, t in make_tensors(config).items()}
    write_checkpoint(tmp_path, config, tensors, SHARDS)
    assert_matches_in_fp32(run_tiny(tmp_path), load_reference(tmp_path))
    with open_llm(tmp_path, "cpu", "auto") as llm:
        assert llm.info["dtype"] == stored


@pytest.mark.parametrize("name", SAVED)
def test_a_checkpoint_saved_by_transformers(tmp_path, name):
    model = load_reference(write_in_bf16(tmp_path / "made", (FAMILIES | VARIANTS)[name]))
    for published_names in (True, False):
        folder = tmp_path / str(published_names)
        model.save_pretrained(folder, max_shard_size="1MB", save_original_format=published_names)
        assert_matches_in_fp32(run_tiny(folder, lengths=[70]), model)


def test_overrides_and_window_limits_change_the_model(tmp_path):
    write_checkpoint(tmp_path, make_config("ministral", head_dim=24, sliding_window=50))
    overrides = {"num_hidden_layers": 2, "rope_theta": 300.0}
    windows = {"max_attention_window": [11, 4096]}
    runs = run_tiny(
        tmp_path, model_kwargs=overrides | {"sliding_window": None}, kv_cache_config=windows
    )
    unchanged = teacher_forced(load_reference(tmp_path), runs)
    assert (torch.cat([run.logprobs for run in runs]) - unchanged).abs().max() > 1
    narrowed = overrides | {"head_dim": 24, "sliding_window": 11, "layer_types": [SLIDING, FULL]}
    write_checkpoint(tmp_path, make_config("ministral", **narrowed), make_tensors(make_config()))
    assert_matches_in_fp32(runs, load_reference(tmp_path))


def test_only_stored_tensors_that_would_change_the_result_are_refused(tmp_path):
    config, layer = make_config(), "model.layers.0."
    harmless = {
        f"{layer}self_attn.rotary_emb.inv_freq": torch.ones(12),
        f"{layer}self_attn.q_proj.bias": torch.zeros(144),
        f"{layer}self_attn.q_scale": torch.ones(1),
        "model.layers.3.eh_proj.weight": torch.ones(2),
        "vision_tower.layers.9.fc.weight": torch.ones(2),
        "v_head.summary.weight": torch.ones(2),
    }
    write_checkpoint(tmp_path, config, make_tensors(config) | harmless)
    assert run_tiny(tmp_path, lengths=[3])
    for name in ("mlp.up_proj.bias", "self_attn.q_norm.weight"):
        write_checkpoint(tmp_path, config, make_tensors(config) | {layer + name: torch.ones(8)})
        with pytest.raises(CheckpointError, match=f"{name}, which the config's layers"):
            run_tiny(tmp_path)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_end_their_own_request(tmp_path, device, temperature):
    tensors = make_tensors(make_config())
    tensors["model.embed_tokens.weight"][9, 0] = torch.nan
    write_checkpoint(tmp_path, make_config(), tensors)
    params = SamplingParams(max_tokens=4, temperature=temperature, bad_token_ids=[9])
    with open_llm(tmp_path, device, "bfloat16") as llm:
        spoiled, sound = (llm.generate_async([7] * 40 + [end], params) for end in (9, 8))
        with pytest.raises(RequestError, match="logits hold NaN"):
            spoiled.result(60)
        assert sound.result(60).outputs[0].length == 4


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (
            "qwen3",
            {"rope_scaling": {"rope_type": "spiral"}},
            'rope_type is "spiral".*supported',
        ),
        ("qwen3", {"architectures": ["BertModel"]}, "BertModel.*generates text"),
        ("qwen3", {"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
        ("qwen3", {"num_hidden_layers": 2}, r"holds model\.layers\.2\..*correct num_hidden_layers"),
        ("qwen3", {"intermediate_size": 200}, r"gate_proj.* shape \[208, 144\].*\[200, 144\]"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok is 6"),
        ("mixtral", {"num_experts": 4}, "another key gives 4 experts"),
        ("qwen3_moe", {"num_experts": 11}, r"mlp.gate.weight has shape \[10, 96\]"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "hqq"}}, "hqq.*not supported"),
        ("glm4_moe", {"architectures": ["GlmMoeDsaForCausalLM"]}, "GlmMoeDsaForCausalLM"),
        ("glm4_moe", {"partial_rotary_factor": 0.2}, "partial_rotary_factor is 0.2"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob is true"),
        ("deepseek_v2", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3", {"model_type": "deepseek_v4"}, "deepseek_v4"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5.*divide"),
        ("deepseek_v3", {"n_group": 12}, "topk_group is 2.*3 experts"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "kv_lora_rank is 1024"),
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
        ("qwen3_5", {"text_config": UNGATED}, "attn_output_gate is false"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, family, settings, message):
    write_checkpoint(tmp_path, FAMILIES[family] | settings, make_tensors(FAMILIES[family]))
    with pytest.raises(CheckpointError, match=message):
        open_llm(tmp_path, "cpu", "auto")


def test_a_truncated_shard_is_refused(tmp_path):
    shard = write_checkpoint(tmp_path, make_config(), shards=SHARDS) / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"model-1\.safetensors is truncated"):
        open_llm(tmp_path, "cpu", "auto")


def test_a_model_too_large_for_memory_is_refused(tmp_path, device):
    config = make_config(hidden_size=49152, intermediate_size=200000, num_hidden_layers=1000)
    write_checkpoint(tmp_path, config | {"head_dim": 128}, tensors={})
    with pytest.raises(OutOfMemoryError, match=r"weights need [\d.]+ TiB, and .* free"):
        open_llm(tmp_path, device, "auto", load_format="dummy")
