"""Each setting takes effect, and belongs to one choice of one request."""

import collections
import math

import numpy as np
import pytest

import tiny
from tiny import END_OF_TURN, END_THINK, EOS, THINK, VOCAB, exactly, fix_logits, prompt_of, say
from tokenmill import SamplingParams
from tokenmill.errors import CheckpointError, RequestError

PROMPT = prompt_of(20)
# Probabilities 0.5, 0.25, 0.15 and 0.1.
FOUR = fix_logits({10: math.log(0.5), 11: math.log(0.25), 12: math.log(0.15), 13: math.log(0.1)})


def ids(llm, params, prompt=PROMPT):
    return llm.generate(prompt, params).outputs[0].token_ids


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def first_distribution(llm, prompt=PROMPT, **settings):
    params = exactly(1, logprobs=4, logprobs_mode="processed", **settings)
    position = llm.generate(prompt, params).outputs[0].logprobs[0]
    return {token: math.exp(entry.logprob) for token, entry in position.items()}


@pytest.mark.parametrize(
    "settings",
    [{}, {"seed": 3}, {"temperature": 0, "top_k": 3}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
)
def test_what_means_greedy(llm, settings):
    assert set(ids(llm, exactly(24, logits_processor=FOUR, **settings))) == {10}


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [0.5, 0.25, 0.15, 0.1]),
        ({"temperature": 0.5}, [0.5**2, 0.25**2, 0.15**2, 0.1**2]),
        ({"top_k": 2}, [0.5, 0.25]),
        ({"top_p": 0.8}, [0.5, 0.25, 0.15]),
        ({"min_p": 0.4}, [0.5, 0.25]),
        ({"top_k": 3, "top_p": 0.8}, [0.5, 0.25]),  # top-p sees what top-k left, renormalised
    ],
)
def test_filters_against_a_hand_calculation(llm, settings, weights):
    expected = {10 + index: weight / sum(weights) for index, weight in enumerate(weights)}
    found = first_distribution(llm, logits_processor=FOUR, **settings)
    assert found == pytest.approx(expected, abs=1e-4)


def test_draws_follow_the_distribution(llm):
    params = exactly(50, n=20, temperature=1, seed=1, logits_processor=FOUR)
    outputs = llm.generate(PROMPT, params).outputs
    counts = collections.Counter(token for output in outputs for token in output.token_ids)
    expected = {10: 500, 11: 250, 12: 150, 13: 100}
    assert set(counts) == set(expected)
    chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items())
    assert chi_square < 16.3  # the 99.9th percentile for three degrees of freedom


@pytest.mark.parametrize(
    ("settings", "logits"),
    [
        ({"repetition_penalty": 2}, [1, -2, 0.5]),
        ({"presence_penalty": 0.5}, [1.5, -1.5, 0.5]),
        ({"frequency_penalty": 0.5}, [1, -1.5, 0.5]),
        ({"frequency_penalty": 0.5, "prompt_ignore_length": 2}, [1.5, -1, 0.5]),
        ({"repetition_penalty": 2, "prompt_ignore_length": 3}, [1, -2, 0.5]),
    ],
)
def test_penalties_see_the_prompt(llm, settings, logits):
    fixed = fix_logits({10: 2, 11: -1, 12: 0.5})
    found = first_distribution(llm, [10, 11, 10], logits_processor=fixed, temperature=1, **settings)
    expected = dict(zip((10, 11, 12), np.exp(log_softmax(logits)), strict=True))
    assert found == pytest.approx(expected, abs=1e-4)


def test_penalties_see_the_output(llm):
    fixed = fix_logits({10: 3, 11: 1.5})
    found = ids(llm, exactly(5, logits_processor=fixed, frequency_penalty=1), [7])
    assert found == [10, 10, 11, 10, 11]


def test_top_p_decays_to_its_floor(llm):
    settings = {"top_p_decay": 0.1, "top_p_min": 0.6, "seed": 2, "logits_processor": FOUR}
    assert set(ids(llm, exactly(40, **settings))[1:]) == {10, 11}


def test_bans(llm):
    settings = {"logits_processor": FOUR}
    assert ids(llm, exactly(2, bad_token_ids=[10, 11], **settings)) == [12, 12]
    assert ids(llm, exactly(5, no_repeat_ngram_size=2, **settings), [7]) == [10, 10, 11, 10, 12]
    red, apple = llm.tokenizer.encode("red apple", add_special_tokens=False)
    settings = {"logits_processor": fix_logits({apple: 2, red: 1})}
    assert ids(llm, exactly(2, bad="red apple", **settings), [red]) == [red, red]
    assert ids(llm, exactly(2, bad="red apple", **settings), [7]) == [apple, apple]


