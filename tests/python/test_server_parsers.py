"""Tool calls and reasoning are read as meant, and give the same message wherever a reply is cut."""

import json
import random
import re
from typing import NamedTuple

import pytest

from serving import strict_json
from tokenmill._server.bodies import Function
from tokenmill._server.replies.calls import Calls
from tokenmill._server.replies.parser import ReplyParser
from tokenmill._server.replies.scanning import Scanner
from tokenmill._text.reasoning import REASONING_PARSERS
from tokenmill._text.tool_formats import TOOL_FORMATS, choose_format
from written_calls import (
    PARAMETERS,
    WAYS,
    WRITERS,
    dumped,
    functools,
    gemma4,
    glm4,
    hermes,
    lfm2,
    llama3,
    minimax,
    pythonic,
    qwen3_coder,
)

FUNCTIONS = [Function(name=name, parameters=schema) for name, schema in PARAMETERS.items()]
SEND = ("send", {"to": "Ann", "body": "Hi"})
NOW = ("now", {})
WEATHER = ("weather", {"city": 'Köln } </tool_call> " \\', "at": {"é": [1, {}]}})
TAG = re.compile(r'<(?!\|")[^<>]+>|\[[A-Z_]+\]')
BARE = (llama3, pythonic, functools)


class Message(NamedTuple):
    reasoning: str
    content: str
    calls: list


def stream(parser, pieces, reason="stop", thinking="qwen3", **rules):
    """The sum of the news, with each call's arguments as text."""
    calls = parser and Calls(TOOL_FORMATS[parser], rules.pop("functions", FUNCTIONS), **rules)
    reader = ReplyParser(REASONING_PARSERS.get(thinking), calls)
    reasoning, content, calls, ids = "", "", [], set()
    for number, piece in enumerate(pieces, 1):
        news = reader.feed(piece, reason if number == len(pieces) else None)
        reasoning, content = reasoning + news.reasoning, content + news.content
        for delta in news.calls:
            index, function = delta["index"], delta["function"]
            assert ("id" in delta) == ("name" in function) == (index == len(calls))
            if "id" in delta:
                ids.add(delta["id"])
                calls.append((function["name"], ""))
            calls[index] = (calls[index][0], calls[index][1] + function["arguments"])
    assert len(ids) == len(calls)
    return Message(reasoning, content, calls)


def read(parser, text, **settings):
    """The message of a finished reply, which its characters must stream to."""
    whole = stream(parser, [text], **settings)
    assert stream(parser, [*text, ""], **settings) == whole
    return whole._replace(calls=[(name, strict_json(given)) for name, given in whole.calls])


@pytest.mark.parametrize(("parser", "write"), WAYS)
def test_calls_are_read_among_text_and_after_reasoning(parser, write):
    calls = write(WEATHER, NOW)
    assert stream(parser, [calls]).calls == [("weather", dumped(WEATHER[1])), ("now", "{}")]
    text = f"<think>\nHm.\n</think>\n\nLet me see.\n\n{calls}\nAnd{write(SEND)}done. "
    assert read(parser, text) == ("Hm.", "Let me see.\n\nAnd done. ", [WEATHER, NOW, SEND])


def misspellings(tag):
    word = max(re.findall(r"[^\W_]+", tag.partition("=")[0]), key=len)
    yield from ("", tag[:-1], tag[1:], tag.replace(word, word.swapcase()))
    for wrong in (word[:-1], word[0] + word[2] + word[1] + word[3:], word + "s", word + "_x"):
        yield tag.replace(word, wrong)
    if '="' in tag:
        yield from (tag.replace("=", " "), tag.replace('"', "'"), tag.replace('"', ""))
    elif "=" in tag:
        yield from (tag.replace("=", " "), tag.replace("=", ' name="').replace(">", '">'))
    if "/" in tag:
        yield from (tag.replace("/", ""), tag.replace("/", "\\"), tag.replace("/", "/ "))


