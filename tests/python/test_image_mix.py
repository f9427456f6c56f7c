"""Real towers among the other features: each reply has the bits of its cold run alone.

The C++ mix test has more features and rounds, with a stand-in for the tower.
"""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import tiny
from conftest import open_tiny
from image_models import FAMILIES, photo, tokenizer
from test_deterministic import bits
from tokenmill.executor import PromptAdapterRequest
from tokenmill.llmapi import LoRARequest, NGramDecodingConfig
from tower_models import TOWERS

# Widths that FP8 and 4-bit kernels take.
TEXT = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
TEXT |= {"num_key_value_heads": 2, "vocab_size": tiny.VOCAB}
SECTIONS = {"rope_scaling": {"rope_type": "default", "mrope_section": [12, 10, 10]}}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
FP8 = {"quantization": "fp8", "kv_cache_config": {"dtype": "fp8"}}
CLIP = "vision_tower.encoder.layers.0.self_attn.q_proj", 48
QWEN = "model.visual.blocks.0.attn.qkv", 144
# The family, a module of its tower with its outputs, changes to its text, and arguments of `LLM`.
ROUNDS = {
    "deepstack-fp8-pp2": ("qwen3_vl", QWEN, SECTIONS, FP8 | {"pipeline_parallel_size": 2}),
    "windows-awq": ("qwen2_5_vl", QWEN, SECTIONS | AWQ, {}),
    "class-token-tp2": ("llava", CLIP, {}, {"tensor_parallel_size": 2}),
    "bidirectional": ("gemma3", CLIP, {}, {"max_seq_len": 128}),
    "recurrent": ("qwen3_5", QWEN, {}, {}),
}


def write_dummy(folder, name, changes):
    _, tokens, _, settings = FAMILIES[name]
    config = TOWERS[name] | {"text_config": TOWERS[name]["text_config"] | TEXT | changes}
    config |= {f"{key}_token_id": tokenizer().token_to_id(one) for key, one in tokens.items()}
    tiny.write_model(folder, tokenizer())
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def make_adapter(number, random, *modules):
    tensors = {}
    for module, inputs, outputs in [("model.layers.0.mlp.down_proj", 256, 128), *modules]:
        tensors[f"base_model.model.{module}.lora_A.weight"] = random.normal(0, 0.1, (4, inputs))
        tensors[f"base_model.model.{module}.lora_B.weight"] = random.normal(0, 0.1, (outputs, 4))
    return LoRARequest("", number, tensors=tensors, config={"r": 4, "lora_alpha": 4})


def make_requests(name, tower_module, folder, random):
    """Few images and texts, so that prompts often differ only in an image or an adapter."""
    placeholder = FAMILIES[name][0]
    media = [("image", photo(*size, seed)) for seed, size in enumerate([(30, 24)] * 2 + [(9, 40)])]
    if name.startswith("qwen"):
        media.append(("video", [photo(18, 12, seed) for seed in range(5)]))
    module, outputs = tower_module
    adapters = [None, make_adapter(1, random), make_adapter(2, random, (module, 48, outputs))]
    rows = random.normal(size=(5, 128)).astype(np.float32)
    save_file({"prompt_embeddings": rows}, folder / "adapter_model.safetensors")
    table = PromptAdapterRequest("", 1, str(folder))
    length = 64 if name == "gemma3" else 20  # Behind its windows, it frees pages.
    requests = []
    for at in range(12):
        text, data = "red " * (at % 2 * 9), {}
        for modality, one in (media[index] for index in random.integers(len(media), size=at % 4)):
            text += placeholder.replace("image_pad", f"{modality}_pad") + "?"
            data.setdefault(modality, []).append(one)
        params = tiny.exactly(length, temperature=at % 2, seed=at, logprobs=2)
        options = {
            "lora_request": adapters[at % 3],
            "prompt_adapter_request": (None, table)[at % 5 == 1],
        }
        requests.append(({"prompt": text + "Why?", "multi_modal_data": data}, params, options))
    return requests


@pytest.mark.parametrize("round_name", ROUNDS)
def test_a_reply_about_images_has_the_same_bits_in_any_company(tmp_path, round_name, device):
    name, tower_module, changes, arguments = ROUNDS[round_name]
    write_dummy(tmp_path, name, changes)
    requests = make_requests(name, tower_module, tmp_path, np.random.default_rng(len(round_name)))
    common = {"deterministic": True, "max_image_tokens": 36, "max_seq_len": 224} | arguments
    if device == "cuda" and any(key.endswith("parallel_size") for key in arguments):
        common["gpus_per_node"] = 1

    def open_llm(cache, **more):
        cache |= arguments.get("kv_cache_config", {})
        return open_tiny(tmp_path, device, **common | more | {"kv_cache_config": cache})

    one_stage = {"pipeline_parallel_size": 1} if device == "cpu" else {}  # It starts sooner.
    with open_llm({"enable_block_reuse": False}, **one_stage) as llm:
        alone = [
            bits(llm.generate(prompt, params, False, **own)) for prompt, params, own in requests
        ]
    assert len(set(map(str, alone))) == len(alone)

    tight = {"max_num_tokens": 23, "max_batch_size": 6}
    tight["scheduler_config"] = {"capacity_scheduler_policy": "MAX_UTILIZATION"}
    tight["speculative_config"] = NGramDecodingConfig(max_draft_len=3, draft_len_schedule={6: 3})
    with open_llm({"max_tokens": common["max_seq_len"] + 32}, **tight) as llm:
        prompts, params, options = zip(*requests * 2, strict=True)
        options = {key: [one[key] for one in options] for key in options[0]}
        outputs = llm.generate(prompts, list(params), False, **options)
        assert list(map(bits, outputs)) == alone * 2
        counts = llm._dispatcher.engine.statistics()
        prompt, params, own = requests[3]
        again = [llm.generate(prompt, params, False, **own) for _ in range(2)][1]
    assert (bits(again), again.cached_tokens > 16) == (alone[3], True)
    assert min(counts["accepted_drafts"], counts["tower_runs"]) > 0
    # With several kinds of state, what fits in the pool depends on the device's types.
    assert counts["preemptions"] > 0 or (device == "cuda" and name in ("gemma3", "qwen3_5"))
