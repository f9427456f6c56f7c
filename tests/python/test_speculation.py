"""Speculative decoding in `LLM` and in the server. On the CPU it changes no bit of an answer."""

import json

import numpy as np
import pytest

import tiny
from families import FAMILIES
from serving import Served
from tiny import VOCAB, exactly, prompt_of
from tokenmill import SamplingParams
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import (
    DraftTargetDecodingConfig,
    NGramDecodingConfig,
    RequestError,
    SADecodingConfig,
    UserProvidedDecodingConfig,
)

PROMPT = prompt_of(20)


class Drafter:
    def __init__(self, guess):
        self.guess = guess

    def prepare_draft_tokens(self, scheduled_requests, resource_manager):
        for request in scheduled_requests.generation_requests:
            request.py_draft_tokens = self.guess(request.get_tokens(0))


def provided(guess, length=5):
    return UserProvidedDecodingConfig(drafter=Drafter(guess), draft_len_schedule={64: length})


def drafts_of(result):
    metrics = result.outputs[0].request_perf_metrics.speculative_decoding
    return metrics.total_accepted_draft_tokens, metrics.total_draft_tokens


def test_a_repeated_request_is_drafted_from_the_pool_and_counted(make_llm, device):
    config = NGramDecodingConfig(max_draft_len=4, max_concurrency=1, max_matching_ngram_size=8)
    llm = make_llm(device, speculative_config=config, enable_iter_perf_stats=True)
    params = exactly(41, temperature=1, seed=1, return_perf_metrics=True)
    first = llm.generate(PROMPT, params)
    assert llm.generate(PROMPT, params, cache_salt="another").avg_decoded_tokens_per_iter < 1.2
    llm.get_stats()
    again = llm.generate(PROMPT, params)
    steps = [step["specDecodingStats"] for step in llm.get_stats()]
    counts = [sum(step[key] for step in steps) for key in ("numAcceptedTokens", "numDraftTokens")]
    assert tuple(counts) == drafts_of(again)
    assert max(step["acceptanceLength"] for step in steps) == 5
    if device == "cpu":
        assert again.outputs == first.outputs
        assert drafts_of(again) == (32, 32)
        assert again.avg_decoded_tokens_per_iter == 41 / 9
    pair = llm.generate([PROMPT] * 2, params, cache_salt=["a", "b"])
    assert set(map(drafts_of, pair)) == {(0, 0)}


def test_the_default_length_falls_with_useless_drafts_and_returns(make_llm, cpu_llm):
    right = PROMPT + cpu_llm.generate(PROMPT, exactly(300)).outputs[0].token_ids
    drafter = Drafter(lambda tokens: [(token + 1) % VOCAB for token in right[len(tokens) :][:3]])
    llm = make_llm(
        speculative_config=UserProvidedDecodingConfig(drafter=drafter), return_perf_metrics=True
    )
    accepted, drafted = drafts_of(llm.generate(PROMPT, exactly(300)))
    assert accepted == 0 < drafted < 100
    drafter.guess = lambda tokens: right[len(tokens) :]
    assert llm.generate(PROMPT, exactly(300)).avg_decoded_tokens_per_iter > 2.5


def test_a_stop_inside_accepted_drafts_ends_the_reply_there(make_llm, cpu_llm):
    settings = {"temperature": 1, "seed": 2, "logprobs": 2}
    plain = cpu_llm.generate(PROMPT, exactly(12, **settings)).outputs[0].token_ids
    llm = make_llm(speculative_config=provided(lambda tokens: (PROMPT + plain)[len(tokens) :], 6))
    for stop, length, reason in [(2, 3, "stop"), (5, 5, "length")]:
        params = SamplingParams(
            max_tokens=5, stop_token_ids=[plain[stop]], include_stop_str_in_output=True, **settings
        )
        result = llm.generate(PROMPT, params)
        assert (result.outputs[0].length, result.outputs[0].finish_reason) == (length, reason)
        assert result.avg_decoded_tokens_per_iter == length / 2
        assert result.outputs == cpu_llm.generate(PROMPT, params).outputs


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_next"])
def test_a_hybrid_accepts_two_then_has_no_drafts_then_rejects_all(make_llm, tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES[family]))
    prompt, params = list(range(5, 25)), exactly(12, return_generation_logits=True)
    plain = make_llm(folder=tmp_path).generate(prompt, params).outputs[0]
    right, wrong = plain.token_ids, [token ^ 1 for token in plain.token_ids]
    script = {1: right[1:3] + wrong[3:5], 5: wrong[5:9]}
    config = provided(lambda tokens: script.get(len(tokens) - len(prompt), []))
    llm = make_llm(folder=tmp_path, speculative_config=config, return_perf_metrics=True)
    result = llm.generate(prompt, params)
    assert drafts_of(result) == (2, 8)
    assert np.array_equal(result.outputs[0].generation_logits, plain.generation_logits)