@pytest.mark.parametrize(("parser", "write"), WAYS)
@pytest.mark.parametrize("before", ["", "So.\n"])
def test_any_one_tag_can_be_lost_or_misspelt(parser, write, before):
    calls = [SEND, ("weather", {"city": "Rome"})]
    text, after = write(*calls), "\nDone." * bool(before)
    for tag in TAG.finditer(text):
        for slip in misspellings(tag[0]):
            damaged = before + text[: tag.start()] + slip + text[tag.end() :] + after
            if slip in TOOL_FORMATS[parser].tags and "/" not in tag[0]:
                continue  # It has become another of DeepSeek's tags.
            if before and not TAG.search(damaged):
                continue  # Unmarked JSON among prose is no clear call.
            _, content, found = stream(parser, [damaged])
            meant = calls
            if not slip and re.match("<parameter.*city", tag[0]):  # No key is the only one left.
                meant = [SEND, ("weather", {"": "Rome"})]
            assert [(name, strict_json(given)) for name, given in found] == meant, damaged
            assert content.split() == (before + after).split(), damaged


VALUES = [
    "",
    "\n  a\n\n",
    "7",
    "a </parameter> b </arg_value> c </function> d </tool_call> e",
    "ends in </parameter>",
    "ends in </arg_value>",
    "ends in\n</function>",
    "a\n</parameter>\nb\n</arg_value>\nc",
    "Close with </parameter></function></tool_call> or </arg_value></tool_call> always.",
    "Go on with </parameter> <parameter=note> or end with </parameter></function></tool_call>\nOK",
    "Open with <parameter=note> or <arg_key> or <tool_call>.",
    '<parameters>\n<param name="a">1</param>\n<param name="note">2</param>\n</parameters>',
    "<html><city>a</city>\n<note>b</note></html>",
    "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>",
    "`` ``` </think> }}",
    *(
        f"So:\n{write(('weather', {'note': 'x'}), NOW)}\nOK"
        for write in (qwen3_coder, glm4, hermes)
    ),
    "It begins\n<tool_call>\n<function=send>\n<parameter=x>\nand so on",
]


@pytest.mark.parametrize("value", VALUES)
def test_a_value_can_hold_markup(value):
    for parser, write in WAYS:
        if parser == "seed_oss" and re.search(r"</parameter>( <parameter=|\n</function>)", value):
            continue  # Its values have no margins, so this is how it writes their end.
        for given in ({"city": value}, {"city": value, "zip": "b"}):
            calls = [("weather", given), NOW]
            assert read(parser, write(*calls)) == ("", "", calls)


