"""Real weights: SmolLM2-135M-Instruct against transformers."""

import math
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from reference import (
    assert_at_most_twice_the_error,
    generate,
    load_reference,
    open_llm,
    teacher_forced,
)
from tokenmill import SamplingParams

QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string."]


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return AutoTokenizer.from_pretrained(smollm2)


@pytest.fixture(scope="module")
def prompts(tokenizer):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


@pytest.fixture(scope="module")
def exact(smollm2):
    return load_reference(smollm2)


def test_greedy_tokens_equal_transformers_in_fp32(smollm2, prompts, exact):
    with open_llm(smollm2, "cpu", "float32") as llm:
        runs = generate(llm, prompts, max_tokens=24)
    for run in runs:
        # If each token is the likeliest after those before it, they are the greedy tokens.
        expected = teacher_forced(exact, [run])
        assert run.generated == expected[len(run.prompt) - 1 :].argmax(-1).tolist()
        assert (run.logprobs - expected).abs().max().item() < 1e-3


def test_bf16_error_is_at_most_twice_transformers(smollm2, device, prompts, exact):
    with open_llm(smollm2, device, "bfloat16") as llm:
        if device == "cuda":
            assert llm.info["graphs"]
            assert llm.info["steps_in_flight"] == 2
        runs = generate(llm, prompts, max_tokens=16)
    assert_at_most_twice_the_error(runs, exact, load_reference(smollm2, "bfloat16"))


def test_fp8_perplexity_is_within_3_percent_of_bf16(smollm2, device, tokenizer):
    if device == "cpu":
        pytest.skip("the CPU does not multiply in FP8")
    tokens = tokenizer.encode((Path(__file__).parent / "public_domain.txt").read_text("utf-8"))

    def perplexity(**arguments):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        with open_llm(smollm2, device, "bfloat16", max_num_tokens=512, **arguments) as llm:
            entries = llm.generate(tokens, params, use_tqdm=False).outputs[0].prompt_logprobs
        scores = [entry[token].logprob for entry, token in zip(entries, tokens[1:], strict=False)]
        return math.exp(-sum(scores) / (len(tokens) - 1))

    wide = perplexity()
    fp8 = perplexity(quantization="fp8", kv_cache_config={"dtype": "fp8"})
    print(f"perplexity of {len(tokens)} tokens: BF16 {wide:.3f}, FP8 {fp8:.3f}")
    assert fp8 != wide
    assert fp8 == pytest.approx(wide, rel=0.03)
