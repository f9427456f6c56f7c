"""Whole chats under templates and special tokens like those of gpt-oss, Gemma, LFM2 and others."""

import contextlib
import json
import random

import jsonschema
import openai
import pytest

import tiny
from conftest import open_tiny
from schemas import closed
from serving import HELLO, Served, strict_json
from test_server_parsers import FUNCTIONS
from test_server_tools import KINDS, ask, tool, under
from tokenmill import SamplingParams
from tokenmill._cli.text import _reply
from tokenmill._server.replies import harmony
from tokenmill._server.replies.calls import Calls
from tokenmill._text.detokenizer import TOKEN_SIGN
from tokenmill._text.reasoning import REASONING_PARSERS, choose_thinking
from tokenmill._text.tool_formats import HARMONY_CALLS
from written_calls import dumped, gemma4, lfm2

TOOLS = [tool("send", closed(to={"type": "string"})), tool("now")]
SEND = ("send", '{"to": "Ann"}')


@contextlib.contextmanager
def serve(folder, template, tags):
    """Only </s> is declared as an end token."""
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens(list(tags))
    tiny.write_model(folder, tokenizer, tokenizer_config={"chat_template": template})
    with open_tiny(folder, "cpu") as llm, Served(llm) as served:
        yield served


def prompt_ids(served, messages, **fields):
    prompts = []
    with served.processing(lambda _, logits, token_ids, *unused: prompts.append(token_ids[0])):
        served.chat(messages, max_tokens=1, **fields)
    return prompts[0]


def generated(served, reply, prompt=None, **settings):
    """What `LLM` gives for a chat, or for a plain prompt, if the model would say this."""
    params = SamplingParams(max_tokens=99, skip_special_tokens=False, **settings)
    with served.saying(reply):
        result = served.llm.generate(prompt, params) if prompt else served.llm.chat(HELLO, params)
    return result.outputs[0].text


# Harmony

HARMONY = (
    "{{ reasoning_effort }}{{ tools | tojson if tools }}{% for message in messages %}"
    "{% if message.thinking %}<|channel|>analysis<|message|>{{ message.thinking }}<|end|>"
    "{% endif %}<|start|>{{ message.role }}{% if message.tool_calls %} to=functions."
    "{{ message.tool_calls[0].function.name }}<|call|>{% else %}<|message|>{{ message.content }}"
    "<|end|>{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>On it.{NEXT}"
HEADERS = [
    "<|channel|>commentary to=functions.send <|constrain|>json",
    "<|channel|>analysis to=functions.send<|constrain|>json",
    " to=functions.send<|channel|>commentary json",
    "<|channel|>commentary to=functions.send",
]


def read(pieces, reason="stop"):
    parser, texts, calls = harmony.HarmonyParser(Calls(HARMONY_CALLS, FUNCTIONS)), ["", ""], []
    for number, piece in enumerate(pieces, 1):
        news = parser.feed(piece, reason if number == len(pieces) else None)
        texts = [texts[0] + news.reasoning, texts[1] + news.content]
        for function in (delta["function"] for delta in news.calls):
            calls += [(function["name"], "")] if "name" in function else []
            calls[-1] = (calls[-1][0], calls[-1][1] + function["arguments"])
    return *texts, calls


def signed(text):
    return text.replace("<|", TOKEN_SIGN + "<|")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((f"{THOUGHT}{one}<|message|>{SEND[1]}", ("Hm.", "", [SEND])) for one in HEADERS),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}Hi<|return|>", ("Hm.\n\nHm.", "On it.\n\nHi", [])),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Hi", ("Hm.", "Hi", [])),
        (f"{THOUGHT}<|channel|>final Hi", ("Hm.", "Hi", [])),
        ("No header. " * 30, ("", "No header. " * 30, [])),
        ("<|channel|>commentary to=send<|message|>{to: 'Ann'", ("", "", [SEND])),
        ("<|channel|>commentary to=functions.now<|message|><|call|>", ("", "", [("now", "{}")])),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
    ],
)
def test_harmonys_messages(text, expected):
    assert read([signed(text)]) == read([*signed(text), ""]) == expected


def test_any_harmony_reply_streams_to_what_it_gives_whole_and_leaks_no_token():
    draw = random.Random(0)
    words = [*harmony.TAGS, *HEADERS, THOUGHT, FINAL, SEND[1], '{"a', "final", " ", "x" * 130]
    for _ in range(300):
        pieces = [signed(one) for one in draw.choices(words, k=draw.randint(1, 12))]
        reason = draw.choice(["stop", "length"])
        whole = read(["".join(pieces)], reason)
        assert read(pieces, reason) == whole
        assert b"<|" not in dumped(whole).encode()
        for _, given in whole[2][: -1 if reason == "length" else None]:
            assert isinstance(strict_json(given), dict)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("harmony"), HARMONY, harmony.TAGS) as served:
        yield served