@pytest.mark.parametrize(("parser", "write"), [("qwen3_coder", qwen3_coder), ("glm4", glm4)])
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("zip", "9", "9"),
        ("unit", "1", "1"),
        ("unit", "3", 3),
        ("code", "None", None),
        ("code", "7", "7"),
        ("city", "null", "null"),
        ("other", "True", True),
        ("other", "NaN", "NaN"),
        ("other", "[a, b]", "[a, b]"),
        ("other", '"\\ud800"', '"\\ud800"'),
        ("at", "{'a': None, 'b': (1, 'it\\'s \\x41')}", {"a": None, "b": [1, "it's A"]}),
        ("days", "[\"it's\", 'x', False,]", ["it's", "x", False]),
        ("days", "[1] and more", "[1] and more"),
    ],
)
def test_the_schema_decides_what_a_tagged_value_is(parser, write, key, text, value):
    assert read(parser, write(("weather", {key: text}))).calls == [("weather", {key: value})]


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"to": "Ann", "body": "Hi"}, "name": "send"}',
        '{"name": "send", "arguments": "{\\"to\\": \\"Ann\\", \\"body\\": \\"Hi\\"}"}',
        '{"name": "send", "parameters": {"to": "Ann", "body": "Hi"}, "id": "a"}',
        '{"type": "function", "function": {"name": "send", "arguments": {"to":"Ann","body":"Hi"}}}',
        '{"name": "send", "args": {"to": "Ann", "body": "Hi"}}',
        '[{"name": "send", "arguments": {"to": "Ann", "body": "Hi"}}]',
        '{"name": "send", "to": "Ann", "body": "Hi"}',
        "{'name': 'send', 'arguments': {'to': 'Ann', 'body': 'Hi'}}",
        '{name: "send", arguments: {to: Ann, body: "Hi",},}',
        '{"name": "send" "arguments": {"to": "Ann" "body": "Hi"}}}',
        '{"name": "send", "arguments": {"to": "Ann", "body": "Hi"',
        '{"name": "send", "arguments": {"to": "Ann", "body": "Hi}}',
        '<function=send>{"to": "Ann", "body": "Hi"}</function>',
        "<function=send><parameter=to>Ann<parameter=body>Hi</function>",
        "<function=send>\n<to>Ann</to>\n<body>Hi</body>\n</function>",
        "<function=send>\n<param=to>\nAnn\n</param>\n<param=body>\nHi\n</param>\n</function>",
    ],
)
def test_a_clear_call_is_read_however_it_is_spelt(body):
    assert read("hermes", f"<tool_call>\n{body}\n</tool_call>") == ("", "", [SEND])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("pythonic", "[send(\"Ann\", body = '''Hi''',)]"),
        ("pythonic", '[send(**{"to": "Ann", "body": r"Hi"})]'),
        ("pythonic", "send(to='Ann', body=Hi)"),
        ("lfm2", f"<|tool_call_start|>[{dumped({'name': 'send', 'arguments': SEND[1]})}]"),
        ("lfm2", "<|tool_call_start|>[send(to='Ann', body='Hi']<|tool_call_end|>"),
        ("llama4_json", f"<|python_start|><|python_end|>{llama3(SEND)}"),
        ("gemma4", '<|tool_call>call:send{ <|"|>to<|"|>: "Ann", body:Hi<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:send{to:<|"|>Ann<|"|>,body:<|"|>Hi}<tool_call|>'),
        ("kimi_k2", f"<|tool_call_begin|>send:12 <|tool_call_argument_begin|>{dumped(SEND[1])}"),
        ("minimax_m2", minimax(SEND).replace("\n", "") + "\n"),
        ("granite", f"<tool_call>[{dumped({'name': 'send', 'arguments': SEND[1]})}]"),
    ],
)
def test_other_spellings_of_a_familys_call(parser, text):
    assert read(parser, text) == ("", "", [SEND])


@pytest.mark.parametrize(("parser", "write"), [("lfm2", lfm2), ("gemma4", gemma4)])
def test_a_notation_keeps_each_kind_of_value(parser, write):
    given = {"from": [1.5, -2, None, True], "a-b": {"c d": ["it's", '"\\n\n'], "e": {}}, "z": "7"}
    assert stream(parser, [write(("weather", given))]).calls == [("weather", dumped(given))]


@pytest.mark.parametrize("parser", WRITERS)
def test_the_calls_that_a_prompt_shows_are_read_back(parser):
    calls = [SEND, ("weather", {"days": [1, "a", None], "at": {"b": True}})]
    assert read(parser, TOOL_FORMATS[parser].own[0].write(calls)) == ("", "", calls)


def test_a_json_string_is_mended():
    text = '<tool_call>{"name": "now", "arguments": {"a": "1\n"b" \\d \\ud83d\\ude00\\ud83d"}}'
    assert read("hermes", text).calls == [("now", {"a": '1\n"b" \\d \U0001f600\ufffd'})]


