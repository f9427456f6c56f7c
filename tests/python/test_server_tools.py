"""Structured output, tools and reasoning over HTTP."""

import json

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import AddedToken

import tiny
from schemas import SCHEMAS, closed
from serving import HELLO, Served
from tokenmill._text.tool_formats import TOOL_FORMATS
from written_calls import WRITERS, dumped, glm4, hermes, llama3, qwen3_coder

TEMPLATE = (
    "{{ tools | tojson(ensure_ascii=true) }}{% for message in messages %}"
    "[{{ message.role }}]{{ message.content + '' }}{% for call in message.tool_calls %}"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}[assistant]{{ opening }}"
)
WEATHER = closed(city={"type": "string", "maxLength": 30}, at={"type": "object"})

MEANT = [("weather", {"city": 'Köln } " \\', "at": {"é": [1, {}]}}), ("now", {})]
CALLS = [(name, dumped(arguments)) for name, arguments in MEANT]
HERMES = hermes(*MEANT)


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", WEATHER), tool("now")]
SMALL_TOOLS = [tool("person", SCHEMAS[0]), tool("pair", SCHEMAS[8]), tool("now")]


def under(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning, message.content or None, calls, choice.finish_reason


def ask(served, **fields):
    """The reasoning, content, calls and finish reason, which the client's stream must match."""
    fields = {"seed": 0, "max_tokens": 500} | fields
    whole = summary(served.chat(**fields).choices[0])
    state = ChatCompletionStreamState()
    for chunk in served.chat(**fields, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == whole
    return whole


def check_calls(choice):
    assert choice.finish_reason == "tool_calls"
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in SMALL_TOOLS}
    for call in choice.message.tool_calls:
        schema = schemas[call.function.name] or closed()
        jsonschema.validate(json.loads(call.function.arguments), schema)


@pytest.fixture(scope="module")
def served(cpu_llm):
    settings = {"chat_template": TEMPLATE, "tool_parser": "hermes", "reasoning_parser": "qwen3"}
    with Served(cpu_llm, **settings) as running:
        yield running


def test_two_hundred_sampled_replies_match_their_schemas(cpu_llm):
    with Served(cpu_llm) as served:
        for seed, schema in enumerate(SCHEMAS):
            for choice in served.chat(n=20, seed=seed, response_format=under(schema)).choices:
                jsonschema.validate(json.loads(choice.message.content), schema)
        for wanted in ({"regex": "x[ab]"}, {"ebnf": 'root ::= "x" [ab]'}):
            extra = {"response_format": {"type": next(iter(wanted)), **wanted}}
            reply = served.complete(n=16, seed=0, extra_body=extra)
            assert {choice.text for choice in reply.choices} == {"xa", "xb"}
        # This model has no format for calls.
        reply = served.chat(n=8, seed=0, tools=SMALL_TOOLS, tool_choice="required")
        for choice in reply.choices:
            check_calls(choice)


def with_special_tags(make_llm, folder, parser):
    """As Llama's and Mistral's are."""
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens([AddedToken(tag) for tag in TOOL_FORMATS[parser].tags])
    return make_llm(folder=tiny.write_model(folder, tokenizer))


@pytest.mark.parametrize("parser", WRITERS)
def test_each_format_is_read_and_can_be_forced(make_llm, tmp_path, parser):
    llm = with_special_tags(make_llm, tmp_path, parser)
    own = TOOL_FORMATS[parser].own
    # Only JSON's quotes are allowed around a Python string with limits.
    is_python = own[0].notation and not own[0].notation.quote
    weather = closed(city={"type": "string"}, at={"type": "object"}) if is_python else WEATHER
    tools, strict = ([tool("weather", weather, strict=one), tool("now")] for one in (False, True))
    with Served(llm, chat_template=TEMPLATE, tool_parser=parser) as served:
        for write in WRITERS[parser]:
            with served.saying(write(*MEANT) + "\n"):
                for fields in ({}, {"tool_choice": "required"}, {"tools": strict}):
                    [choice] = served.chat(**{"tools": tools, "seed": 0} | fields).choices
                    assert summary(choice) == (None, None, CALLS, "tool_calls")
        person = [tool("person", SCHEMAS[0], strict=True)]
        with served.saying("<|eot|>So" * bool(own[-1].mark) + write(("person", {}))):
            [choice] = served.chat(tools=person, parallel_tool_calls=False, seed=0).choices
        check_calls(choice)
        fields = {"tools": SMALL_TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        for choice in served.chat(n=4, seed=0, **fields).choices:
            check_calls(choice)
            assert (choice.message.content, len(choice.message.tool_calls)) == (None, 1)


def test_a_checked_call_without_tags_can_follow_the_reasoning(cpu_llm):
    settings = {"chat_template": TEMPLATE, "tool_parser": "functools", "reasoning_parser": "qwen3"}
    with (
        Served(cpu_llm, **settings) as served,
        served.saying(f"<think>a</think>\n\n{WRITERS['functools'][0](MEANT[1])}"),
    ):
        found = ask(served, tools=TOOLS, parallel_tool_calls=False)
    assert found == ("a", None, CALLS[1:], "tool_calls")


@pytest.fixture(scope="module", params=[qwen3_coder, glm4])
def tagged(cpu_llm, request):
    """A server whose template writes calls as tags, and that way to write them."""
    template = TEMPLATE + "{# " + request.param(("f", {"a": 1})) + " #}"
    with Served(cpu_llm, chat_template=template, reasoning_parser="qwen3") as running:
        yield running, request.param


KINDS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "flag": {"type": "boolean"},
        "count": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"enum": ["all"]}]},
        "code": {"type": ["string", "null"], "pattern": "^[a-c/]{2}$"},
        "day": {"type": "string", "format": "date"},
        "pair": {"$ref": "#/$defs/Pair"},
    },
    "required": ["flag", "code"],
    "$defs": {"Pair": closed(a={"enum": [1, 2]})},
}