def test_a_drafter_that_fails_harms_only_its_requests(make_llm):
    def guess(tokens):
        return {5: lambda: [VOCAB], 6: lambda: "text", 7: lambda: [2**70], 8: lambda: [1 / 0]}.get(
            tokens[0], list
        )()

    llm = make_llm(speculative_config=provided(guess))
    futures = [llm.generate_async([token], exactly(9)) for token in (5, 6, 7, 9)]
    for future in futures[:3]:
        with pytest.raises(RequestError, match="the drafter failed: it gave token id"):
            future.result()
    assert futures[3].result().outputs[0].length == 9
    with pytest.raises(RequestError, match="the drafter failed: ZeroDivisionError") as raised:
        llm.generate([8], exactly(9))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_the_server_streams_the_same_text_and_counts_drafts(make_llm, cpu_llm):
    config = SADecodingConfig(max_concurrency=4, enable_global_pool=True)
    with Served(make_llm(speculative_config=config)) as served:
        fields = {"max_tokens": 30, "seed": 4, "extra_body": {"ignore_eos": True}}
        whole = served.complete(**fields).choices[0].text
        stream = served.complete(stream=True, **fields)
        assert "".join(part.choices[0].text for part in stream) == whole
        assert 15 < served.metric("accepted_drafts_total") <= served.metric("drafted_tokens_total")
        assert served.metric("draft_checks_total") >= 7


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (None, {"max_draft_len": 2}, "decoding_type must be one of NGram, SA, Eagle3"),
        ("NGram", {"max_draft_len": 16}, "max_draft_len .* most 15"),
        ("NGram", {"speculative_model": "."}, "takes no speculative_model"),
        ("NGram", {"relaxed_topk": 2}, "no setting 'relaxed_topk'"),
        ("SA", {"max_matching_ngram_size": 0}, "-1 or at least 1"),
        ("SA", {"draft_len_schedule": {"4": 2}}, "must map batch"),
        ("SA", {"draft_len_schedule": {4: 3}, "max_draft_len": 2}, "lengths from 0 to 2"),
        ("SA", {"draft_len_schedule": {4: 3}, "max_concurrency": 2}, "not both"),
        ("Eagle", {}, "needs a speculative_model"),
        ("MTP", {"max_draft_len": 2, "num_nextn_predict_layers": 3}, "name for max_draft_len"),
        ("MTP", {"relaxed_topk": 2}, "need use_relaxed_acceptance"),
        ("MTP", {"relaxed_delta": 1.5}, "relaxed_delta .* most 1"),
        ("User_Provided", {"drafter": len}, "prepare_draft_tokens"),
    ],
)
def test_a_bad_config_is_refused_by_name(make_llm, kind, settings, message):
    with pytest.raises(ValueError, match=message):
        make_llm(speculative_config={"decoding_type": kind} | settings)


def test_a_drafter_that_does_not_fit_the_model_is_refused(make_llm, tmp_path):
    with pytest.raises(CheckpointError, match=r"MTP needs .* this is a LlamaForCausalLM"):
        make_llm(speculative_config={"decoding_type": "MTP"})
    other = tiny.write_model(tmp_path, config={"vocab_size": 400})
    with pytest.raises(CheckpointError, match="vocab_size of 400, and the model it drafts for 333"):
        make_llm(speculative_config=DraftTargetDecodingConfig(speculative_model=other))
