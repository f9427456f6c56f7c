"""Structural tags. A model that prefers a text writes it if, and only if, the tag allows it."""

import json
import re

import numpy as np
import openai
import pytest

from schemas import closed
from serving import Served
from test_server_families import FINAL, HARMONY, THOUGHT, serve
from test_server_tools import TEMPLATE, ask, tool
from tiny import BOS, EOS
from tokenmill import SamplingParams
from tokenmill._server.replies import harmony
from tokenmill.llmapi import GuidedDecodingParams


def form(kind, **fields):
    return {"type": kind, **fields}


def const(value):
    return form("const_string", value=value)


def tag(begin, content, end):
    return form("tag", begin=begin, content=content, end=end)


def sequence(*elements):
    return form("sequence", elements=list(elements))


def triggered(*tags, triggers=("<f=",), **fields):
    return form("triggered_tags", tags=list(tags), triggers=list(triggers), **fields)


def whole(format):
    return {"type": "structural_tag", "format": format}


TEXT = form("any_text")
SCHEMA = closed(n={"enum": [1, 2]})
JSON = form("json_schema", json_schema=SCHEMA)
TAGS = [tag("<f=a>", JSON, "\n</f>"), tag("<f=ab>", TEXT, ["</f>", "!"])]
A, B = '<f=a>{"n": 1}\n</f>', "<f=ab>é<f=</f>"
EARLIER = {
    "structures": [{"begin": "<f=a>", "schema": SCHEMA, "end": "\n</f>"}],
    "triggers": ["<f="],
}


def writes(llm, structural_tag, texts):
    def params(text):
        tokens = [*llm.tokenizer.encode(text, False), EOS]

        def prefer(request, logits, token_ids, *unused):
            logits[...] = np.arange(logits.size) * -0.01
            logits[..., tokens[len(token_ids[0]) - 1]] = 100

        guide = GuidedDecodingParams(structural_tag=structural_tag)
        return SamplingParams(
            max_tokens=len(tokens),
            guided_decoding=guide,
            logits_processor=prefer,
            skip_special_tokens=False,
        )

    outputs = [
        one.outputs[0] for one in llm.generate([[BOS]] * len(texts), list(map(params, texts)))
    ]
    pairs = zip(texts, outputs, strict=True)
    return [text for text, one in pairs if one.text == f"{text}</s>"]


@pytest.mark.parametrize(
    ("format", "allowed", "others"),
    [
        (
            triggered(*TAGS),
            ["", "a <f é", A, f"<{A}{B} and <f=ab>!."],
            ["<f=c>", "<f=", A.replace("1", "3"), A[:-1], f"{A} <f=a>no"],
        ),
        (triggered(*TAGS, at_least_one=True), [A, f"{A}, {B}."], ["", "no", f"so {A}"]),
        (triggered(*TAGS, stop_after_first=True), ["no", f"so {A}"], [A + A, f"{A}."]),
        (triggered(*TAGS, excludes=["n/o."]), [f"n/ox{A}", "<f=ab>n/o.!"], ["n/o.", f"n/o.{A}"]),
        (
            triggered(TAGS[0], tag("a<s>x", JSON, "<s>"), triggers=["<f", "a<s>"]),
            [f'aa a<s>x{{"n":2}}<s>{A}'],
            ["<s>x", "a<s>y", "<fx"],
        ),
        (tag("(", triggered(*TAGS), ")"), ["()", f"(a{A}b)"], ["(", "(a)b)", "(<f=)"]),
        (
            sequence(tag("<think>", TEXT, "</think>"), form("or", elements=[JSON, const("no")])),
            ['<think>a</b</think>{"n": 2}', "<think></think>no"],
            ["no", "<think></think></think>no"],
        ),
        (
            form("tags_with_separator", tags=TAGS, separator=", "),
            ["", A, f"{A}, {B}, {A}"],
            [A + A, f"{A}, ", f" {A}"],
        ),
        (
            form("tags_with_separator", tags=TAGS, separator="", at_least_one=True),
            [A, B + A],
            [""],
        ),
        (tag("=", form("regex", pattern=r"\w+"), "end"), ["=a1end"], ["=end", "=a b end"]),
        (
            sequence(
                form("regex", pattern=" *"), form("grammar", grammar='root ::= "a"+'), const(".")
            ),
            ["a.", "  aa."],
            [" .", "a"],
        ),
        (form("repeat", content=const("ab"), min=1, max=2), ["ab", "abab"], ["", "ababab"]),
        (form("repeat", content=const("a"), min=2, max=-1), ["aa", "aaaa"], ["a"]),
        (
            sequence(
                *(form(kind, content=const(kind[0])) for kind in ("optional", "plus", "star"))
            ),
            ["p", "oppss"],
            ["oop", "os", "psp"],
        ),
        (
            tag(form("token", token=BOS), TEXT, form("token", token="<s>")),
            ["<s>a<s>"],
            ["a<s>", "<s>a"],
        ),
    ],
)
def test_a_format_allows_its_texts_and_no_others(cpu_llm, format, allowed, others):
    assert writes(cpu_llm, whole(format), allowed + others) == allowed