def test_a_forced_call_in_tags_keeps_its_values_in_any_order(tagged):
    served, write = tagged
    text = 'if a < b:\n  print("</parameter> or </arg_value> c")\n'
    given = {"pair": {"a": 2}, "code": "a/", "text": text, "count": 7, "flag": True}
    given["day"] = "2024-02-29"
    with served.saying(write(("f", given | {"flag": "True"}))):
        found = ask(served, tools=[tool("f", KINDS, strict=True)], tool_choice="required")
    assert found == (None, None, [("f", dumped(given))], "tool_calls")


def test_a_forced_call_in_tags_can_spell_its_values_as_python(tagged):
    served, write = tagged
    schema = closed(at={"type": "object"}, words={"type": "array", "items": {"type": "string"}})
    given = {"at": {"a": [None, True, -1.5], "b": {}}, "words": ["é", "it's", "'\"\n"]}
    with served.saying("\n" + write(("f", {key: repr(value) for key, value in given.items()}))):
        found = ask(served, tools=[tool("f", schema)], tool_choice="required")
    assert found == (None, None, [("f", dumped(given))], "tool_calls")


def test_a_forced_call_in_tags_matches_its_schema(tagged):
    served, _ = tagged
    formats = {"text": {"type": "string", "format": "ipv4"}}
    either = {"anyOf": [closed(a={"const": 1}), closed(b={"const": "2"})]}
    counts = {"type": "object", "additionalProperties": {"const": 3}, "maxProperties": 0}
    for schema in (KINDS | {"properties": KINDS["properties"] | formats}, either, counts):
        fields = {"tools": [tool("f", schema, strict=True)], "parallel_tool_calls": False}
        for choice in served.chat(n=4, seed=0, tool_choice="required", **fields).choices:
            [call] = choice.message.tool_calls
            checker = jsonschema.FormatChecker(["date", "ipv4"])
            jsonschema.validate(json.loads(call.function.arguments), schema, format_checker=checker)


@pytest.mark.parametrize(
    "fields", [{}, {"tool_choice": "required"}, {"parallel_tool_calls": False}]
)
def test_a_call_can_end_the_reasoning_and_the_budget_waits_for_it(tagged, fields):
    served, write = tagged
    fields = fields | {"tools": TOOLS, "extra_body": {"thinking_token_budget": 20}}
    with served.saying(f"<think>Go.\n{write(MEANT[0])}"):
        assert ask(served, **fields) == ("Go.", None, CALLS[:1], "tool_calls")
    with served.saying(f"<think>{'o' * 21}{write(MEANT[1])}"):
        assert ask(served, **fields) == ("o" * 20, None, CALLS[1:], "tool_calls")


def test_a_keyword_that_no_grammar_enforces_is_refused_for_a_strict_function(tagged):
    served, _ = tagged
    word = {"type": "string"}
    for keyword, schema in {
        "dependentRequired": closed(a=word) | {"dependentRequired": {"a": ["b"]}},
        "not": closed(a=word | {"not": {"const": "x"}}),
        "format": closed(a=word | {"format": "poem"}),
    }.items():
        with pytest.raises(openai.BadRequestError, match=keyword):
            served.chat(tools=[tool("f", schema, strict=True)], max_tokens=1)
        assert served.chat(tools=[tool("f", schema)], tool_choice="required", max_tokens=1).choices