@pytest.mark.parametrize(("parser", "write"), WAYS)
@pytest.mark.parametrize(
    "quote",
    [
        "So:\n```xml\nCALL\n```\nOK?",
        "~~~\nCALL\n~~~",
        "````\n```\nCALL\n```\n````",
        "1. So:\n   ```\n   CALL\n   ```",
        "So: ```CALL```",
        "So ``CALL`` is one.",
        "So `CALL` is one.",
        "So:\n\n    LINES",
        "> LINES",
    ],
)
def test_quoted_markup_is_text(parser, write, quote):
    call = write(SEND)
    lines = call.replace("\n", "\n" + quote.rpartition("\n")[2].removesuffix("LINES"))
    if "```" in call and not ("LINES" in quote or re.match("~|````|So `", quote)):
        return  # DeepSeek's own fence would end the quote.
    text = quote.replace("LINES", lines) if "LINES" in quote else quote.replace("CALL", call)
    assert read(parser, text) == ("", text, [])
    for rules in ({}, {"several": False}):
        assert stream(parser, [f"{text}\n\n{write(NOW)}"], **rules) == ("", text, [("now", "{}")])
    after = f"Or:\n\n{text}"
    assert stream(parser, [f"{write(NOW)}\n{after}"])[1:] == (after, [("now", "{}")])


@pytest.mark.parametrize("before", ["A ` alone.\n", "`a` ", "```\na\n```", "So:\n    ", "~a "])
def test_a_call_after_markdown_is_made(before):
    call = ("send", {"body": "`a` and `"})
    assert read("hermes", before + hermes(call)) == ("", before.rstrip(), [call])


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("glm4", "<tool_call> is a tag\nsend it\nnow"),
        ("hermes", " a <tool b \n"),
        ("hermes", "Use <tool_call> and <function=send> with <parameter=to>."),
        ("hermes", "<tool_call>{oops}</tool_call>"),
        ("hermes", f"It gets {dumped({'name': 'now', 'arguments': {}})} as JSON."),
        ("hermes", "<function=other>\n<parameter=a>\n1\n</parameter>\n</function>"),
        ("llama3", ' {"name": "Ann", "parameters": {}} is JSON'),
        ("llama3", 'Is {"name": "now"} one?'),
        ("llama3", '{"name": "now", "description": "The time.", "parameters": {}}'),
        ("llama3", f'{{"example": {llama3(NOW)}}}'),
        ("llama3", "<|python_tag|>print(1)"),
        ("pythonic", "[now] [send(a letter)](url), [other(a=1)] and\nnow() is a function"),
        ("mistral", "[1] now {} [TOOL_CALLS] is a tag"),
    ],
)
def test_what_is_no_clear_call_is_text(parser, text):
    assert read(parser, text) == ("", text, [])


def test_an_unmarked_call_can_be_the_whole_reply_and_a_marked_one_can_name_any_function():
    assert read("hermes", dumped({"name": "now", "arguments": {}})).calls == [NOW]
    for parser, write in WAYS:
        assert write in BARE or read(parser, write(("other", {}))).calls == [("other", {})]


def test_a_call_that_no_grammar_has_checked_breaks_no_promise():
    strict = {"functions": [Function(name="send", strict=True), Function(name="now")]}
    twice = "<think>" + WRITERS["nemotron"][0](NOW) * 2
    assert read("nemotron", twice, required=True) == ("", "", [NOW, NOW])
    unmarked = qwen3_coder(SEND).removeprefix("<tool_call>")
    assert read("qwen3_coder", unmarked, **strict) == ("", unmarked, [])
    assert read("qwen3_coder", f"{unmarked}\n{qwen3_coder(NOW)}", several=False).calls == [SEND]
    answer = f"[1, {llama3(NOW)}]"
    assert read("llama3", answer, answer_has_grammar=True) == ("", answer, [])


@pytest.mark.parametrize(("parser", "write"), [way for way in WAYS if way[1] not in BARE])
def test_a_forced_call_ends_where_its_grammar_does(parser, write):
    text = "</think></arg_value></tool_call></parameter></function>"
    call = ("weather", {"at": {"a": text}, "city": "</think>\n<parameter=note>"})
    assert read(parser, f"<think>Go.\n{write(call)}", required=True) == ("Go.", "", [call])
    drafted = f"<think>{write(SEND)}</think>{write(NOW)}"
    assert read(parser, drafted, required=True) == (write(SEND), "", [NOW])


