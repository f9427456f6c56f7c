"""`deterministic=True` at real widths, where the size of a step decides which kernels run.

The mix test has every pair of features, but only on a tiny model.
"""

import numpy as np
import pytest

from tokenmill import LLM, SamplingParams
from tokenmill._bench.presets import CONFIGS, preset_folder
from tokenmill.llmapi import LoRARequest, NGramDecodingConfig

VOCAB = 4099
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
NEMOTRON = {"num_hidden_layers": 3, "hybrid_override_pattern": "M-*"}
# The preset, changes to its config, and more arguments of `LLM`.
MODELS = {
    "dense": ("llama-3.1-8b", {}, {}),
    "dense-fp8": ("llama-3.1-8b-fp8", {}, {}),
    "dense-fp8-float16": ("llama-3.1-8b-fp8", {}, {"dtype": "float16"}),
    "wide-head": ("llama-3.2-1b", {"vocab_size": 4 * VOCAB}, {}),
    "dense-row-scales": ("qwen2.5-7b", {}, {"quantization": "fp8"}),
    "window": ("llama-3.2-1b", {}, {"kv_cache_config": {"max_attention_window": [150]}}),
    "experts": ("qwen3-30b-a3b", {}, {}),
    "experts-fp8": ("qwen3-30b-a3b-fp8", {}, {}),
    "experts-block-scales": ("qwen3-30b-a3b", {"quantization_config": BLOCKS}, {}),
    "awq": ("qwen3-32b-awq", {}, {}),
    "experts-mxfp4": ("gpt-oss-20b", {}, {}),
    "latent": ("deepseek-v2-lite", {}, {}),
    "mamba": ("nemotron-nano-9b-v2", NEMOTRON, {}),
    "delta-16-bit-state": (
        "qwen3.5-27b",
        {"full_attention_interval": 2},
        {"kv_cache_config": {"mamba_ssm_cache_dtype": "bfloat16"}},
    ),
}


def adapter_for(preset, vocab, random):
    hidden = CONFIGS[preset.removesuffix("-fp8")]["hidden_size"]
    embedding = "backbone.embeddings" if "nemotron" in preset else "model.embed_tokens"
    tensors = {
        f"base_model.model.{embedding}.lora_embedding_A": random.normal(0, 0.1, (8, vocab)),
        f"base_model.model.{embedding}.lora_embedding_B": random.normal(0, 0.1, (hidden, 8)),
        "base_model.model.lm_head.lora_A.weight": random.normal(0, 0.02, (8, hidden)),
        "base_model.model.lm_head.lora_B.weight": random.normal(0, 0.1, (vocab, 8)),
    }
    return LoRARequest("", 1, tensors=tensors, config={"r": 8, "lora_alpha": 8})


def bits(result):
    output = result.outputs[0]
    return [
        (token, {top: entry.logprob for top, entry in entries.items()})
        for token, entries in zip(output.token_ids, output.logprobs, strict=True)
    ]


@pytest.mark.parametrize("name", MODELS)
def test_a_reply_has_the_same_bits_in_any_company(device, name):
    if device == "cpu":
        pytest.skip("real widths are too slow for the CPU, whose kernels do not depend on them")
    preset, changes, arguments = MODELS[name]
    random = np.random.default_rng(0)
    prompts = [random.integers(VOCAB, size=length).tolist() for length in (700, 90, 5)]
    adapters = [None, adapter_for(preset, changes.get("vocab_size", VOCAB), random), None]
    params = SamplingParams(max_tokens=12, temperature=0.9, seed=3, logprobs=3, ignore_eos=True)

    def open_llm(folder, reuse, **more):
        cache = {"max_gpu_total_bytes": 3 << 30, "enable_block_reuse": reuse}
        config = {"num_hidden_layers": 2, "vocab_size": VOCAB, "eos_token_id": 2} | changes
        return LLM(
            folder,
            device=device,
            deterministic=True,
            load_format="dummy",
            model_kwargs=config,
            max_seq_len=1024,
            max_batch_size=320,
            **arguments | {"kv_cache_config": cache | arguments.get("kv_cache_config", {})},
            **more,
        )

    def among(llm, others):
        crowd = [random.integers(VOCAB, size=9).tolist() for _ in range(others)]
        results = llm.generate(crowd + prompts, params, False, [None] * others + adapters)
        return results[others:]

    with preset_folder(preset) as folder:
        with open_llm(folder, reuse=False, max_num_tokens=2048) as llm:
            alone = [
                bits(llm.generate(prompt, params, False, adapter))
                for prompt, adapter in zip(prompts, adapters, strict=True)
            ]
            for others in (1, 7, 63, 120, 130, 300):  # Of 133, five rest in turns.
                assert [bits(one) for one in among(llm, others)] == alone, f"among {others}"

        drafting = NGramDecodingConfig(max_draft_len=3, draft_len_schedule={320: 3})
        with open_llm(folder, reuse=True, max_num_tokens=53, speculative_config=drafting) as llm:
            assert [bits(one) for one in among(llm, 2)] == alone, "in small chunks"
            again = among(llm, 2)
            assert [bits(one) for one in again] == alone, "from the cache, with drafts"
            assert again[0].cached_tokens > 512
            assert again[0].avg_decoded_tokens_per_iter > 1
