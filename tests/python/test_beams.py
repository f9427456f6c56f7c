"""Beam search against transformers, and through the server and the command line."""

import functools
import json

import pytest
import torch

import tiny
from checkpoints import make_config, write_checkpoint
from families import FAMILIES
from reference import load_reference, open_llm, random_prompts
from serving import Served
from tiny import EOS, VOCAB, fix_logits, prompt_of
from tokenmill import SamplingParams
from tokenmill._cli.main import run
from tokenmill.sampling_params import GuidedDecodingParams

ENDS = [EOS, *range(290, VOCAB)]  # so many that searches meet them
THEIR_NAMES = {"best_of": "num_beams", "n": "num_return_sequences", "min_tokens": "min_new_tokens"}


def search(**settings):
    return SamplingParams(**{"use_beam_search": True, "max_tokens": 12} | settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = make_config(vocab_size=VOCAB, eos_token_id=ENDS, num_hidden_layers=2)
    return write_checkpoint(tiny.write_model(tmp_path_factory.mktemp("beams")), config)


@pytest.fixture(scope="module")
def model(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def llm(folder):
    with open_llm(folder, max_beam_width=6, kv_cache_config={"tokens_per_block": 4}) as opened:
        yield opened


def their_beams(model, prompt, settings, **more):
    """Each beam's tokens and score."""
    given = {"length_penalty": 0.0, "early_stopping": True} | settings
    found = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        max_new_tokens=12,
        return_dict_in_generate=True,
        output_scores=True,
        **{THEIR_NAMES.get(name, name): value for name, value in given.items()},
        **more,
    )
    lengths = (found.beam_indices >= 0).sum(1).tolist()
    rows = found.sequences[:, len(prompt) :].tolist()
    tokens = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return tokens, found.sequences_scores.tolist()


def assert_as_in_transformers(result, model, settings, **more):
    tokens, scores = their_beams(model, result.prompt_token_ids, settings, **more)
    assert [beam.token_ids for beam in result.outputs] == tokens
    power = settings.get("length_penalty", 0)
    ours = [beam.cumulative_logprob / beam.length**power for beam in result.outputs]
    assert ours == pytest.approx(scores, rel=1e-4)


def test_each_search_of_a_batch_gives_the_beams_and_scores_of_transformers(llm, model):
    cases = [
        {"best_of": 2, "n": 1},
        {"best_of": 4, "n": 4, "length_penalty": 1.0},
        {"best_of": 6, "n": 3, "length_penalty": 1.0, "early_stopping": False},
        {"best_of": 3, "n": 3, "length_penalty": 2.0, "early_stopping": "never"},
        {"best_of": 3, "n": 2, "length_penalty": -0.5, "early_stopping": "never"},
        {"best_of": 5, "n": 5, "min_tokens": 6, "repetition_penalty": 1.4},
        {"best_of": 4, "n": 2, "no_repeat_ngram_size": 1, "min_tokens": 12},
    ]
    prompts = [prompt_of(3 + 5 * seed, seed) for seed in range(len(cases))]
    plain = SamplingParams(max_tokens=12)
    *results, beside = llm.generate([*prompts, prompts[0]], [*(search(**c) for c in cases), plain])
    for result, settings in zip(results, cases, strict=True):
        assert_as_in_transformers(result, model, settings)
    assert {beam.finish_reason for one in results for beam in one.outputs} == {"stop", "length"}
    [greedy] = llm.generate(prompts[0], search(best_of=1)).outputs
    assert greedy.token_ids == beside.outputs[0].token_ids


def test_a_hybrids_beams_are_those_of_transformers(tmp_path):
    write_checkpoint(tmp_path, FAMILIES["qwen3_5"])
    settings = {"best_of": 4, "n": 4}
    with open_llm(tmp_path, max_beam_width=4) as llm:
        [result] = llm.generate(random_prompts(9), search(ignore_eos=True, **settings))
    assert_as_in_transformers(result, load_reference(tmp_path), settings, eos_token_id=None)


def test_a_stop_string_ends_a_beam_and_frees_its_place(llm, model):
    prompt, settings = prompt_of(8), {"best_of": 4, "n": 4}
    ascii_only = [*llm.tokenizer.encode("abcdefg red apple pie", add_special_tokens=False)]
    banned = sorted(set(range(VOCAB)) - set(ascii_only))
    free = llm.generate(prompt, search(bad_token_ids=banned, **settings)).outputs
    stops = [free[0].text[3:6], free[3].text[-5:-1], "ppl"]

    def has_stop(ids, _scores):
        texts = [llm.tokenizer.decode(row[len(prompt) :].tolist()) for row in ids]
        return torch.tensor([any(stop in text for stop in stops) for text in texts])

    params = search(bad_token_ids=banned, stop=stops, include_stop_str_in_output=True, **settings)
    result = llm.generate(prompt, params)
    more = {"suppress_tokens": banned, "stopping_criteria": [has_stop]}
    assert_as_in_transformers(result, model, settings, **more)
    assert result.outputs[0].text.endswith(result.outputs[0].stop_reason)
    params.include_stop_str_in_output = False
    for cut, whole in zip(llm.generate(prompt, params).outputs, result.outputs, strict=True):
        assert cut.text + (cut.stop_reason or "") == whole.text


@pytest.mark.parametrize("tokenizer", [tiny.byte_level_tokenizer, tiny.byte_fallback_tokenizer])
def test_a_stop_string_may_be_cut_anywhere_by_tokens(tmp_path, make_llm, tokenizer):
    llm = make_llm(folder=tiny.write_model(tmp_path, tokenizer()), max_beam_width=2)
    said = llm.tokenizer.encode("red apple龜 pie", add_special_tokens=False)
    for stop, text in (("ple龜", "red ap"), ("龜 p", "red apple"), ("pier", "red apple龜 pie")):
        params = search(best_of=2, n=2, stop=stop, logits_processor=tiny.say([0], said))
        [beam] = llm.generate([0], params).outputs  # There is no second.
        assert (beam.text, beam.finish_reason) == (text, "stop")


def test_beams_follow_a_grammar_each_by_its_own_path(llm):
    guide = GuidedDecodingParams(regex="(ab|cd|e)(1|2)")
    beams = llm.generate("x", search(best_of=6, n=6, guided_decoding=guide, logprobs=0)).outputs
    assert {beam.text for beam in beams} <= {"ab1", "ab2", "cd1", "cd2", "e1", "e2"}
    assert len({tuple(beam.token_ids) for beam in beams}) == 6
    sums = [sum(one.logprob for at in beam.logprobs for one in at.values()) for beam in beams]
    assert [beam.cumulative_logprob for beam in beams] == pytest.approx(sorted(sums, reverse=True))


def test_the_width_array_and_the_diversity_rate_shape_the_search(llm):
    def beams(**settings):
        params = search(max_tokens=2, logits_processor=fix_logits({7: 3, 8: 1, 9: 0}), **settings)
        return [beam.token_ids for beam in llm.generate([0], params).outputs]

    assert beams(n=3) == [[7, 7], [7, 8], [8, 7]]
    assert beams(n=3, beam_width_array=[1, 3]) == [[7, 7], [7, 8], [7, 9]]
    assert beams(n=3, beam_search_diversity_rate=2) == [[7, 7], [8, 7], [9, 7]]


def test_a_cancelled_search_gives_its_beams_so_far(llm):
    with tiny.Gate(free=4) as gate:
        params = search(n=3, max_tokens=500, ignore_eos=True, logits_processor=gate)
        request = llm.generate_async([0], params, streaming=True)
        gate.reached.wait()
        request.abort()
    [last] = list(request)
    assert [(beam.finish_reason, beam.length) for beam in last.outputs] == [("cancelled", 3)] * 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"best_of": 7}, "max_beam_width is 6"),
        ({"n": 2, "temperature": 0.7}, "temperature cannot"),
        ({"n": 2, "logprobs_mode": "processed"}, "logprobs_mode cannot"),
        ({"n": 2, "thinking_token_budget": 4}, "thinking_token_budget cannot"),
        ({"early_stopping": "soon"}, "early_stopping must"),
        ({"beam_width_array": [3, 2]}, "must not fall"),
        ({"n": 3, "beam_width_array": [2]}, "must reach n"),
        ({"best_of": 2, "beam_width_array": [3]}, "must not exceed best_of"),
        ({"use_beam_search": False, "length_penalty": 1}, "length_penalty needs use_beam_search"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(llm, settings, words):
    with pytest.raises(ValueError, match=words):
        llm.generate([0], search(**settings))


def test_the_server_gives_the_librarys_beams(llm):
    settings = {"best_of": 4, "n": 2, "length_penalty": 1.0, "early_stopping": "never"}
    expected = [beam.text for beam in llm.generate("red", search(**settings)).outputs]
    with Served(llm, reasoning_parser="qwen3") as served:
        ask = functools.partial(served.complete, max_tokens=12)
        fields = {"use_beam_search": True} | settings
        assert [one.text for one in ask(extra_body=fields).choices] == expected
        chunks = ask(stream=True, extra_body=fields)
        assert [one.text for chunk in chunks for one in chunk.choices] == expected
        ask(extra_body={"length_penalty": 1.0, "early_stopping": False})
        for wrong in ({"best_of": 7}, {"top_p": 0.5}, {"early_stopping": 2}):
            status, answer = served.fetch("/v1/completions", {"prompt": "red"} | fields | wrong)
            assert status == 400, answer

        # As in any chat, a stop string does not count inside reasoning.
        with served.saying("<think> pie</think>red pie red"):
            choice = served.chat(stop="pie", extra_body=fields).choices[0]
        assert (choice.message.content, choice.stop_reason) == ("red ", "pie")
        served.wait_until_idle()


def test_bench_searches_with_its_beam_width(tiny_folder, tmp_path):
    config, outputs = tmp_path / "small.yaml", tmp_path / "steps.jsonl"
    config.write_text("load_format: dummy\ndevice: cpu\ncpu_threads: 1\n")
    flags = ["-m", tiny_folder, "--config", config, "--iteration-log", outputs]
    sizes = "--beam-width 3 --isl 4 --osl 4 --num-requests 1 --warmup 0"
    assert run(["bench", "latency", *map(str, flags), *sizes.split()]) == 0
    steps = [json.loads(line) for line in outputs.read_text().splitlines()]
    assert [step["inflightBatchingStats"]["numGenRequests"] for step in steps] == [0, 3, 3, 3]
