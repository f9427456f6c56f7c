"""Relaxed acceptance of MTP's drafts, the one kind of speculation that changes an answer."""

import numpy as np
import pytest

import tiny
from tiny import THINK, exactly, prompt_of
from tokenmill.llmapi import MTPDecodingConfig

CLOSE = THINK + 1
TOP_K = 120  # A random module's drafts are no better than chance.
WITH_MTP = {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"]} | {
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


@pytest.fixture
def open_relaxed(make_llm, tmp_path):
    folder = tiny.write_model(tmp_path, config=WITH_MTP)

    def open_with(device="cpu", arguments=None, **settings):
        config = MTPDecodingConfig(
            use_relaxed_acceptance_for_thinking=True, draft_len_schedule={64: 3}, **settings
        )
        return make_llm(device, folder, speculative_config=config, **(arguments or {}))

    return open_with


def test_only_thinking_keeps_drafts_that_are_not_the_likeliest(open_relaxed, device):
    llm = open_relaxed(device, relaxed_topk=TOP_K, relaxed_delta=1)
    prompts = [[*marks, *prompt_of(9)] for marks in ([], [THINK], [THINK, 9, CLOSE])]
    params = exactly(40, return_generation_logits=True, logprobs=0)
    ranks = {True: [], False: []}
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        output = result.outputs[0]
        tokens = list(prompt)
        for token, logits, scores in zip(
            output.token_ids, np.asarray(output.generation_logits), output.logprobs, strict=True
        ):
            marks = [CLOSE, *(one for one in tokens if one in (THINK, CLOSE))]
            assert scores[token].rank == 1 + (logits > logits[token]).sum()
            ranks[marks[-1] == THINK].append(scores[token].rank)
            tokens.append(token)
    assert set(ranks[False]) == {1}
    assert 1 < max(ranks[True]) <= TOP_K


def test_the_marks_can_be_given_and_the_cache_holds_the_tokens_that_were_kept(open_relaxed):
    marks = {"begin_thinking_phase_token": 20, "end_thinking_phase_token": 21}
    llm = open_relaxed(relaxed_topk=TOP_K, relaxed_delta=1, **marks)
    prompt = [20, *prompt_of(9)]
    relaxed = llm.generate(prompt, exactly(30, return_generation_logits=True)).outputs[0]
    assert relaxed.token_ids != np.asarray(relaxed.generation_logits).argmax(1).tolist()
    whole = prompt + relaxed.token_ids[:-1]
    forced = llm.generate(whole, exactly(1, return_context_logits=True), False, cache_salt="cold")
    assert np.array_equal(forced.context_logits[len(prompt) - 1 :], relaxed.generation_logits)


def test_deterministic_is_refused_since_the_batch_decides_the_drafts(open_relaxed):
    with pytest.raises(ValueError, match="deterministic cannot go with relaxed acceptance"):
        open_relaxed(arguments={"deterministic": True})


def test_marks_that_the_model_lacks_are_refused(open_relaxed):
    with pytest.raises(ValueError, match="a <think> token, or begin_thinking_phase_token"):
        open_relaxed(arguments={"skip_tokenizer_init": True})
    with pytest.raises(ValueError, match="tokens 3 and 333 around thinking"):
        open_relaxed(end_thinking_phase_token=333)
