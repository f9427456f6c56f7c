"""Tiny checkpoints of every family and variant, against transformers."""

import pytest
import torch

from checkpoints import make_config, make_tensors, write_checkpoint
from reference import (
    FP32_BOUND,
    assert_at_most_twice_the_error,
    assert_matches_in_fp32,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
    teacher_forced,
)
from tokenmill import SamplingParams
from tokenmill.errors import CheckpointError, OutOfMemoryError, RequestError

SLIDING, FULL = "sliding_attention", "full_attention"
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}

FAMILIES = {
    "llama": make_config(
        head_dim=64, rope_theta=500000.0, rope_scaling={"rope_type": "llama3"} | LLAMA3
    ),
    "llama_biases": make_config(attention_bias=True, mlp_bias=True, num_key_value_heads=None),
    "mistral": make_config("mistral", sliding_window=37, head_dim=40, num_key_value_heads=3),
    "qwen2": make_config(
        "qwen2",
        use_sliding_window=True,
        sliding_window=21,
        max_window_layers=2,
        rope_scaling={"type": "yarn"} | YARN,
    ),
    "qwen3": make_config("qwen3", tie_word_embeddings=True, num_key_value_heads=1),
}
VARIANTS = {
    "llama_default_epsilon": {k: v for k, v in make_config().items() if k != "rms_norm_eps"},
    "mistral_no_window": make_config("mistral", sliding_window=None),
    "ministral": make_config(
        "ministral", head_dim=24, sliding_window=9, layer_types=[SLIDING, FULL, SLIDING]
    ),
    "qwen2_window_off": make_config("qwen2", sliding_window=21, max_window_layers=0),
    "qwen3_layer_types": make_config(
        "qwen3",
        head_dim=72,
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=16,
        layer_types=[SLIDING, SLIDING, FULL],
    ),
}
ROPES = {
    "default": ("default", {}),
    "linear": ("linear", {"factor": 2.5}),
    "llama3": ("llama3", LLAMA3),
    "yarn": ("yarn", YARN),
    "yarn_tuned": ("yarn", YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}),
    "yarn_mscale": ("yarn", YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}),
    "yarn_attention_factor": ("yarn", YARN | {"attention_factor": 1.3}),
}


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_fp32_matches_transformers(tmp_path, name):
    write_checkpoint(tmp_path, (FAMILIES | VARIANTS)[name])
    assert_matches_in_fp32(run_tiny(tmp_path, "cpu", "float32"), load_reference(tmp_path))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_16_bit_error_is_at_most_twice_transformers(tmp_path, device, name, dtype):
    write_checkpoint(tmp_path, FAMILIES[name])
    runs = run_tiny(tmp_path, device, dtype)
    assert_at_most_twice_the_error(runs, load_reference(tmp_path), load_reference(tmp_path, dtype))


def test_reported_logprobs_match_transformers(tmp_path):
    write_checkpoint(tmp_path, FAMILIES["llama"])
    [prompt] = random_prompts(40)
    params = SamplingParams(max_tokens=8, seed=1, temperature=1, logprobs=0, prompt_logprobs=0)
    with open_llm(tmp_path, "cpu", "float32", skip_tokenizer_init=True) as llm:
        choice = llm.generate(prompt, params, use_tqdm=False).outputs[0]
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
        runs = run_tiny(tmp_path, "cpu", "float32", lengths=[1100])
        assert_matches_in_fp32(runs, load_reference(tmp_path))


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
    assert_matches_in_fp32(run_tiny(tmp_path, "cpu", "float32"), load_reference(tmp_path))


@pytest.mark.parametrize(
    ("setting", "stored"),
    [({"torch_dtype": "bfloat16"}, "bfloat16"), ({"dtype": "float16"}, "float16"), ({}, "float16")],
)
def test_shards_of_16_bit_weights(tmp_path, setting, stored):
    config = FAMILIES["qwen2"] | setting
    tensors = {name: t.to(getattr(torch, stored)) for name, t in make_tensors(config).items()}
    write_checkpoint(tmp_path, config, tensors, shards=3)
    assert_matches_in_fp32(run_tiny(tmp_path, "cpu", "float32"), load_reference(tmp_path))
    with open_llm(tmp_path, "cpu", "auto", skip_tokenizer_init=True) as llm:
        assert llm.info["dtype"] == stored


def test_a_checkpoint_saved_by_transformers(tmp_path):
    model = load_reference(write_checkpoint(tmp_path / "made", VARIANTS["qwen3_layer_types"]))
    model.save_pretrained(tmp_path / "saved", max_shard_size="1MB")
    assert_matches_in_fp32(run_tiny(tmp_path / "saved", "cpu", "float32"), model)


def test_overrides_and_window_limits_change_the_model(tmp_path):
    write_checkpoint(tmp_path, make_config("ministral", head_dim=24, sliding_window=50))
    overrides = {"num_hidden_layers": 2, "rope_theta": 300.0}
    runs = run_tiny(
        tmp_path,
        "cpu",
        "float32",
        model_kwargs=overrides | {"sliding_window": None},
        kv_cache_config={"max_attention_window": [11, 4096]},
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
    assert run_tiny(tmp_path, "cpu", "float32", lengths=[3])
    for name in ("mlp.up_proj.bias", "self_attn.q_norm.weight"):
        write_checkpoint(tmp_path, config, make_tensors(config) | {layer + name: torch.ones(8)})
        with pytest.raises(CheckpointError, match=f"{name}, which the config's layers"):
            run_tiny(tmp_path, "cpu", "float32")


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_end_their_own_request(tmp_path, device, temperature):
    tensors = make_tensors(make_config())
    tensors["model.embed_tokens.weight"][9, 0] = torch.nan
    write_checkpoint(tmp_path, make_config(), tensors)
    params = SamplingParams(max_tokens=4, temperature=temperature, bad_token_ids=[9])
    with open_llm(tmp_path, device, "bfloat16", skip_tokenizer_init=True) as llm:
        spoiled, sound = (llm.generate_async([7] * 40 + [end], params) for end in (9, 8))
        with pytest.raises(RequestError, match="logits hold NaN"):
            spoiled.result(60)
        assert sound.result(60).outputs[0].length == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_scaling": {"rope_type": "longrope"}}, 'rope_type is "longrope".*supported'),
        ({"architectures": ["BertModel"]}, "BertModel.*supported"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
        ({"num_hidden_layers": 2}, r"holds model\.layers\.2\..*correct num_hidden_layers"),
        ({"intermediate_size": 200}, r"gate_proj.weight has shape \[208, 144\].*\[200, 144\]"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq.*not supported"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, settings, message):
    config = make_config(tie_word_embeddings=True)
    write_checkpoint(tmp_path, config | settings, make_tensors(config))
    with pytest.raises(CheckpointError, match=message):
        open_llm(tmp_path, "cpu", "auto", skip_tokenizer_init=True)


def test_a_truncated_shard_is_refused(tmp_path):
    shard = write_checkpoint(tmp_path, make_config(), shards=2) / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"model-1\.safetensors is truncated"):
        open_llm(tmp_path, "cpu", "auto", skip_tokenizer_init=True)


def test_a_model_too_large_for_memory_is_refused(tmp_path, device):
    config = make_config(hidden_size=49152, intermediate_size=200000, num_hidden_layers=1000)
    write_checkpoint(tmp_path, config | {"head_dim": 128}, tensors={})
    with pytest.raises(OutOfMemoryError, match=r"weights need [\d.]+ TiB, and .* free"):
        open_llm(tmp_path, device, "auto", skip_tokenizer_init=True, load_format="dummy")
