"""What the families that differ from Llama in norms and layouts need besides test_reference.py."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from catalogue import CATALOGUE
from checkpoints import write_checkpoint
from conftest import hub_model
from families import FAMILIES, VARIANTS
from peft_adapters import load_adapted, run_together, write_adapter
from reference import (
    assert_close_in_16_bits,
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
)
from tokenmill.errors import CheckpointError


def save_model(folder, name):
    """With the config as transformers saves it."""
    model = load_reference(write_checkpoint(folder / "made", (FAMILIES | VARIANTS)[name]))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text", "stablelm"])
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
    with open_llm(tmp_path, kv_cache_config={"dtype": "fp8"}) as llm:
        [run] = generate(llm, prompts, max_tokens=1)
    expected = model(torch.tensor(prompts)).logits[0].log_softmax(-1)
    assert (run.logprobs - expected).square().mean().sqrt() < 0.1


def test_gemma_3_takes_overrides_and_the_outer_end_tokens(tmp_path):
    save_model(tmp_path, "gemma3")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token_id": [1, 106]}))
    (tmp_path / "generation_config.json").unlink()
    plain = {"rope_scaling": None}
    with open_llm(tmp_path, "cpu", "auto", model_kwargs=plain) as llm:
        assert 106 in llm.info["end_tokens"]
        runs = generate(llm, random_prompts(40))
    config = AutoConfig.from_pretrained(tmp_path)
    ropes = config.text_config.rope_parameters
    ropes["full_attention"] = {"rope_type": "default", "rope_theta": 3e4}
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
        open_llm(tmp_path, model_kwargs={key: value})


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_an_adapter_on_two_ranks_matches_peft(tmp_path, name):
    targets = r".*(\.h|language_model)\..*(c_attn|c_fc|_proj)"
    base = write_checkpoint(tmp_path / "base", (FAMILIES | VARIANTS)[name])
    options = {"r": 4, "target_modules": targets, "fan_in_fan_out": name == "gpt2"}
    adapter = write_adapter(base, tmp_path / "adapter", **options)
    [runs] = run_together(base, [adapter], tensor_parallel_size=2)
    assert_matches_in_fp32(runs, load_adapted(base, adapter))


@pytest.mark.parametrize(
    ("name", "root", "mask"),
    [
        ("opt_350m", "model.", None),
        ("gptj", "", "transformer.h.0.attn.bias"),
        ("gpt_neo", "", "transformer.h.0.attn.attention.bias"),
    ],
)
def test_old_checkpoints_load_as_they_were_published(tmp_path, name, root, mask):
    """Pickled, with a tied head and the causal mask, or without the model's root."""
    model = load_reference(write_checkpoint(tmp_path, CATALOGUE[name]))
    tensors = {key.removeprefix(root): it for key, it in model.state_dict().items()}
    if mask:
        tensors[mask] = torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril()
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_matches_in_fp32(run_tiny(tmp_path, lengths=[30]), model)


def test_the_published_gpt2_matches_transformers(device):
    folder, text = hub_model("openai-community/gpt2"), "The capital of France is"
    prompt = AutoTokenizer.from_pretrained(folder).encode(text)
    with open_llm(folder, device, "auto", max_seq_len=None) as llm:
        assert (llm.tokenizer.encode(text), llm.info["max_seq_len"]) == (prompt, 1024)
        runs = generate(llm, [prompt])
    if device == "cpu":
        assert_matches_in_fp32(runs, load_reference(folder))
    else:
        assert_close_in_16_bits(runs, folder)