def test_min_tokens_holds_off_the_end(llm):
    params = SamplingParams(min_tokens=3, logits_processor=fix_logits({EOS: 2, 10: 1}))
    assert ids(llm, params) == [10, 10, 10, EOS]


def test_bias(llm):
    bias = np.zeros(VOCAB, np.float32)
    bias[77] = 1000
    assert ids(llm, exactly(3, embedding_bias=bias)) == [77] * 3
    with pytest.raises(ValueError, match=f"embedding_bias must be {VOCAB} numbers"):
        ids(llm, exactly(3, embedding_bias=bias[1:]))
    bias[0] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        ids(llm, exactly(3, embedding_bias=bias))


def test_the_thinking_budget_closes_the_block(llm):
    params = exactly(6, thinking_token_budget=3, logits_processor=FOUR)
    assert ids(llm, params, [7, THINK]) == [10, 10, 10, END_THINK, 10, 10]
    assert ids(llm, params, [THINK, 7, 7, 7, 7]) == [10, 10, 10, END_THINK, 10, 10]
    assert ids(llm, params, [THINK, END_THINK]) == ids(llm, params, [7]) == [10] * 6
    reopening = exactly(4, thinking_token_budget=3, logits_processor=fix_logits({THINK: 0}))
    assert ids(llm, reopening, [THINK]) == [THINK, THINK, THINK, END_THINK]


def test_processors_whose_work_would_be_lost_are_refused(make_llm):
    async def never_awaited(*arguments):
        pass

    llm = make_llm(batched_logits_processor=lambda ids, logits, *rest: [row * 0 for row in logits])
    with pytest.raises(RequestError, match="in place"):
        ids(llm, exactly(2, apply_batched_logits_processor=True))
    with pytest.raises(RequestError, match="async"):
        ids(llm, exactly(2, logits_processor=never_awaited))


def test_choices_that_answer_before_the_prompt_is_scored_get_all_its_logprobs(make_llm):
    llm = make_llm(scheduler_config={"context_chunking_policy": "FORCE_CHUNK"})
    prompt = list(range(5, 205))
    llm.generate(prompt)
    result = llm.generate(prompt, exactly(4, n=3, temperature=1, prompt_logprobs=0, stop="zzz"))
    assert [len(output.prompt_logprobs) for output in result.outputs] == [200] * 3


def test_a_stop_string_that_is_a_special_token_matches_it(llm):
    script = say([7], [10, END_OF_TURN, 11])
    [output] = llm.generate([7], exactly(3, stop="<|eot|>", logits_processor=script)).outputs
    assert (output.token_ids, output.finish_reason, output.stop_reason) == ([10], "stop", "<|eot|>")


def test_each_row_of_a_mixed_batch_draws_what_it_draws_alone(llm):
    kinds = [{"top_k": 2}, {"temperature": 1.5}, {"top_p": 0.1}, {}, {"min_p": 0.25}]
    params = [exactly(16, seed=5, logits_processor=FOUR, **kind) for kind in kinds]
    together = [result.outputs[0].token_ids for result in llm.generate([PROMPT] * 5, params)]
    assert together == [ids(llm, one) for one in params]
    assert len(set(map(tuple, together))) >= 3


@pytest.mark.parametrize("others", [1, 7, 63])
def test_other_requests_do_not_change_a_result(cpu_llm, others):
    params = exactly(6, temperature=1, seed=9, logprobs=2)
    alone = cpu_llm.generate(PROMPT, params, cache_salt="alone").outputs
    prompts = [prompt_of(3 + index % 9, index) for index in range(others)] + [PROMPT]
    assert cpu_llm.generate(prompts, params, cache_salt=f"among {others}")[-1].outputs == alone


def test_seeded_choices_differ_and_repeat_and_unseeded_ones_do_not_repeat(llm):
    def choices(**seed):
        params = exactly(32, n=4, temperature=1, logits_processor=FOUR, **seed)
        return [tuple(output.token_ids) for output in llm.generate(PROMPT, params).outputs]

    assert len(set(choices(seed=4))) == 4
    assert choices(seed=4) == choices(seed=4) != choices(seed=-4)
    assert choices() != choices()