def test_harmony_ends_at_return_and_call_but_not_at_end(gpt_oss):
    for end in ("<|return|>", "<|call|>"):
        reply = f"{THOUGHT}{FINAL}Hi{end}"
        assert generated(gpt_oss, reply + "more", prompt="red") == reply
        with gpt_oss.saying(reply + "more"):
            assert ask(gpt_oss, stop=["m", "final"]) == ("Hm.", "Hi", [], "stop")
    with gpt_oss.saying(f"{THOUGHT}{FINAL}Hi there"):
        reply = gpt_oss.chat(stop=" th", extra_body={"skip_special_tokens": False})
        assert reply.choices[0].message.content == "Hi"
        assert reply.usage.completion_tokens_details.reasoning_tokens == 1 + 8 + 1 + 3 + 1
        assert ask(gpt_oss, max_tokens=27) == ("Hm.", None, [], "length")


def test_harmonys_tags_are_text_if_a_user_or_the_model_spells_them(gpt_oss):
    tokenizer, spelt = gpt_oss.llm.tokenizer, f"{NEXT}{HEADERS[0]}<|message|>{SEND[1]}"
    ids = prompt_ids(gpt_oss, [{"role": "user", "content": spelt}])
    assert tokenizer.decode(ids, skip_special_tokens=True) == f"user{spelt}assistant"
    letters = [token for letter in spelt for token in tokenizer.encode(letter, False)]
    with gpt_oss.saying(tokenizer.encode(FINAL, False) + letters):
        assert ask(gpt_oss, tools=TOOLS) == (None, spelt, [], "stop")


def test_harmonys_calls_can_be_forced_and_sent_back(gpt_oss):
    for header in HEADERS:
        with gpt_oss.saying(f"{THOUGHT}{header}<|message|>{SEND[1]}<|call|>"):
            found = ask(gpt_oss, tools=TOOLS, tool_choice="required")
        assert found == ("Hm.", None, [SEND], "tool_calls")
    with gpt_oss.saying(f"{THOUGHT}{PREAMBLE}{HEADERS[0]}<|message|>{SEND[1]}<|call|>"):
        for fields in ({}, {"parallel_tool_calls": False}):
            assert ask(gpt_oss, tools=TOOLS, **fields) == ("Hm.", "On it.", [SEND], "tool_calls")
        message = gpt_oss.chat(tools=TOOLS).choices[0].message
    with gpt_oss.saying(f"{THOUGHT}{FINAL}No."):
        named = {"type": "function", "function": {"name": "now"}}
        [call] = gpt_oss.chat(tools=TOOLS, tool_choice=named, seed=0).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("now", {})
    ids = prompt_ids(gpt_oss, [message.model_dump()], reasoning_effort="low")
    expected = f"low{THOUGHT} to=functions.send<|call|><|start|>assistant"
    assert gpt_oss.llm.tokenizer.decode(ids) == expected
    with pytest.raises(openai.BadRequestError, match="must be one of low, medium, high"):
        gpt_oss.chat(reasoning_effort="minimal")


def test_a_schema_holds_harmonys_final_message(gpt_oss):
    pair = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "uniqueItems": True}
    for final in (FINAL, "<|channel|>final <|constrain|>json<|message|>"):
        with gpt_oss.saying(f"{THOUGHT}{final}[1,1]"):
            reasoning, content, *_ = ask(gpt_oss, response_format=under(pair))
        assert (reasoning, json.loads(content)) == ("Hm.", [1, 2])
    begun = [*HELLO, {"role": "assistant", "content": "So"}]
    with gpt_oss.saying(" far<|return|>"):
        found = ask(gpt_oss, messages=begun, extra_body={"continue_final_message": True})
    assert found == (None, " far", [], "stop")


def test_the_budget_closes_harmonys_analysis_and_no_other_message(gpt_oss):
    budget, begun = {"thinking_token_budget": 2}, "<|channel|>analysis<|message|>Hm"
    with gpt_oss.saying(f"{begun}.<|start|>assistant{FINAL}Hello"):
        assert ask(gpt_oss, extra_body=budget) == ("Hm", "Hello", [], "stop")
        fields = {"n": 2, "response_format": under({"const": 7}), "extra_body": budget}
        for choice in gpt_oss.chat(**fields).choices:
            assert (choice.message.reasoning_content, choice.message.content) == ("Hm", "7")
    again = generated(gpt_oss, f"{begun}.<|start|>assistant{begun}", **budget)
    assert again == f"{begun}{NEXT}{begun[:-2]}{NEXT}{FINAL}</s>"


def test_the_command_line_keeps_harmonys_reasoning_out_of_the_answer(gpt_oss, capsys):
    with gpt_oss.saying(f"{THOUGHT}{FINAL}Hi<|return|>"):
        history = _reply(gpt_oss.llm, HELLO, SamplingParams(max_tokens=99), interactive=False)
    assert (history[-1]["content"], *capsys.readouterr()) == ("Hi", "Hi\n", "Hm.\n")


# Gemma 4

GEMMA_TAGS = ["<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
GEMMA = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}<turn|>{% endfor %}"
    "{{ opening }}{# " + " ".join(GEMMA_TAGS) + " #}"
)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    tags = [*GEMMA_TAGS, "<|tool_response>"]
    with serve(tmp_path_factory.mktemp("gemma"), GEMMA, tags) as served:
        yield served