@pytest.mark.parametrize(("parser", "write"), WAYS)
def test_calls_in_reasoning_are_made_only_if_no_answer_follows(parser, write):
    call = write(SEND)
    assert read(parser, f"<think>Go. {write(SEND, NOW)}\n") == ("Go.", "", [SEND, NOW])
    assert read(parser, f"<think>Go.\n{call}\n</think>\n") == ("Go.", "", [SEND])
    draft = f"Say {write(NOW)}? No."
    assert read(parser, f"<think>{draft}\n{call}") == (draft, "", [SEND])
    assert read(parser, f"<think>{draft}") == (draft, "", [])
    for thought in (f"Or\n{call}", f"Or\n{call}\nNo.", f"Or\n{call[: call.index('nn')]}"):
        assert read(parser, f"<think>{thought}</think>Yes.") == (thought, "Yes.", [])
        assert read(parser, f"<think>{thought}</think>{write(NOW)}") == (thought, "", [NOW])


@pytest.mark.parametrize(("parser", "write"), WAYS)
@pytest.mark.parametrize("value", ["</think>", 'a\n</think>\n\n"b" </think> c'])
def test_a_value_in_the_reasoning_can_hold_the_tag_that_ends_it(parser, write, value):
    calls = [("send", {"to": value, "body": value}), ("weather", {"city": value})]
    text = write(*calls)
    for ending in ("", "\n</think>"):
        assert read(parser, f"<think>Go.\n{text}{ending}") == ("Go.", "", calls)
    assert read(parser, f"<think>Or\n{text}\nNo.</think>Yes.") == (f"Or\n{text}\nNo.", "Yes.", [])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("deepseek-r1", "a < b\n</think>\n\nc </think> ", ("a < b", "c </think> ")),
        ("deepseek-r1", "<think>\na `</think>` b`</think>c", ("a `</think>` b`", "c")),
        ("deepseek-r1", "cut off </thi", ("cut off </thi", "")),
        ("qwen3", "\n<think>\n\n</think>\n\nb", ("", "b")),
        ("qwen3", " <thin a <think>", ("", " <thin a <think>")),
        ("gemma4", "<|channel>thought\na <b>\n<channel|>c", ("a <b>", "c")),
        ("granite", "Here is my thought process:\nHm.\nHere is my response:\nHi", ("Hm.", "Hi")),
        ("mistral", "[THINK]a </think> [b][/THINK]c", ("a </think> [b]", "c")),
    ],
)
def test_reasoning(name, text, expected):
    assert (
        read(None, text, thinking=name)[:2] == read("hermes", text, thinking=name)[:2] == expected
    )


@pytest.mark.parametrize(("parser", "write"), WAYS)
@pytest.mark.parametrize("before", ["On it.\n", "<think>On it.\n"])
def test_a_call_that_is_cut_anywhere_leaks_no_markup(parser, write, before):
    text = write(SEND, NOW)
    for end in range(1, len(text) + 1):
        reasoning, content, calls = stream(parser, [before + text[:end]], "length")
        assert (text[:end], reasoning + content) == (text[:end], "On it.")
        for (name, given), meant in zip(calls, (SEND, NOW), strict=False):
            assert name == meant[0]
            assert dumped(meant[1]).startswith(given)


@pytest.mark.parametrize(("parser", "write"), WAYS)
def test_arguments_stream_as_they_are_written(parser, write):
    text = write(SEND)
    calls = stream(parser, [text[: text.index("Hi") + 1]], reason=None).calls
    assert calls == [("send", '{"to": "Ann", "body": "H')]