@pytest.mark.parametrize("stop", [None, "&"])
def test_choices_end_on_their_own(llm, stop):
    ending = llm.tokenizer.encode("&", add_special_tokens=False)[0] if stop else EOS
    fixed = fix_logits({ending: 0, 50: 1, 51: 1})
    params = SamplingParams(
        max_tokens=200, n=8, temperature=1, seed=0, logits_processor=fixed, stop=stop
    )
    whole = llm.generate(PROMPT, params).outputs
    assert [output.index for output in whole] == list(range(8))
    assert {output.finish_reason for output in whole} == {"stop"}
    assert len({output.length for output in whole}) > 2
    texts = [""] * 8
    for news in llm.generate_async(PROMPT, params, streaming=True):
        texts = [text + output.text_diff for text, output in zip(texts, news.outputs, strict=True)]
    assert texts == [output.text for output in whole]


@pytest.mark.parametrize("ending", [{}, {"stop": list("abcdefgh")}, {"stop_token_ids": range(40)}])
def test_best_of_returns_the_likeliest(cpu_llm, ending):
    settings = {"temperature": 1, "seed": 1, **ending}
    every = cpu_llm.generate(PROMPT, exactly(12, n=6, logprobs=0, **settings)).outputs
    for output in every:
        total = sum(next(iter(position.values())).logprob for position in output.logprobs)
        assert output.cumulative_logprob == pytest.approx(total)
    every.sort(key=lambda output: -output.cumulative_logprob)
    best = cpu_llm.generate(PROMPT, exactly(12, n=2, best_of=6, **settings)).outputs
    assert [(one.index, one.token_ids, one.logprobs) for one in best] == [
        (index, one.token_ids, []) for index, one in enumerate(every[:2])
    ]
    assert best[0].cumulative_logprob == pytest.approx(every[0].cumulative_logprob)
    with pytest.raises(ValueError, match="cannot stream"):
        cpu_llm.generate_async(PROMPT, exactly(12, best_of=6, **settings), streaming=True)


def test_log_probabilities_agree_with_the_returned_logits(llm):
    params = exactly(
        5,
        temperature=1,
        seed=1,
        logprobs=3,
        prompt_logprobs=1,
        return_context_logits=True,
        return_generation_logits=True,
    )
    for _ in ("cold", "cached"):
        result = llm.generate(PROMPT, params)
        output = result.outputs[0]
        assert result.context_logits.shape == (len(PROMPT), VOCAB)
        assert output.generation_logits.shape == (5, VOCAB)
        for positions, logits, tokens, count in (
            (output.logprobs, output.generation_logits, output.token_ids, 3),
            (output.prompt_logprobs, result.context_logits, PROMPT[1:] + output.token_ids[:1], 1),
        ):
            for position, row, token in zip(positions, log_softmax(logits), tokens, strict=True):
                first, *others = position
                assert first == token
                assert others == sorted(others, key=lambda other: position[other].rank)
                assert len(position) in (count, count + 1)
                assert min(entry.rank for entry in position.values()) == 1
                for listed, entry in position.items():
                    assert entry.logprob == pytest.approx(row[listed], abs=1e-3)
                    assert (row > row[listed]).sum() < entry.rank <= (row >= row[listed]).sum()


def test_the_shapes_of_log_probabilities(cpu_llm):
    plain = cpu_llm.generate(PROMPT, exactly(3)).outputs[0]
    assert (plain.logprobs, plain.prompt_logprobs, plain.cumulative_logprob) == ([], [], None)
    full = cpu_llm.generate(PROMPT, exactly(3, logprobs=True)).outputs[0]
    assert [list(position) for position in full.logprobs] == [[token] for token in full.token_ids]
    simple = exactly(3, logprobs=0, logprobs_simple_format=True)
    assert cpu_llm.generate(PROMPT, simple).outputs[0].logprobs == [
        position[token].logprob
        for position, token in zip(full.logprobs, full.token_ids, strict=True)
    ]
    only_prompt = exactly(3, prompt_logprobs=0, prompt_logprobs_simple_format=True)
    output = cpu_llm.generate(PROMPT, only_prompt).outputs[0]
    assert (output.logprobs, list(map(type, output.prompt_logprobs))) == ([], [float] * 20)


