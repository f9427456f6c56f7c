"""The routes, through the official client, on a tiny model."""

import math

import openai
import pytest
from tokenizers import normalizers

import tiny
from serving import HELLO, Served, strict_json
from tiny import BOS, END_OF_TURN, EOS, VOCAB, fix_logits, prompt_of
from tokenmill import SamplingParams, __version__

FOREVER = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def served(cpu_llm):
    with Served(cpu_llm) as running:
        yield running
        running.wait_until_idle()


def assemble(stream):
    """Each choice's text, finish reasons and log-probabilities, from either route's chunks."""
    choices = {}
    for chunk in stream:
        for choice in chunk.choices:
            text, reasons, logprobs = choices.get(choice.index, ("", [], []))
            is_chat = hasattr(choice, "delta") or hasattr(choice, "message")
            if is_chat:
                text += (getattr(choice, "delta", None) or choice.message).content or ""
                logprobs += choice.logprobs.content if choice.logprobs else []
            else:
                text += choice.text
                columns = choice.logprobs.model_dump().values() if choice.logprobs else ()
                logprobs += zip(*columns, strict=True)
            assert not reasons
            reasons = [choice.finish_reason] if choice.finish_reason else []
            choices[choice.index] = text, reasons, logprobs
    return [choices[index] for index in range(len(choices))]


def test_replies_equal_the_librarys(served, cpu_llm):
    params = SamplingParams(max_tokens=16, temperature=1, seed=3)  # OpenAI's defaults
    expected = cpu_llm.generate("red", params)
    reply = served.complete(seed=3)
    assert (reply.object, reply.model) == ("text_completion", "tiny")
    assert reply.choices[0].text == expected.outputs[0].text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == expected.outputs[0].length

    expected = cpu_llm.chat(HELLO, params)
    parts = [{"role": "user", "content": [{"type": "text", "text": "red"}]}]
    reply = served.chat(parts, seed=3, max_completion_tokens=16)
    assert reply.choices[0].message.content == expected.outputs[0].text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert expected.prompt_token_ids.count(BOS) == 1


@pytest.mark.parametrize(
    ("route", "fields", "choices"),
    [
        ("complete", {"prompt": ["red", "apple pie"], "n": 2, "logprobs": 2, "echo": True}, 4),
        ("complete", {"prompt": [[7, 8], [9]], "stop": ["a", "e"], "logprobs": 0}, 2),
        ("chat", {"n": 3, "logprobs": True, "top_logprobs": 2, "stop": "e"}, 3),
    ],
)
def test_an_assembled_stream_equals_the_whole_reply(served, route, fields, choices):
    ask = getattr(served, route)
    fields = fields | {"seed": 5, "max_tokens": 40}
    whole = ask(**fields)
    *chunks, last = ask(**fields, stream=True, stream_options={"include_usage": True})
    assert assemble(chunks) == assemble([whole])
    assert len({text for text, *_ in assemble(chunks)}) == choices
    assert {chunk.id for chunk in chunks} == {last.id}
    assert (last.choices, {chunk.usage for chunk in chunks}) == ([], {None})
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_a_stream_is_events_of_strict_json_and_ends_with_done(served):
    body = {"messages": HELLO, "max_tokens": 4, "stream": True, "logprobs": True, "top_k": 1}
    with served.processing(fix_logits({10: 0.0})):
        status, text = served.fetch("/v1/chat/completions", body | {"top_logprobs": 5})
    *events, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    chunks = [strict_json(event.removeprefix("data: ")) for event in events]
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("reply", "fields", "text", "reason"),
    [
        ("\U0001fae0\u9f9c", {}, "\U0001fae0\u9f9c", "stop"),
        ("\U0001fae0\u9f9c", {"max_tokens": 6}, "\U0001fae0\ufffd", "length"),
        ("red apple pie", {"stop": "ple p"}, "red ap", "stop"),
        ("red apple pie", {"stop": "pier"}, "red apple pie", "stop"),
        ("a\n\ndata: [DONE]\r\n", {"max_tokens": 40}, "a\n\ndata: [DONE]\r\n", "stop"),
    ],
)
@pytest.mark.parametrize("route", ["complete", "chat"])
def test_scripted_replies(served, route, reply, fields, text, reason):
    ask = getattr(served, route)
    with served.saying(reply):
        assert assemble([ask(**fields)]) == [(text, [reason], [])]
        assert assemble(ask(**fields, stream=True)) == [(text, [reason], [])]


