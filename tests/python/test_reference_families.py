"""Families that are only a spec. Each is compared on a model that transformers saved."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from checkpoints import VOCAB, Tensors
from conftest import hub_model
from reference import (
    assert_at_most_twice_the_error,
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
)
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import LoRARequest

SIZES = {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 3, "vocab_size": VOCAB}
SIZES |= {"max_position_embeddings": 2048}
GQA = {"intermediate_size": 112, "num_key_value_heads": 2}
GEMMA = GQA | {"head_dim": 32, "sliding_window": 19, "sliding_window_pattern": 2}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "query_pre_attn_scalar": 20}
GEMMA |= {"rope_theta": 3e4, "rope_local_base_freq": 200.0}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
# Options are off their defaults.
CASES = {
    "gpt2": {
        "n_inner": 112,
        "activation_function": "gelu",
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gemma3_text": GEMMA | {"attention_bias": True, "final_logit_softcapping": 3.0},
    "gemma3": {"text_config": SIZES | GEMMA, "vision_config": TOWER},
    "stablelm": GQA | {"partial_rotary_factor": 0.5, "use_qkv_bias": True},
    "stablelm parallel": GQA | {"partial_rotary_factor": 0.5, "use_parallel_residual": True},
}
ONE_OF_EACH = ["gpt2", "gemma3_text", "stablelm parallel"]


def randomise(parameters):
    values = Tensors()
    for name, parameter in parameters:
        gain = parameter.ndim == 1 and name.endswith("weight")
        deviation = 0.3 if parameter.ndim == 1 else 0.1
        values.add(name, parameter.shape, parameter.mean().round().item() * gain, deviation)
        parameter.data.copy_(values[name])


def save_model(folder, name):
    settings = CASES[name] if "text_config" in CASES[name] else SIZES | CASES[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name.split()[0], **settings))
    randomise(model.named_parameters())
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("name", CASES)
def test_fp32_matches_transformers(tmp_path, name):
    model = save_model(tmp_path, name)
    assert_matches_in_fp32(run_tiny(tmp_path, "cpu", "float32"), model)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_bf16_error_is_at_most_twice_transformers(tmp_path, device, name):
    model = save_model(tmp_path, name)
    runs = run_tiny(tmp_path, device, "bfloat16")
    assert_at_most_twice_the_error(runs, model, load_reference(tmp_path, "bfloat16"))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_fp8_cache_gets_scales_that_fit_large_values(tmp_path, name):
    model = save_model(tmp_path, name)
    for module_name, module in model.named_modules():
        if module_name.endswith(("ln_1", "input_layernorm")):
            # Past what FP8 holds unscaled; the output projection undoes it.
            for parameter in module.parameters():
                parameter.data *= 1000
        elif module_name.endswith(("attn.c_proj", "o_proj")):
            module.weight.data /= 1000
        elif module_name.endswith("q_proj"):
            module.weight.data.zero_()
        elif module_name.endswith("c_attn"):
            module.weight.data[:, :96] = module.bias.data[:96] = 0
    model.save_pretrained(tmp_path)
    prompts = random_prompts(60)
    with open_llm(
        tmp_path, "cpu", "float32", skip_tokenizer_init=True, kv_cache_config={"dtype": "fp8"}
    ) as llm:
        [run] = generate(llm, prompts, max_tokens=1)
    expected = model(torch.tensor(prompts)).logits[0].log_softmax(-1)
    assert (run.logprobs - expected).square().mean().sqrt() < 0.1


def test_gemma_3_with_the_rope_keys_that_were_published(tmp_path):
    model = save_model(tmp_path, "gemma3_text")
    config = SIZES | CASES["gemma3_text"] | {"model_type": "gemma3_text"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches_in_fp32(run_tiny(tmp_path, "cpu", "float32"), model)


def test_gemma_3_takes_overrides_and_the_outer_end_tokens(tmp_path):
    save_model(tmp_path, "gemma3")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token_id": [1, 106]}))
    (tmp_path / "generation_config.json").unlink()
    plain = {"rope_scaling": None}
    with open_llm(tmp_path, "cpu", "auto", skip_tokenizer_init=True, model_kwargs=plain) as llm:
        assert 106 in llm.info["end_tokens"]
        runs = generate(llm, random_prompts(40))
    config = AutoConfig.from_pretrained(tmp_path)
    config.text_config.rope_parameters["full_attention"] = {
        "rope_type": "default",
        "rope_theta": 3e4,
    }
    assert_matches_in_fp32(runs, load_reference(tmp_path, config=config))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gpt2", "is_causal", False),
        ("gemma3_text", "rope_parameters", {"rope_theta": 500.0}),
        ("gemma3_text", "rope_scaling", {"rope_type": "longrope"}),
        ("gemma3_text", "sliding_window_pattern", 3),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
    ],
)
def test_what_would_not_take_effect_is_refused(tmp_path, name, key, value):
    save_model(tmp_path, name)
    with pytest.raises(CheckpointError, match=f"{key}|layer_types is"):
        run_tiny(tmp_path, "cpu", "auto", model_kwargs={key: value})


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_an_adapter_on_two_ranks_matches_peft(tmp_path, name):
    targets = r".*(\.h|language_model)\..*(c_attn|c_fc|_proj)"
    config = LoraConfig(r=4, target_modules=targets, fan_in_fan_out=name == "gpt2")
    model = get_peft_model(save_model(tmp_path, name), config).eval()
    randomise(item for item in model.named_parameters() if "lora_" in item[0])
    model.save_pretrained(tmp_path / "adapter")
    adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    with open_llm(
        tmp_path, "cpu", "float32", skip_tokenizer_init=True, tensor_parallel_size=2
    ) as llm:
        assert_matches_in_fp32(generate(llm, random_prompts(30), lora_request=adapter), model)


def test_the_published_gpt2_matches_transformers(device):
    folder, text = hub_model("openai-community/gpt2"), "The capital of France is"
    prompt, exact = AutoTokenizer.from_pretrained(folder).encode(text), load_reference(folder)
    with open_llm(folder, device, "auto", max_seq_len=None) as llm:
        assert (llm.tokenizer.encode(text), llm.info["max_seq_len"]) == (prompt, 1024)
        runs = generate(llm, [prompt])
    if device == "cpu":
        assert_matches_in_fp32(runs, exact)
    else:
        assert_at_most_twice_the_error(runs, exact, load_reference(folder, "bfloat16"))