def test_streamed_logits_add_up(cpu_llm):
    params = exactly(9, return_generation_logits=True)
    stream = cpu_llm.generate_async(PROMPT, params, streaming=True)
    assert [len(news.outputs[0].generation_logits) for news in stream] == list(range(1, 10))
    whole = cpu_llm.generate(PROMPT, params).outputs[0].generation_logits
    assert np.array_equal(stream.outputs[0].generation_logits, whole)


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_log_probabilities_stay_finite_at_a_low_temperature(llm, mode):
    params = exactly(4, temperature=0.01, top_k=1, logprobs=5, logprobs_mode=mode)
    positions = llm.generate(PROMPT, params).outputs[0].logprobs
    assert len(positions) == 4
    assert all(math.isfinite(entry.logprob) for at in positions for entry in at.values())


def test_processors_run_in_order_on_arrays_that_they_may_keep(llm):
    import torch

    calls, kept = [], []

    def with_torch(req_id, logits, token_ids, stream_ptr, client_id):
        tensor = torch.from_dlpack(logits)
        tensor[..., 20 + len(calls)] = 1000
        calls.append((req_id, token_ids, stream_ptr, client_id))
        kept.append(tensor)

    def with_numpy(req_id, logits, *rest):
        logits[0, 0, logits.argmax() + 10] = 2000

    result = llm.generate([7], exactly(3, logits_processor=[with_torch, with_numpy]))
    assert result.outputs[0].token_ids == [30, 31, 32]
    histories = ([7], [7, 30], [7, 30, 31])
    assert calls == [(result.request_id, [history], None, None) for history in histories]
    llm.generate([8], exactly(3, logits_processor=FOUR))
    assert [(tensor.shape, tensor.dtype, int(tensor.argmax())) for tensor in kept] == [
        ((1, 1, VOCAB), torch.float32, token) for token in (30, 31, 32)
    ]


def test_a_processor_that_returns_new_logits_is_not_ignored(cpu_llm):
    with pytest.raises(RequestError, match="in place"):
        cpu_llm.generate([7], exactly(1, logits_processor=lambda _, logits, *rest: logits * 2))
    assert ids(cpu_llm, exactly(1, logits_processor=lambda _, logits, *rest: logits))


def test_the_batched_processor_sees_only_those_that_ask(make_llm, device):
    batches = []

    def batched(req_ids, logits, token_ids, stream_ptr, client_ids):
        batches.append(sorted(req_ids))
        for row, tokens in zip(logits, token_ids, strict=True):
            row[..., tokens[0][0]] = 1000

    llm = make_llm(device, batched_logits_processor=batched)
    asks = exactly(2, apply_batched_logits_processor=True)
    results = llm.generate([[20], [21], [22]], [asks, exactly(2, logits_processor=FOUR), asks])
    assert [result.outputs[0].token_ids for result in results] == [[20, 20], [10, 10], [22, 22]]
    assert batches == [[results[0].request_id, results[2].request_id]] * 2


def test_generation_config_supplies_defaults_only_when_asked(make_llm, tmp_path):
    stated = {"do_sample": True, "top_k": 2, "temperature": 2.0}
    folder = tiny.write_model(tmp_path, generation_config=stated)
    settings = {"seed": 0, "logits_processor": FOUR}
    assert set(ids(make_llm(folder=folder), exactly(40, **settings))) == {10}
    llm = make_llm(folder=folder, generation_config="auto")
    assert set(ids(llm, exactly(40, **settings))) == {10, 11}
    assert set(ids(llm, exactly(40, top_k=3, **settings))) == {10, 11, 12}
    tiny.write_model(tmp_path, generation_config={"top_k": -1})
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_k must be at least 0"):
        make_llm(folder=folder, generation_config="auto")


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"max_tokens": "8"},
        {"thinking_token_budget": False},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"top_k": -2},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"top_p_decay": 0},
        {"repetition_penalty": 0},
        {"min_tokens": 33},
        {"n": 0},
        {"n": 2},
        {"best_of": 1, "n": 2, "temperature": 1},
        {"logprobs": 101},
        {"logprobs_mode": "cooked"},
        {"logprobs_simple_format": True, "logprobs": 2},
        {"stop": ["a", ""]},
        {"stop": [3]},
        {"stop_token_ids": [-1]},
        {"ignore_eos": "no"},
        {"logits_processor": 3},
    ],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=rf"\b{next(iter(settings))}\b"):
        SamplingParams(**settings)


def test_settings_are_checked_and_copied_when_they_are_used(cpu_llm):
    params = exactly(3)
    first = cpu_llm.generate_async([7], params)
    params.max_tokens = 5
    assert (first.result().outputs[0].length, len(ids(cpu_llm, params))) == (3, 5)
    params.max_token = 5
    with pytest.raises(ValueError, match="did you mean 'max_tokens'"):
        ids(cpu_llm, params)