def test_the_earlier_form_as_a_saved_file(cpu_llm):
    saved = "\ufeff" + json.dumps(EARLIER, indent=1).replace("\n", "\r\n")
    assert writes(cpu_llm, saved, [f"a{A}b", "<f=a>{}\n</f>"]) == [f"a{A}b"]


def test_every_sampled_trigger_leads_to_a_whole_tag(llm):
    tags = [tag(f"{letter}=", JSON, ";") for letter in "aeiou"]
    guide = GuidedDecodingParams(structural_tag=whole(triggered(*tags, triggers="aeiou")))
    params = SamplingParams(max_tokens=100, temperature=1, seed=0, n=16, guided_decoding=guide)
    call = r'[aeiou]=\{\s*"n"\s*:\s*[12]\s*\};'
    texts = [one.text for one in llm.generate("red", params).outputs]
    assert sum(len(re.findall(call, text)) for text in texts) > 16
    for text in texts:  # The token limit can cut the last.
        assert re.fullmatch(rf"([^aeiou]|{call})*([aeiou][^;]*)?", text)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("{", "not valid JSON"),
        (TEXT, "with the format under 'format'"),
        ({"structures": []}, "lists of structures and triggers"),
        (whole(form("any_tokens")), r"format\.type is 'any_tokens'"),
        (whole(JSON | {"style": "qwen_xml"}), r"format\.style is not supported"),
        (whole(sequence(form("tag", begin="a", end="b"))), r"elements\[0\]\.content is required"),
        (whole(sequence()), "not empty"),
        (whole(const(1)), "value must be text"),
        (whole(triggered(*TAGS, triggers=["<", "<f"])), "exactly one of the triggers"),
        (whole(triggered(*TAGS, triggers=["<", "x"])), "'x', with which no tag begins"),
        (whole(sequence(TEXT, JSON)), "free text that nothing ends"),
        (whole(form("repeat", content=JSON, min=2, max=1)), "needs a min"),
        (whole(form("repeat", content=JSON, min=0, max=10**9)), "too large"),
        (whole(form("json_schema", json_schema={"not": {"type": "null"}})), "not"),
        (whole(form("token", token=10**6)), "cannot be used"),
    ],
)
def test_a_bad_tag_is_refused_by_its_fault(cpu_llm, given, problem):
    with pytest.raises(ValueError, match=problem):
        writes(cpu_llm, given, [""])


def test_the_server_applies_a_tag_after_the_reasoning_and_reads_its_calls(cpu_llm):
    begin = '<tool_call>\n{"name": "f", "arguments": '
    calls = triggered(tag(begin, JSON, "}\n</tool_call>"), triggers=["<tool_call>"])
    settings = {"chat_template": TEMPLATE, "tool_parser": "hermes", "reasoning_parser": "qwen3"}
    fields = {"tools": [tool("f")], "response_format": whole(calls), "temperature": 0}
    with Served(cpu_llm, **settings) as served:
        with served.saying(f'<think>Hm.</think>So.{begin}{{"n": 3}}}}\n</tool_call>'):
            thought, text, [(name, arguments)], _ = ask(served, **fields)
        assert (thought, text, name) == ("Hm.", "So.", "f")
        assert json.loads(arguments)["n"] in (1, 2)
        with pytest.raises(openai.BadRequestError, match="forced tool_choice"):
            served.chat(**fields, tool_choice="required")

        own_reasoning = sequence(tag("", const("Oh."), "</think>"), const("Yes."))
        opened = {"chat_template_kwargs": {"opening": "<think>"}}
        reply = ask(served, response_format=whole(own_reasoning), extra_body=opened)
        assert reply[:2] == ("Oh.", "Yes.")

        for guide in (
            {"response_format": {"type": "structural_tag", **EARLIER}},
            {"structured_outputs": {"structural_tag": json.dumps(EARLIER)}},
        ):
            with served.saying(A.replace("a>", "b>")):
                assert served.complete(max_tokens=40, extra_body=guide).choices[0].text == A
        with pytest.raises(openai.BadRequestError, match="triggers does not go with"):
            served.chat(response_format={"type": "json_object", "triggers": ["a"]})


def test_a_tag_can_spell_harmonys_messages(tmp_path):
    analysis = tag("<|channel|>analysis<|message|>", TEXT, "<|end|><|start|>assistant")
    call = tag("<|channel|>commentary to=functions.f<|message|>", JSON, "<|call|>")
    said = f'{THOUGHT}{call["begin"]}{{"n": 2}}<|call|>'
    with serve(tmp_path, HARMONY, harmony.TAGS) as served:
        with served.saying(said):
            reply = ask(served, tools=[tool("f")], response_format=whole(sequence(analysis, call)))
        assert reply == ("Hm.", None, [("f", '{"n": 2}')], "tool_calls")
        with served.saying(f"{THOUGHT}{FINAL}No"):
            assert ask(served, response_format=whole(const("Yes")))[:2] == ("Hm.", "Yes")