def test_a_forced_call_can_follow_a_draft_in_the_reasoning(tagged):
    served, write = tagged
    draft = f"Or\n{write(MEANT[1])}\nNo."
    with served.saying(f"<think>{draft}</think>{write(MEANT[0])}"):
        found = ask(served, tools=TOOLS, tool_choice="required")
    assert found == (draft, None, CALLS[:1], "tool_calls")


@pytest.mark.parametrize("is_special", [False, True])
def test_a_draft_of_llamas_cannot_swallow_the_forced_call(make_llm, tmp_path, is_special):
    llm = with_special_tags(make_llm, tmp_path, "llama3" if is_special else "hermes")
    settings = {"chat_template": TEMPLATE, "tool_parser": "llama3", "reasoning_parser": "qwen3"}
    fields = {"tools": SMALL_TOOLS, "tool_choice": "required"}
    now = llama3(MEANT[1])
    draft = f"<|python_tag|>{now}"
    with Served(llm, **settings) as served:
        with served.saying(f"<think>{draft}\n</think>{now}"):
            assert ask(served, **fields) == (draft, None, CALLS[1:], "tool_calls")
        with served.saying(f"<think>Go.\n{draft}; {now}"):
            assert ask(served, **fields) == ("Go.", None, CALLS[1:] * 2, "tool_calls")
        for gap in ("; ", " "):
            with served.saying(f'<think>{draft}{gap}{now[:-2]}"a": "</think>{now}'):
                check_calls(served.chat(seed=0, max_tokens=500, **fields).choices[0])


def test_the_budget_ends_reasoning_that_has_no_tag_and_leaves_the_answer_alone(cpu_llm):
    with Served(cpu_llm, reasoning_parser="deepseek-r1") as served, served.saying("abc<think>defg"):
        found = ask(served, extra_body={"thinking_token_budget": 2})
    assert found == ("ab", "<think>defg", [], "stop")


def test_stop_strings_end_the_content_alone(served):
    with served.saying(f"<think>\na\nb\n</think>\n\n{HERMES}\nOne.\nTwo."):
        found = ask(served, tools=TOOLS, stop=["\n", "name"])
        assert found == ("a\nb", "One.", CALLS, "tool_calls")
        assert ask(served, tools=TOOLS, stop="</tool_call>")[1:] == (None, CALLS[:1], "tool_calls")
    with served.saying("<think>b</think>abab"):
        assert ask(served, stop="b", extra_body={"min_tokens": 5}) == ("b", "aba", [], "stop")
        reply = served.chat(stop="ba", extra_body={"include_stop_str_in_output": True})
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("aba", 6)


@pytest.mark.parametrize("before", ["", "So."])
def test_a_stop_string_can_begin_in_the_space_after_a_call(served, before):
    def content(stop, **more):
        *_, text, calls, _ = ask(served, tools=TOOLS, stop=stop, extra_body=more)
        assert calls == CALLS[1:]
        return (text or "").removeprefix(before).strip()

    with served.saying(f"{before}{hermes(MEANT[1])}\n\nResult: 1"):
        assert content(["\n\n", "\nResult:"]) == ""
        assert content("\nResult:", include_stop_str_in_output=True) == "Result:"
        assert content(["\nResults", "\n\nResult: 12"]) == "Result: 1"


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("<think>red \u9f9c</think>\n\nSo.", 7), (f"<think>ab{HERMES}", 3), ("<think>a", 2), ("a", 0)],
)
def test_usage_counts_the_tokens_of_the_reasoning(served, text, tokens):
    with served.saying(text):
        whole = served.chat(tools=TOOLS, n=2)
        *_, last = served.chat(
            tools=TOOLS, n=2, stream=True, stream_options={"include_usage": True}
        )
    for reply in (whole, last):
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * tokens


def test_tool_choice(served):
    with served.saying(f"<think>\nhm\n</think>\n\nSure.\n{HERMES}"):
        assert ask(served, tools=TOOLS) == ("hm", "Sure.", CALLS, "tool_calls")
        found = ask(served, tools=TOOLS, tool_choice="none")
        assert found == ("hm", f"Sure.\n{HERMES}", [], "stop")
        named = {"type": "function", "function": {"name": "person"}}
        [choice] = served.chat(tools=SMALL_TOOLS, tool_choice=named, seed=0).choices
    check_calls(choice)
    assert [call.function.name for call in choice.message.tool_calls] == ["person"]
    assert (choice.message.reasoning_content, choice.message.content) == ("hm", None)


