"""Real weights: SmolLM2-135M-Instruct against transformers."""

import itertools
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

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
    with open_llm(smollm2) as llm:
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
    # Over a thousand tokens the rounding's luck alone moves the ratio by a percent.
    here = Path(__file__).parent
    texts = {"literature": (here / "public_domain.txt").read_text("utf-8")}
    prose = {"licence": (here.parents[1] / "LICENSE").read_text("utf-8")}
    prose |= {name: topics[name] for name in ("compound", "import", "specialnames", "types")}
    texts |= {name: " ".join(text.split()[:1536]) for name, text in prose.items()}
    prompts = [tokenizer.encode(text)[:1536] for text in texts.values()]

    def losses(**arguments):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        with open_llm(smollm2, device, "bfloat16", max_num_tokens=512, **arguments) as llm:
            results = [llm.generate(prompt, params) for prompt in prompts]
        return [
            [
                -result.outputs[0].prompt_logprobs[i][token].logprob
                for i, token in enumerate(ids[1:])
            ]
            for result, ids in zip(results, prompts, strict=True)
        ]

    def perplexity(*parts):
        return math.exp(statistics.mean(itertools.chain(*parts)))

    both = losses(), losses(quantization="fp8", kv_cache_config={"dtype": "fp8"})
    for name, wide, fp8 in zip(texts, *both, strict=True):
        print(f"{name}, {len(wide)} tokens: BF16 {perplexity(wide):.3f}, FP8 {perplexity(fp8):.3f}")
    wide, fp8 = (perplexity(*parts) for parts in both)
    print(f"all: BF16 {wide:.3f}, FP8 {fp8:.3f}")
    assert fp8 != wide
    assert fp8 == pytest.approx(wide, rel=0.03)
