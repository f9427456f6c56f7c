"""Structured output, tools and reasoning over HTTP."""

import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import AddedToken

import tiny
from schemas import SCHEMAS, closed
from serving import HELLO, Served
from test_server_parsers import CALLS, HERMES, WRITTEN, keyed
from tokenmill._server.tool_formats import TOOL_FORMATS

TEMPLATE = (
    "{{ tools | tojson(ensure_ascii=true) }}{% for message in messages %}"
    "[{{ message.role }}]{{ message.content + '' }}{% for call in message.tool_calls %}"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}[assistant]{{ opening }}"
)
WEATHER = closed(city={"type": "string", "maxLength": 30}, at={"type": "object"})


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


@pytest.mark.parametrize("parser", ["hermes", "llama3", "mistral", "deepseek_v3", "deepseek_v31"])
def test_each_format_is_read_and_can_be_forced(make_llm, tmp_path, parser):
    """With its tags as special tokens, as Llama's and Mistral's are."""
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens([AddedToken(tag) for tag in TOOL_FORMATS[parser].tags])
    llm = make_llm(folder=tiny.write_model(tmp_path, tokenizer))
    calls = [
        (name, arguments.replace("</tool_call>", "").replace("\\u00f6", "ö"))
        for name, arguments in CALLS
    ]
    strict = [tool("weather", WEATHER, strict=True), tool("now")]
    with Served(llm, chat_template=TEMPLATE, tool_parser=parser) as served:
        for text in [text for name, text in WRITTEN if name == parser]:
            with served.saying(text.replace(CALLS[0][1], calls[0][1])):
                for fields in ({}, {"tool_choice": "required"}, {"tools": strict}):
                    assert ask(served, **{"tools": TOOLS} | fields) == (
                        None,
                        None,
                        calls,
                        "tool_calls",
                    )
        person = [tool("person", SCHEMAS[0], strict=True)]
        mark = TOOL_FORMATS[parser].styles[-1].mark
        with served.saying(f'<|eot|>So{mark}{{"name": "person", "arguments": {{}}}}'):
            [choice] = served.chat(tools=person, parallel_tool_calls=False, seed=0).choices
        check_calls(choice)
        fields = {"tools": SMALL_TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        for choice in served.chat(n=4, seed=0, **fields).choices:
            check_calls(choice)
            assert (choice.message.content, len(choice.message.tool_calls)) == (None, 1)


def test_glms_calls_are_read_from_special_tokens_and_forced_as_json(make_llm, tmp_path):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_special_tokens(list(TOOL_FORMATS["glm4"].tags))
    llm = make_llm(folder=tiny.write_model(tmp_path, tokenizer))
    with Served(llm, chat_template=TEMPLATE, tool_parser="glm4") as served:
        with served.saying(keyed("weather", city=7)):
            assert ask(served, tools=TOOLS)[2:] == ([("weather", '{"city": "7"}')], "tool_calls")
        named = {"type": "function", "function": {"name": "person"}}
        check_calls(served.chat(tools=SMALL_TOOLS, tool_choice=named, seed=0).choices[0])


def test_tool_choice(served):
    with served.saying(f"<think>\nhm\n</think>\n\nSure.\n{HERMES}"):
        assert ask(served, tools=TOOLS) == ("hm", "Sure.", CALLS, "tool_calls")
        assert ask(served, tools=TOOLS, tool_choice="none") == (
            "hm",
            f"Sure.\n{HERMES}",
            [],
            "stop",
        )
        named = {"type": "function", "function": {"name": "person"}}
        [choice] = served.chat(tools=SMALL_TOOLS, tool_choice=named, seed=0).choices
    check_calls(choice)
    assert [call.function.name for call in choice.message.tool_calls] == ["person"]
    assert (choice.message.reasoning_content, choice.message.content) == ("hm", None)


def test_strict_tools_leave_text_free_and_hold_calls_to_their_schema(served):
    tools = [tool("person", SCHEMAS[0], strict=True)]
    with served.saying("No need {to} call."):
        assert ask(served, tools=tools) == (None, "No need {to} call.", [], "stop")
    with served.saying('Well <tool_call>\n{"name": "nobody", "arguments": {"age": "old"}}'):
        [choice] = served.chat(tools=tools, seed=0).choices
    check_calls(choice)
    assert choice.message.content == "Well"


def test_a_reply_cut_off_inside_a_call_says_length(served):
    with served.saying(HERMES):
        *_, calls, reason = ask(served, tools=TOOLS, max_tokens=50)
    assert (calls, reason) == ([("weather", CALLS[0][1][:5])], "length")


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


def test_a_template_that_joins_text_gets_arguments_as_sent_and_no_null(cpu_llm):
    template = (
        "{% for m in messages %}{{ m.content + m.tool_calls[0].function.arguments }}{% endfor %}"
    )
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"z":1}'}}
    prompts = []
    with (
        Served(cpu_llm, chat_template=template) as served,
        served.processing(lambda *row: prompts.append(row[2][0])),
    ):
        served.chat([{"role": "assistant", "content": None, "tool_calls": [call]}], max_tokens=1)
    assert cpu_llm.tokenizer.decode(prompts[0]) == '{"z":1}'
