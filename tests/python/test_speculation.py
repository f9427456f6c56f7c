"""Speculative decoding in `LLM` and in the server. On the CPU it changes no bit of an answer."""

import json

import numpy as np
import pytest

import tiny
from hybrid_checkpoints import FAMILIES as HYBRIDS
from schemas import SCHEMAS
from serving import Served
from tiny import VOCAB, exactly, prompt_of
from tokenmill import LLM, SamplingParams
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import (
    DraftTargetDecodingConfig,
    GuidedDecodingParams,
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
    assert {
        drafts_of(one) for one in llm.generate([PROMPT] * 2, params, cache_salt=["a", "b"])
    } == {(0, 0)}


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


@pytest.mark.parametrize(("kind", "least"), [("SA", 50), ("Draft_Target", 1)])
def test_guided_replies_are_the_same_under_drafts(make_llm, cpu_llm, tiny_folder, kind, least):
    """The pool knows the second round. A random model drafts what the grammar mostly forbids."""
    own = {"enable_global_pool": True} if kind == "SA" else {"speculative_model_dir": tiny_folder}
    llm = make_llm(speculative_config={"decoding_type": kind, "draft_len_schedule": {64: 3}} | own)
    params = [
        SamplingParams(
            max_tokens=40,
            temperature=1,
            seed=seed,
            guided_decoding=GuidedDecodingParams(json=schema),
        )
        for seed, schema in enumerate(SCHEMAS)
    ]
    prompts = [prompt_of(6, seed) for seed in range(len(params))]
    expected = [result.outputs for result in cpu_llm.generate(prompts, params)]
    for _ in range(2):
        assert [result.outputs for result in llm.generate(prompts, params)] == expected
    totals = llm._dispatcher.engine.statistics()
    assert least <= totals["accepted_drafts"] < totals["drafted_tokens"]


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_next"])
def test_a_hybrid_accepts_two_then_has_no_drafts_then_rejects_all(make_llm, tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(HYBRIDS[family]))
    prompt, params = list(range(5, 25)), exactly(12, return_generation_logits=True)
    plain = make_llm(folder=tmp_path).generate(prompt, params, use_tqdm=False).outputs[0]
    right, wrong = plain.token_ids, [token ^ 1 for token in plain.token_ids]
    script = {1: right[1:3] + wrong[3:5], 5: wrong[5:9]}
    config = provided(lambda tokens: script.get(len(tokens) - len(prompt), []))
    llm = make_llm(folder=tmp_path, speculative_config=config, return_perf_metrics=True)
    result = llm.generate(prompt, params, use_tqdm=False)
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
        assert (
            "".join(part.choices[0].text for part in served.complete(stream=True, **fields))
            == whole
        )
        assert 15 < served.metric("accepted_drafts_total") <= served.metric("drafted_tokens_total")
        assert served.metric("draft_checks_total") >= 7


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"max_draft_len": 2}, ValueError, "decoding_type must be one of NGram, SA, Eagle3"),
        ("NGram", ValueError, "speculative_config must be"),
        ({"decoding_type": "NGram", "max_draft_len": 16}, ValueError, "max_draft_len .* most 15"),
        (
            {"decoding_type": "NGram", "speculative_model": "."},
            ValueError,
            "takes no speculative_m",
        ),
        ({"decoding_type": "NGram", "relaxed_topk": 2}, ValueError, "no setting 'relaxed_topk'"),
        ({"decoding_type": "SA", "max_matching_ngram_size": 0}, ValueError, "-1 or at least 1"),
        ({"decoding_type": "SA", "draft_len_schedule": {"4": 2}}, ValueError, "must map batch"),
        (
            {"decoding_type": "SA", "draft_len_schedule": {4: 3}, "max_draft_len": 2},
            ValueError,
            "lengths from 0 to 2",
        ),
        (
            {"decoding_type": "SA", "draft_len_schedule": {4: 3}, "max_concurrency": 2},
            ValueError,
            "not both",
        ),
        ({"decoding_type": "Eagle"}, ValueError, "needs a speculative_model"),
        (
            {"decoding_type": "Eagle3", "use_dynamic_tree": True},
            NotImplementedError,
            "dynamic_tree",
        ),
        ({"decoding_type": "MTP"}, CheckpointError, "MTP needs .* this is a LlamaForCausalLM"),
        (
            {"decoding_type": "MTP", "max_draft_len": 2, "num_nextn_predict_layers": 3},
            ValueError,
            "another name for max_draft_len",
        ),
        ({"decoding_type": "MTP", "relaxed_topk": 2}, ValueError, "need use_relaxed_acceptance"),
        ({"decoding_type": "MTP", "relaxed_delta": 1.5}, ValueError, "relaxed_delta .* most 1"),
        ({"decoding_type": "User_Provided", "drafter": len}, ValueError, "prepare_draft_tokens"),
    ],
)
def test_a_bad_config_is_refused_by_name(tiny_folder, config, error, message):
    with pytest.raises(error, match=message):
        LLM(tiny_folder, load_format="dummy", device="cpu", speculative_config=config)


def test_a_draft_model_needs_the_same_vocabulary(make_llm, tmp_path):
    other = tiny.write_model(tmp_path, config={"vocab_size": 400})
    with pytest.raises(CheckpointError, match="vocab_size of 400, and the model it drafts for 333"):
        make_llm(speculative_config=DraftTargetDecodingConfig(speculative_model=other))