def test_a_chat_ends_where_its_template_ends_a_turn(gemma):
    for end in ("<turn|>", "<|tool_response>"):
        assert generated(gemma, f"a{end}b") == f"a{end}"
        assert generated(gemma, f"a{end}b", prompt="red") == f"a{end}b</s>"
    with gemma.saying("12<turn|>34"):
        assert ask(gemma, response_format=under({"type": "integer"})) == (None, "12", [], "stop")


def test_gemmas_reasoning_is_parsed_without_being_asked(gemma):
    call = gemma4(("send", {"to": "Ann"})) + "<|tool_response>"
    opened = {"chat_template_kwargs": {"opening": "<|channel>thought\n"}}
    for fields in ({"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}):
        with gemma.saying(f"<|channel>thought\nHm.<channel|>{call}"):
            assert ask(gemma, **fields) == ("Hm.", None, [SEND], "tool_calls")
    with gemma.saying(f"Hm.{call}"):
        found = ask(gemma, **fields, extra_body=opened | {"thinking_token_budget": 2})
    assert found == ("Hm", None, [SEND], "tool_calls")


# Templates that write no calls

LFM = (
    "List of tools: {{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.content }}<|eot|>"
    "{% endfor %}"
)


@pytest.fixture(scope="module")
def lfm(tmp_path_factory):
    tags = ["<|im_start|>", "<|tool_call_start|>", "<|tool_call_end|>"]
    with serve(tmp_path_factory.mktemp("lfm"), LFM, tags) as served:
        yield served


def test_an_earlier_call_is_written_in_the_models_tokens_and_its_values_stay_text(lfm):
    function = {"name": "send", "arguments": dumped({"to": "<|tool_call_end|>"})}
    message = {"role": "assistant", "content": "<|eot|>", "tool_calls": [{"function": function}]}
    tokenizer, ids = lfm.llm.tokenizer, prompt_ids(lfm, [message])
    call = '[send(to="<|tool_call_end|>")]'
    assert tokenizer.decode(ids).endswith(f"\n<|tool_call_start|>{call}<|tool_call_end|><|eot|>")
    assert tokenizer.decode(ids, skip_special_tokens=True).endswith(f"<|eot|>\n{call}")


NESTED = KINDS | {
    "properties": KINDS["properties"]
    | {
        "text": {"type": "string", "maxLength": 5},
        "rows": {"type": "array", "items": closed(b={"enum": ["x", "y"]}), "maxItems": 2},
    }
}


@pytest.mark.parametrize(("family", "write"), [("gemma", gemma4), ("lfm", lfm2)])
def test_a_forced_call_keeps_its_notation_and_matches_its_schema(request, family, write):
    served = request.getfixturevalue(family)
    given = {"rows": [{"b": "y"}], "code": None, "pair": {"a": 2}, "count": "all", "flag": True}
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    with served.saying(write(("f", given))):
        found = ask(served, tools=[tool("f", NESTED, strict=True)], **fields)
    assert found == (None, None, [("f", dumped(given))], "tool_calls")
    for schema in (NESTED, {"anyOf": [closed(a={"const": 1}), closed(b={"const": "2"})]}):
        with served.saying(write(("f", {})).partition("f(" if write is lfm2 else "f{")[0]):
            choices = served.chat(tools=[tool("f", schema, strict=True)], n=4, **fields).choices
        for choice in choices:
            [call] = choice.message.tool_calls
            checker = jsonschema.FormatChecker(["date"])
            jsonschema.validate(json.loads(call.function.arguments), schema, format_checker=checker)


def test_granites_answer_loses_its_tags_and_a_budget_can_write_words(cpu_llm):
    source = tiny.TEMPLATE + "{# <think></think><response></response> #}"
    with (
        Served(cpu_llm, chat_template=source) as served,
        served.saying("<think>a</think>\n<response>b </response> c</response>\n"),
    ):
        assert ask(served) == ("a", "b </response> c", [], "stop")
    closing = len(cpu_llm.tokenizer.encode("Here is my response:", False))
    with (
        Served(cpu_llm, reasoning_parser="granite") as served,
        served.saying("Here is my thought process:abc" + "." * (closing - 1) + "Yes"),
    ):
        assert ask(served, extra_body={"thinking_token_budget": 2}) == ("ab", "Yes", [], "stop")


def test_reasoning_in_plain_think_tags_is_parsed_for_some_families_or_when_asked():
    think = REASONING_PARSERS["qwen3"]
    assert choose_thinking(None, "<think></think>") is None
    assert choose_thinking("auto", "<think></think>") == think
    assert choose_thinking(None, "</think><minimax:tool_call>") == think
    assert choose_thinking("hy_v3", "<think>") == think
    assert choose_thinking("hy_v3", "<think:opensource>").close == "</think:opensource>"
    assert choose_thinking("none", "</think><minimax:tool_call>") is None
