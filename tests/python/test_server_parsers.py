"""Tool calls and reasoning give the same message wherever a reply is cut."""

import json

import pytest

from tokenmill._server.reasoning import REASONING_PARSERS, ReasoningParser
from tokenmill._server.tool_formats import TOOL_FORMATS, suggested_by
from tokenmill._server.tool_parser import ToolParser

A = r'{"city": "K\u00f6ln } </tool_call> \" \\", "at": {"é": [1, {}]}}'
CALLS = [("weather", A), ("now", "{}")]


def deepseek(text):
    return text.replace("<|", "<\uff5c").replace("|>", "\uff5c>").replace("~", "\u2581")


def as_json(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


HERMES = "\n".join(f"<tool_call>\n{as_json(*call)}\n</tool_call>" for call in CALLS)
LLAMA = "; ".join(as_json(*call, "parameters") for call in CALLS)
V3 = "\n".join(
    f"<|tool~call~begin|>function<|tool~sep|>{name}\n```json\n{arguments}\n```<|tool~call~end|>"
    for name, arguments in CALLS
)
V31 = "".join(
    f"<|tool~call~begin|>{name}<|tool~sep|>{arguments}<|tool~call~end|>"
    for name, arguments in CALLS
)
WEATHER = {
    "properties": {
        "city": {"type": "string"},
        "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"enum": ["1", "2"]},
        "zip": {"allOf": [{"$ref": "#/$defs/Zip"}]},
        "api": {"const": "2"},
    },
    "$defs": {"Zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "string"}]}},
}


def tagged(name, **values):
    parameters = "".join(f"<parameter={key}>\n{one}\n</parameter>\n" for key, one in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def keyed(name, gap="\n", **values):
    """GLM's form. Its later templates leave the gaps out."""
    pairs = (
        f"<arg_key>{key}</arg_key>{gap}<arg_value>{one}</arg_value>" for key, one in values.items()
    )
    return gap.join([f"<tool_call>{name}", *pairs, "</tool_call>"])


def dumped(**values):
    return json.dumps(values, ensure_ascii=False)


# As each family writes CALLS.
WRITTEN = [
    ("hermes", HERMES),
    ("llama3", LLAMA),
    ("llama3", f"<|python_tag|>{LLAMA}"),
    ("mistral", f"[TOOL_CALLS] [{', '.join(as_json(*call) for call in CALLS)}]"),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{A}[TOOL_CALLS]now[ARGS]{{}}"),
    ("deepseek_v3", deepseek(f"<|tool~calls~begin|>{V3}<|tool~calls~end|>")),
    ("deepseek_v31", deepseek(f"<|tool~calls~begin|>{V31}<|tool~calls~end|>")),
]


def cuts(text):
    """Whole, in two at every place, and by characters. The end comes with the last piece."""
    for pieces in [[text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        yield [(piece, index == len(pieces) - 1) for index, piece in enumerate(pieces)]


def read_calls(parser_name, pieces):
    parser = ToolParser(TOOL_FORMATS[parser_name], {"weather": WEATHER, "now": {}})
    content, calls, ids = "", [], set()
    for piece in pieces:
        text, deltas = parser.feed(*piece)
        content += text
        for delta in deltas:
            assert (
                ("id" in delta) == ("name" in delta["function"]) == (delta["index"] == len(calls))
            )
            if "id" in delta:
                ids.add(delta["id"])
                calls.append((delta["function"]["name"], ""))
            name, arguments = calls[delta["index"]]
            calls[delta["index"]] = (name, arguments + delta["function"]["arguments"])
    assert len(ids) == len(calls)
    return content, calls


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        *((parser, text, "", CALLS) for parser, text in WRITTEN),
        ("hermes", f"Let me see.\n\n{HERMES}\nDone.", "Let me see.Done.", CALLS),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "now"}', "", [("now", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', "", [("now", "{}")]),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a', "", [("now", '{"a')]),
        ("mistral", '[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "a"}]', "", CALLS[1:]),
        (
            "qwen3_coder",
            "\n".join(
                ["So.", tagged("weather", city=" é</p\n", at="[1,true]", wet=True), tagged("now")]
            ),
            "So.",
            [("weather", dumped(city=" é</p\n", at=[1, True], wet=True)), ("now", "{}")],
        ),
        (
            "qwen3",
            tagged("weather", city=7, code=None, unit=1, days=2, note="NaN"),
            "",
            [("weather", dumped(city="7", code=None, unit="1", days=2, note="NaN"))],
        ),
        ("qwen3", tagged("weather", zip=9, api=2), "", [("weather", dumped(zip="9", api="2"))]),
        ("qwen3", tagged("now", a=1, b=2)[:-30], "", [("now", '{"a": 1')]),
        ("qwen3", tagged("now", a=1)[:-16], "", [("now", '{"a": 1')]),
        ("qwen3", tagged("now", a=1)[:-42], "", [("now", "{")]),
        (
            "glm4",
            "\n".join(
                ["So.", keyed("weather", city="\n7</arg", zip=9, at="[1,true]"), keyed("now")]
            ),
            "So.",
            [("weather", dumped(city="\n7</arg", zip="9", at=[1, True])), ("now", "{}")],
        ),
        ("glm4", keyed("now", "", a=1) + keyed("now", ""), "", [("now", '{"a": 1}'), CALLS[1]]),
        ("glm4", keyed("now", a=1, b=2)[:-30], "", [("now", '{"a": 1')]),
        ("glm4", "<tool_call> is a tag", None, []),
        ("hermes", " a <tool b \n", None, []),
        ("hermes", "<tool_call> is a tag" + " and so on" * 30, None, []),
        ("hermes", "<tool_call>{oops}</tool_call>", None, []),
        ("llama3", ' {"name": "Ann", "parameters": {}} is JSON', None, []),
        ("llama3", f"Write {LLAMA}", None, []),
        ("llama3", "<|python_tag|>print(1)", None, []),
    ],
)
def test_tool_calls_at_every_cut(parser, text, content, calls):
    for pieces in cuts(text):
        assert read_calls(parser, pieces) == (text if content is None else content, calls)


def test_a_key_that_never_closes_is_text_at_every_cut():
    rest = "<parameter=<" + "a" * 256
    for pieces in cuts(f"<tool_call><function=now>{rest}"):
        assert read_calls("qwen3", pieces) == (rest, [("now", "{}")])


def test_arguments_stream_before_their_call_ends():
    start = HERMES[: HERMES.index('"at"')]
    assert read_calls("hermes", [(start, False)]) == ("", [("weather", A[: A.index('"at"')])])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("deepseek-r1", "a < b\n</think>\n\nc </think> ", ("a < b", "c </think> ")),
        ("deepseek-r1", "<think>\na\n</think>b", ("a", "b")),
        ("deepseek-r1", "cut off </thi", ("cut off </thi", "")),
        ("qwen3", "\n<think>\n\n</think>\n\nb", ("", "b")),
        ("qwen3", " <thin a <think>", ("", " <thin a <think>")),
        ("mistral", "[THINK]a </think> [b][/THINK]c", ("a </think> [b]", "c")),
    ],
)
def test_reasoning_at_every_cut(name, text, expected):
    for pieces in cuts(text):
        parser = ReasoningParser(REASONING_PARSERS[name])
        fields = zip(*(parser.feed(*piece) for piece in pieces), strict=True)
        assert tuple(map("".join, fields)) == expected


@pytest.mark.parametrize(("parser", "text"), WRITTEN)
def test_a_template_that_writes_calls_suggests_their_format(parser, text):
    template = "<|start_header_id|>" * (parser == "llama3") + text.replace(A, json.dumps({}))
    assert suggested_by(template) is TOOL_FORMATS[parser]
    assert suggested_by("<tool_call><function=now>") is TOOL_FORMATS["qwen3_coder"]
    assert suggested_by(keyed("now", a=1)) is TOOL_FORMATS["glm4"]
    assert suggested_by("<tool_call>now()") is None