def damaged_reply(draw, write):
    prose = ["Hi. ", "\n", "\n\n", "`", "```", "<think>", "</think>", "a < b", "{", "[", "    "]
    parts = [draw.choice(["", "<think>"])]
    for _ in range(draw.randint(1, 4)):
        note = ("weather", {"note": draw.choice(VALUES), "days": [1.5, None]})
        calls = [SEND, NOW, WEATHER, note]
        parts += [*draw.sample(prose, draw.randint(0, 2)), write(*draw.sample(calls, 2))]
    text = "".join(parts)
    for _ in range(draw.randint(0, 6)):
        at, source = (draw.randrange(len(text)) for _ in range(2))
        put = draw.choice(["", text[source : source + 20], *"\"'\\{}[](),:<>/\n\0", "\\ud83d"])
        text = text[:at] + put + text[at + draw.choice([0, 1, 1, 12]) :]
    return text[: draw.choice([None, draw.randint(0, len(text))])]


@pytest.mark.parametrize(("parser", "write"), WAYS)
def test_any_reply_streams_to_what_it_gives_whole(parser, write):
    draw = random.Random(parser)
    for _ in range(50):
        text, reason = damaged_reply(draw, write), draw.choice(["stop", "length"])
        rules = draw.choice([{}, {}, {"several": False}, {"required": True}])
        whole = stream(parser, [text], reason, **rules)
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.choice([1, 10, len(text)])))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert stream(parser, pieces, reason, **rules) == whole, text
        for name, given in whole.calls[: -1 if reason == "length" else None]:
            assert isinstance(value := strict_json(given), dict), text
            assert dumped([name, value]).encode()  # Half of a character could not be sent back.


@pytest.mark.parametrize(
    ("parser", "start", "unit"),
    [
        ("llama3", "", "{'"),
        ("llama3", "", '{"parameters": '),
        ("hermes", "", '{"name": "now", "arguments": {"a": "'),
        ("hermes", "", "`<function=now></function> "),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": ', "["),
        ("hermes", "<tool_call>", " \n"),
        ("pythonic", "", "\nnow(a='"),
        ("gemma4", "<think>", '<|tool_call>call:send{to:<|"|></think>'),
        ("glm4", "", "<tool_call>now<arg_key>a</arg_key><arg_value>1</tool_call> and "),
        ("qwen3_coder", "<think>", "<tool_call>\n<function=send>\n<parameter=to>\n"),
    ],
)
def test_the_work_is_linear_in_the_text(monkeypatch, parser, start, unit):
    def characters_read(length):
        counts, read_slice = [], Scanner.slice

        def counted(scanner, start, end):
            counts.append(end - start)
            return read_slice(scanner, start, end)

        with monkeypatch.context() as patch:
            patch.setattr(Scanner, "slice", counted)
            stream(parser, [start, *[unit * 4] * (length // len(unit) // 4)])
        return sum(counts)

    assert characters_read(12_000) < 6 * characters_read(3_000)


@pytest.mark.parametrize("parser", WRITERS)
def test_a_template_that_writes_calls_suggests_their_format(parser):
    others = {
        "granite": "<|start_of_role|>",
        "llama3": "<|start_header_id|>",
        "llama4_json": "<|header_start|>",
        "llama4_pythonic": "<|header_start|> tool_calls",
        "olmo3": "<functions>",
    }
    template = others.get(parser, "") + WRITERS[parser][0](SEND)
    assert choose_format(None, template) is TOOL_FORMATS[parser]
    assert choose_format(None, json.dumps(template, ensure_ascii=False)) is TOOL_FORMATS[parser]


def test_a_named_format_takes_the_form_that_the_template_writes():
    assert choose_format("qwen3", qwen3_coder(SEND)) is TOOL_FORMATS["qwen3_coder"]
    assert choose_format("mistral", qwen3_coder(SEND)) is TOOL_FORMATS["mistral"]
    assert choose_format(None, "<tool_call>now()") is None
