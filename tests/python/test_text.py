"""The assembled stream equals the unstreamed reply, however tokens are grouped."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from conftest import open_tiny
from tiny import EOS, THINK, VOCAB, say
from tokenmill import SamplingParams
from tokenmill._text.detokenizer import Detokenizer, StopMatcher

PROMPT = [7, 8, tiny.END_OF_TURN]  # A reply begins here, so a space that comes first is dropped.
INCLUDE = {"include_stop_str_in_output": True}
GROUPINGS = (1, 2, 3, 100)


@pytest.fixture(scope="module", params=[tiny.byte_level_tokenizer, tiny.byte_fallback_tokenizer])
def engines(request, tmp_path_factory):
    """One for each grouping of tokens into responses."""
    folder = tiny.write_model(tmp_path_factory.mktemp("text"), request.param())
    opened = [open_tiny(folder, "cpu", stream_interval=size) for size in GROUPINGS]
    yield opened
    for llm in opened:
        llm.shutdown()


def encode(engines, text):
    return engines[0].tokenizer.encode(text, add_special_tokens=False)


def reply(engines, tokens, **options):
    """The output for scripted tokens, after checking that every way to get it gives the same."""
    defaults = {"max_tokens": 200, "logprobs": 0, "logits_processor": say(PROMPT, tokens)}
    params = SamplingParams(**(defaults | options))
    whole = engines[0].generate(PROMPT, params).outputs[0]
    assert [next(iter(position)) for position in whole.logprobs] == whole.token_ids
    for llm in engines:
        text, ids, logprobs = "", [], []
        stream = llm.generate_async(PROMPT, params, streaming=True)
        for news in stream:
            output = news.outputs[0]
            text += output.text_diff
            ids += output.token_ids_diff
            logprobs += output.logprobs_diff
            assert (output.text, output.token_ids) == (text, ids)
        assert (text, ids, logprobs) == (whole.text, whole.token_ids, whole.logprobs)
        assert stream.outputs[0] == whole
        assert llm.generate(PROMPT, params).outputs[0] == whole
    return whole


def chunks(llm, tokens, **options):
    params = SamplingParams(max_tokens=200, logits_processor=say(PROMPT, tokens), **options)
    stream = llm.generate_async(PROMPT, params, streaming=True)
    return [news.outputs[0].text_diff for news in stream]


def test_characters_made_of_byte_tokens_arrive_whole(engines):
    tokens = encode(engines, "\U0001fae0\u9f9c")
    assert len(tokens) >= 7
    assert reply(engines, tokens).text == "\U0001fae0\u9f9c"
    assert [chunk for chunk in chunks(engines[0], tokens) if chunk] == ["\U0001fae0", "\u9f9c"]


def test_max_tokens_inside_a_character_spoils_only_that_character(engines):
    tokens = encode(engines, "\U0001fae0\u9f9c")
    output = reply(engines, tokens, max_tokens=len(tokens) - 2)
    assert (output.text, output.finish_reason) == ("\U0001fae0\ufffd", "length")


@pytest.mark.parametrize(
    ("options", "text", "reason", "kept"),
    [
        ({"stop": "ple p"}, "red ap", "ple p", "red apple"),
        ({"stop": " apple"}, "red", " apple", "red"),
        ({"stop": "pier"}, "red apple pie", None, "red apple pie</s>"),
        ({"stop": ["pie", "d a"]}, "re", "d a", "red"),
        ({"stop": ["apple pie", "le"]}, "red app", "le", "red apple"),
        ({"stop": "ple p"} | INCLUDE, "red apple p", "ple p", "red apple pie"),
        ({"stop": " pie", "detokenize": False}, "", " pie", "red apple"),
    ],
)
def test_stop_strings_match_on_text(engines, options, text, reason, kept):
    output = reply(engines, encode(engines, "red apple pie"), **options)
    assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", reason)
    assert engines[0].tokenizer.decode(output.token_ids) == kept


def test_a_stop_string_that_is_a_special_token_can_be_kept(engines):
    tokens = [*encode(engines, "red"), tiny.END_OF_TURN]
    output = reply(engines, tokens * 2, stop="<|eot|>", **INCLUDE)
    assert (output.text, output.token_ids, output.stop_reason) == ("red<|eot|>", tokens, "<|eot|>")


def test_only_what_could_become_a_stop_string_is_held_back(engines):
    pieces = chunks(engines[0], encode(engines, "red apple pie"), stop="ple x")
    assert [piece for piece in pieces if piece] == ["red", " ap", "ple pie"]


def test_a_stop_string_on_the_last_allowed_token_is_a_stop(engines):
    tokens = encode(engines, "red apple")
    output = reply(engines, tokens, stop="le", max_tokens=len(tokens))
    assert (output.text, output.finish_reason) == ("red app", "stop")


def test_stop_strings_wait_for_min_tokens(engines):
    least = len(encode(engines, "red apple"))
    output = reply(engines, encode(engines, "red apple pie apple"), stop="apple", min_tokens=least)
    assert output.text == "red apple pie "


@pytest.mark.parametrize(("include", "text"), [(False, "red"), (True, "red apple")])
def test_a_stop_token_is_cut_like_a_stop_string(engines, include, text):
    apple = encode(engines, "red apple")[-1]
    tokens = encode(engines, "red apple pie")
    output = reply(engines, tokens, stop_token_ids=[apple], include_stop_str_in_output=include)
    assert (output.text, output.stop_reason) == (text, apple)
    assert output.token_ids == encode(engines, text)


def test_special_tokens_are_skipped_unless_asked_for(engines):
    *red, apple = encode(engines, "red apple")
    tokens = [*red, tiny.END_OF_TURN, VOCAB - 1, apple, THINK]
    assert reply(engines, tokens).text == "red apple<think>"
    assert reply(engines, tokens).token_ids == [*tokens, EOS]
    assert reply(engines, tokens, skip_special_tokens=False).text == "red<|eot|> apple<think></s>"


def test_the_prompt_can_be_part_of_the_output(engines):
    prompt, whole = encode(engines, "red"), encode(engines, "red apple pie")
    params = SamplingParams(
        logits_processor=say(prompt, whole[len(prompt) :]),
        exclude_input_from_output=False,
        stop=["red", " pie"],
    )
    output = engines[0].generate(prompt, params).outputs[0]
    assert (output.text, output.token_ids) == ("red apple", whole[:-1])


@settings(max_examples=25)
@given(tokens=st.lists(st.integers(2, VOCAB - 1), max_size=24), stop=st.sampled_from([None, "p"]))
def test_any_tokens_stream_as_they_decode(engines, tokens, stop):
    output = reply(engines, tokens, stop=stop)
    plain = engines[0].tokenizer.decode(tokens, skip_special_tokens=True)
    if "\ufffd" not in plain:
        assert output.text == (plain.split(stop)[0] if stop else plain)


@settings(max_examples=25)
@given(
    text=st.text("ax龜é", min_size=1, max_size=12),
    stop=st.text("ax龜é", min_size=1, max_size=3),
)
def test_text_ends_before_the_first_stop_string(engines, text, stop):
    output = reply(engines, encode(engines, text), stop=stop)
    assert output.text == text.split(stop)[0]
    assert output.stop_reason == (stop if stop in text else None)


@given(
    pieces=st.lists(st.text("ab", max_size=3), max_size=12),
    stops=st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=3),
)
def test_several_stop_strings_hold_back_the_longest_beginning_of_any(pieces, stops):
    matcher, text, shown = StopMatcher(stops, include_stop=False, min_tokens=0), "", ""
    for piece in pieces:
        text, shown = text + piece, shown + matcher.add(piece)
        assert bool(matcher.matched) == any(stop in text for stop in stops)
        if matcher.matched:
            break
        begun = (at for at in range(len(text) + 1) for stop in stops if stop.startswith(text[at:]))
        assert shown == text[: min(begun)]


@pytest.mark.parametrize("options", [{}, {"stop": "z"}])
def test_a_completion_keeps_its_first_space_and_a_reply_does_not(engines, options):
    llm = engines[0]
    prompt, whole = encode(engines, "red"), encode(engines, "red apple pie")
    rest = whole[len(prompt) :]
    params = SamplingParams(logits_processor=say(prompt, rest), add_special_tokens=False, **options)
    assert llm.generate("red", params).outputs[0].text == " apple pie"
    assert llm.generate(prompt, params).outputs[0].text == " apple pie"

    def chat(role, **how):
        messages = [{"role": role, "content": "red"}]
        asked = llm.chat(messages, tiny.exactly(1), **how).prompt_token_ids
        params = SamplingParams(logits_processor=say(asked, rest), **options)
        return llm.chat(messages, params, **how).outputs[0].text

    assert chat("user") == llm.tokenizer.decode(rest)
    assert chat("assistant", continue_final_message=True) == " apple pie"


def test_tokens_that_each_end_inside_a_character_take_linear_work(cpu_llm, monkeypatch):
    tokenizer = cpu_llm.tokenizer
    *_, second, third = tokenizer.encode("龜")
    tokens = [tokenizer._id_of("xé")] * 500 + [second, third]
    expected, decode, sizes = tokenizer.decode(tokens), tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=True)
    assert "".join(map(detokenizer.add, tokens)) == expected == "x\ufffd" * 499 + "x龜"
    assert max(sizes) < 20