def test_strict_tools_leave_text_free_and_hold_calls_to_their_schema(served):
    tools = [tool("person", SCHEMAS[0], strict=True)]
    with served.saying("No need {to} call."):
        assert ask(served, tools=tools) == (None, "No need {to} call.", [], "stop")
    quoting = f"Write `<tool_call>`:\n```\n{hermes(MEANT[1])}\n```\nOK?"
    with served.saying(quoting):
        assert ask(served, tools=TOOLS, parallel_tool_calls=False) == (None, quoting, [], "stop")
    with served.saying('Well <tool_call>\n{"name": "nobody", "arguments": {"age": "old"}}'):
        [choice] = served.chat(tools=tools, seed=0).choices
    check_calls(choice)
    assert choice.message.content == "Well"


def test_a_reply_cut_off_inside_a_call_says_length(served):
    with served.saying(HERMES):
        *_, calls, reason = ask(served, tools=TOOLS, max_tokens=50)
    assert (calls, reason) == ([("weather", CALLS[0][1][:5])], "length")


def test_a_call_that_was_cut_can_be_sent_back(cpu_llm):
    template = TEMPLATE.replace("arguments | tojson", "arguments | items | list")
    with Served(cpu_llm, chat_template=template, tool_parser="qwen3_coder") as served:
        with served.saying(qwen3_coder(MEANT[0])):
            message = served.chat(tools=TOOLS, max_tokens=55).choices[0].message
        [call] = message.tool_calls
        assert call.function.arguments.startswith('{"city": "K')
        result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
        assert served.chat([*HELLO, message.model_dump(), result], max_tokens=1).choices


def test_a_schema_applies_after_the_reasoning(served):
    fields = {"response_format": under({"const": 7})}
    opened = {"chat_template_kwargs": {"opening": "<think>\n"}}
    shut = {"chat_template_kwargs": {"opening": "<think>\n\n</think>\n\n"}}
    with served.saying("<think>a \u9f9c b</think>\n\n8"):
        assert ask(served, **fields) == ("a \u9f9c b", "7", [], "stop")
        assert ask(served, **fields, extra_body=shut) == (None, "7", [], "stop")
    with served.saying("a \u9f9c b</think>8"):
        assert ask(served, **fields, extra_body=opened) == ("a \u9f9c b", "7", [], "stop")
        budget = opened | {"thinking_token_budget": 4}  # It ends inside the character.
        assert ask(served, **fields, extra_body=budget) == ("a \ufffd", "7", [], "stop")


def test_a_reply_under_a_schema_cannot_end_while_it_reasons(served):
    close = served.llm.tokenizer.encode("</think>8", False)
    with served.saying([tiny.THINK, tiny.EOS, *close]):
        assert ask(served, response_format=under({"const": 7}))[1:] == ("7", [], "stop")


def test_mistrals_reasoning_is_between_special_tokens_of_its_own(make_llm, tmp_path):
    path = tiny.write_model(tmp_path) / "tokenizer.json"
    definition = json.loads(path.read_text().replace("<think>", "[THINK]"))
    for added in definition["added_tokens"]:
        added["special"] = True
    path.write_text(json.dumps(definition).replace("</think>", "[/THINK]"))
    with (
        Served(make_llm(folder=tmp_path), reasoning_parser="mistral") as served,
        served.saying("[THINK]a b[/THINK]8"),
    ):
        assert ask(served) == ("a b", "8", [], "stop")
        fields = {"response_format": under({"const": 7})}
        assert ask(served, **fields) == ("a b", "7", [], "stop")
        budget = {"thinking_token_budget": 1}
        assert ask(served, **fields, extra_body=budget) == ("a", "7", [], "stop")


def test_the_template_sees_tools_as_sent_and_calls_with_parsed_arguments(served):
    tools = [{"function": {"name": "f", "description": "<é>"}, "type": "function"}]
    with served.saying('<tool_call>{"name": "f", "arguments": {"z":1}}'):
        message = served.chat(tools=tools).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "2"}
    prompts = []
    with served.processing(lambda _, logits, token_ids, *unused: prompts.append(token_ids[0])):
        served.chat([*HELLO, message.model_dump(), result], tools=tools, max_tokens=1)
    expected = json.dumps(tools) + '[user]red[assistant]{"z": 1}[tool]2[assistant]'
    assert served.llm.tokenizer.decode(prompts[0]) == expected