def test_logprobs_spell_tokens_that_are_parts_of_characters(served):
    with served.saying("\u9f9c"):
        content = served.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content) == "\u9f9c</s>".encode()
    assert content[0].token == r"bytes:\xe9"
    assert [len(entry.top_logprobs) for entry in content] == [3] * 4


def test_logprobs_stay_finite_under_sharp_filters(served):
    reply = served.complete(temperature=0.01, logprobs=5, extra_body={"top_k": 1})
    values = [value for top in reply.choices[0].logprobs.top_logprobs for value in top.values()]
    assert values
    assert all(-50 < value < 0 for value in values)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt(served, cpu_llm, max_tokens):
    text = "red apple é pie"
    expected = cpu_llm.generate(text, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ids, scores = expected.prompt_token_ids, expected.outputs[0].prompt_logprobs
    for prompt in (text, [ids]):
        reply = served.complete(prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
        [choice] = reply.choices
        assert choice.text == text + expected.outputs[0].text * max_tokens
        assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", max_tokens)
        tokens = ids[1:] + expected.outputs[0].token_ids * max_tokens
        wanted = [score[token].logprob for token, score in zip(tokens, scores, strict=False)]
        assert choice.logprobs.token_logprobs == [None, *wanted]
        assert choice.logprobs.text_offset[:7] == [0, 0, 3, 9, 10, 11, 11]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_streams_when_only_the_first_choice_computes_the_prompt(make_llm, max_tokens):
    llm = make_llm(scheduler_config={"context_chunking_policy": "FORCE_CHUNK"})
    fields = {"echo": True, "logprobs": 0, "n": 3, "seed": 1, "max_tokens": max_tokens}
    with Served(llm) as served:
        whole = served.complete(prompt_of(600), **fields)  # Later, only choice 0 computes it.
        assert assemble(served.complete(prompt_of(600), **fields, stream=True)) == assemble([whole])


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.byte_fallback_tokenizer])
def test_offsets_cut_the_returned_text_into_its_tokens(make_llm, tmp_path, make):
    tokenizer = make()
    steps = [normalizers.NFKC(), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence(list(filter(None, steps)))
    llm = make_llm(folder=tiny.write_model(tmp_path, tokenizer))
    pie = llm.tokenizer.encode("a pie")[-1]
    fields = {"logprobs": 0, "max_tokens": 2, "logit_bias": {pie: 100}}

    def pieces(prompt, **more):
        [choice] = served.complete(prompt, **fields, **more).choices
        starts = choice.logprobs.text_offset
        chunks = [one.choices[0] for one in served.complete(prompt, **fields, **more, stream=True)]
        assert [at for one in chunks for at in one.logprobs.text_offset] == starts
        cut = [choice.text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
        return "|".join(filter(None, cut))

    with Served(llm) as served:
        assert pieces("red") == " pie| pie"
        assert pieces("re\uff44</s>a龜b", echo=True) == "re\uff44|</s>|a|龜|b| pie| pie"
        assert pieces(llm.tokenizer.encode("red龜b"), echo=True) == "red|龜|b| pie| pie"


def test_an_echo_of_one_token_has_no_score(served):
    [choice] = served.complete([10], echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.token_logprobs == [None]


def test_presence_and_frequency_count_only_the_output(served):
    def tokens(**fields):
        reply = served.complete([10] * 9, temperature=0, max_tokens=3, logprobs=0, **fields)
        names = reply.choices[0].logprobs.tokens
        return [served.llm.tokenizer.encode(name, False)[0] for name in names]

    with served.processing(fix_logits({10: 2.0, 11: 1.5})):
        assert tokens() == [10, 10, 10]
        assert tokens(presence_penalty=1) == [10, 11, 10]
        assert tokens(frequency_penalty=0.3) == [10, 10, 11]
        assert tokens(logit_bias={"11": 1}) == [11, 11, 11]
        assert tokens(extra_body={"repetition_penalty": 2})[0] == 11


def test_greedy_choices_are_equal_and_best_of_ranks(served):
    assert len({choice.text for choice in served.complete(n=3, temperature=0).choices}) == 1
    fields = {"seed": 1, "logprobs": 0, "max_tokens": 5, **FOREVER}
    every = served.complete(n=4, **fields).choices
    likeliest = max(every, key=lambda choice: sum(choice.logprobs.token_logprobs))
    [best] = served.complete(best_of=4, **fields).choices
    assert best.text == likeliest.text


def test_salts_keep_prefixes_apart(served):
    def cached(salt):
        reply = served.complete(prompt_of(33), max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in "pqp"] == [0, 0, 32]


def test_a_failure_arrives_where_clients_look(served):
    def fail_later(request, logits, token_ids, *unused):
        if len(token_ids[0]) > 5:
            raise RuntimeError("out of luck")

    with served.processing(fail_later):
        stream = served.complete(stream=True, **FOREVER)
        with pytest.raises(openai.APIError, match="out of luck"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="out of luck"):
            served.complete(**FOREVER)


def test_the_other_routes(served):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    assert served.client.models.retrieve("tiny").max_model_len == tiny.MAX_SEQ_LEN
    assert served.fetch("/health") == served.fetch("/health_generate") == (200, "")
    assert served.fetch("/version") == (200, {"version": __version__})
    tokens = served.fetch("/tokenize", {"prompt": "red é"})[1]["tokens"]
    assert tokens == served.llm.tokenizer.encode("red é")
    assert served.fetch("/detokenize", {"tokens": tokens}) == (200, {"prompt": "<s>red é"})
    assert served.fetch("/detokenize", {"tokens": [VOCAB]})[0] == 400
    before = served.metric("generated_tokens_total")
    served.complete(max_tokens=7, **FOREVER)
    assert served.metric("generated_tokens_total") == before + 7
    assert 0 < served.metric("time_to_first_token_seconds_sum") < math.inf


def test_a_checkpoint_that_does_not_sample_is_greedy_until_asked(make_llm, tmp_path):
    folder = tiny.write_model(tmp_path, generation_config={"do_sample": False, "temperature": 2.0})
    with Served(make_llm(folder=folder, generation_config="auto")) as served:

        def text(**fields):
            return served.complete(seed=3, **fields).choices[0].text

        assert text() == text(temperature=0)
        assert text(top_p=0.99) == text(top_p=0.99, temperature=1) != text()


def test_another_kind_of_tokenizer_and_every_end_token(make_llm, tmp_path):
    ends = {"eos_token_id": [EOS, END_OF_TURN]}
    folder = tiny.write_model(tmp_path, tiny.byte_fallback_tokenizer(), generation_config=ends)
    with Served(make_llm(folder=folder)) as served:
        apple = served.llm.tokenizer.encode("apple", False)
        with served.saying([*apple, END_OF_TURN, *apple]):
            assert assemble([served.complete("red")]) == [(" apple", ["stop"], [])]
            assert assemble([served.chat()]) == [("apple", ["stop"], [])]


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.byte_fallback_tokenizer])
def test_a_completion_is_whole_after_a_prompt_that_ends_in_byte_tokens(make_llm, tmp_path, make):
    with Served(make_llm(folder=tiny.write_model(tmp_path, make()))) as served:
        prompt = served.llm.tokenizer.encode("\u9f9c")
        for text in ("\U0001fae0 pie", " apple"):
            with served.saying(served.llm.tokenizer.encode(f"\u9f9c{text}")[len(prompt) :]):
                assert served.complete(prompt).choices[0].text == text
