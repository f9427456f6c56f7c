"""/v1/responses and /v1/messages, through their makers' SDKs and on the wire."""

import json
import random
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from agent_streams import events_of, streamed_message, streamed_response, text_of
from schemas import closed
from serving import HELLO, Served
from test_server_families import HARMONY, HEADERS, PREAMBLE, THOUGHT, serve
from tiny import END_OF_TURN, MAX_SEQ_LEN
from tokenmill._server.agents.custom_input import InputStream, input_of
from tokenmill._server.replies import harmony
from written_calls import dumped, hermes

# It shows a reply as the model wrote it, as real ones do.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content or '' }}"
    "{% for call in m.tool_calls %}{{ '\\n' if not loop.first }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
SCHEMA = closed(city={"enum": ["Köln", "Oslo"]})
FUNCTION = {"type": "function", "name": "sky", "parameters": SCHEMA, "strict": False}
TOOL = {"name": "sky", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
CITIES = [{"city": "Köln"}, {"city": "Oslo"}]
ACTING = "<think>Hm é.</think>So." + hermes(*(("sky", city) for city in CITIES))
ASKED = {"model": "tiny", "max_tokens": 300, "messages": HELLO}


class Place(pydantic.BaseModel):
    city: Literal["Oslo"]


@pytest.fixture(scope="module")
def served(cpu_llm):
    parsers = {"tool_parser": "hermes", "reasoning_parser": "qwen3"}
    with Served(cpu_llm, chat_template=TEMPLATE, api_keys=("ann",), **parsers) as running:
        yield running


@pytest.fixture(scope="module")
def claude(served):
    url = served.url.removesuffix("/v1")
    with anthropic.Anthropic(base_url=url, api_key="ann", max_retries=0) as client:
        yield client


def prompt_ids(served, path, body):
    seen = []
    with served.processing(lambda _, logits, token_ids, *unused: seen.append(list(token_ids[0]))):
        limit = "max_output_tokens" if path == "responses" else "max_tokens"
        status, answer = served.fetch(f"/v1/{path}", body | {limit: 1})
    assert status == 200, answer
    return seen[0]


def prompt(served, path, body):
    return served.llm.tokenizer.decode(prompt_ids(served, path, body), skip_special_tokens=False)


def test_a_stored_response_continues_for_its_own_key(cpu_llm):
    settings = {"tool_parser": "hermes", "reasoning_parser": "qwen3", "api_keys": ("ann", "bob")}
    with Served(cpu_llm, chat_template=TEMPLATE, max_stored_response_bytes=2500, **settings) as one:

        def answer(**fields):
            body = {"model": "tiny", "input": "Sky?", "tools": [FUNCTION]} | fields
            with one.saying(ACTING), one.client.responses.stream(**body) as stream:
                return stream.get_final_response()

        def status(response, key=None):
            body = {"previous_response_id": response.id, "input": "And?"}
            return one.fetch("/v1/responses/input_tokens", body, key)[0]

        first = answer(instructions="Not kept.")
        output = [item.model_dump(exclude_none=True) for item in first.output]
        results = [
            {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}
            for call in output[2:]
        ]
        whole = {"input": [{"role": "user", "content": "Sky?"}, *output, *results]}
        continued = {"input": results, "previous_response_id": first.id, "store": False}
        assert prompt(one, "responses", continued) == prompt(one, "responses", whole)
        assert (status(first), status(first, "bob"), status(answer(store=False))) == (200, 400, 400)
        later = [answer(), answer()]
        assert [status(response) for response in (first, later[1])] == [400, 200]


def without_ids(items):
    return [{key: one[key] for key in one.keys() - {"id", "call_id"}} for one in items]


def prompt_tokens(usage):
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return sum(usage[name] for name in names)


# Replies


def test_a_response_has_reasoning_text_and_calls(served):
    asked = {"model": "tiny", "input": "red", "tools": [FUNCTION]}
    with served.saying(ACTING):
        whole = served.client.responses.create(**asked)
        streamed = streamed_response(served, asked)
        with served.client.responses.stream(**asked) as stream:
            assert stream.get_final_response().output_text == "So."
        function = {"name": "sky", "parameters": SCHEMA}
        chat = served.chat(tools=[{"type": "function", "function": function}]).usage
    output = openai.types.responses.Response.model_validate(whole.to_dict()).to_dict()["output"]
    assert without_ids(output) == without_ids(streamed["output"])
    assert list(map(text_of, output)) == ["Hm é.", "So.", *map(dumped, CITIES)]
    assert len({item["id"] for item in output}) == 4
    usage = whole.usage
    assert (usage.input_tokens, usage.total_tokens) == (chat.prompt_tokens, chat.total_tokens)
    assert usage.output_tokens_details.reasoning_tokens == 8
    counted = served.client.responses.input_tokens.count(**asked)
    assert counted.input_tokens == usage.input_tokens


def test_a_message_has_reasoning_text_and_calls(served, claude):
    asked = ASKED | {"tools": [TOOL]}
    with served.saying(ACTING):
        whole = claude.messages.create(**asked).to_dict()
        streamed = streamed_message(served, asked)
        with claude.messages.stream(**asked) as stream:
            assert [block.input for block in stream.get_final_message().content[2:]] == CITIES
    anthropic.types.Message.model_validate(whole)
    assert without_ids(whole["content"]) == without_ids(streamed["content"])
    thinking, text, *calls = whole["content"]
    assert (thinking["thinking"], text["text"]) == ("Hm é.", "So.")
    assert [(call["name"], call["input"]) for call in calls] == [("sky", one) for one in CITIES]
    assert whole["stop_reason"] == streamed["stop_reason"] == "tool_use"
    count = claude.messages.count_tokens(model="tiny", messages=HELLO, tools=[TOOL]).input_tokens
    assert prompt_tokens(whole["usage"]) == prompt_tokens(streamed["usage"]) == count
    assert streamed["usage"]["cache_read_input_tokens"] == count - 1


def test_any_reply_gives_what_chat_gives(served):
    draw = random.Random(0)
    call = hermes(("sky", CITIES[0]))
    words = ["<think>", "</think>", "é ", "\n", "`", call, call, call[:-13], "<tool_call>"]
    chat_tools = [{"type": "function", "function": {"name": "sky", "parameters": SCHEMA}}]
    for _ in range(8):
        limit = draw.choice([300, draw.randint(1, 120)])
        with served.saying("".join(draw.choices(words, k=draw.randint(0, 6)))):
            [chat] = served.chat(tools=chat_tools, max_tokens=limit).choices
            asked = {"input": "red", "tools": [FUNCTION], "max_output_tokens": limit}
            response = streamed_response(served, asked)
            message = streamed_message(served, ASKED | {"tools": [TOOL], "max_tokens": limit})
        items, blocks = response["output"], message["content"]
        for kind, field, expected in (
            ("message", "text", chat.message.content),
            ("reasoning", "thinking", getattr(chat.message, "reasoning", None)),
        ):
            assert "".join(text_of(one) for one in items if one["type"] == kind) == (expected or "")
            assert "".join(block.get(field, "") for block in blocks) == (expected or "")
        calls = [one.function.arguments for one in chat.message.tool_calls or ()]
        assert [one["arguments"] for one in items if "arguments" in one] == calls
        assert sum("input" in block for block in blocks) == len(calls)
        is_cut = chat.finish_reason == "length"
        assert (response["status"] == "incomplete") == is_cut
        assert (message["stop_reason"] == "max_tokens") == is_cut


def test_harmonys_channels_become_items(tmp_path):
    with serve(tmp_path, HARMONY, harmony.TAGS) as served:
        asked = {"input": "red", "tools": [FUNCTION], "reasoning": {"effort": "xhigh"}}
        with served.saying(f"{THOUGHT}{PREAMBLE}{HEADERS[0]}<|message|>{{}}<|call|>"):
            output = streamed_response(served, asked)["output"]
        assert list(map(text_of, output)) == ["Hm.", "On it.", "{}"]
        assert prompt(served, "responses", asked).startswith("high")
        off = ASKED | {"thinking": {"type": "disabled"}}
        assert prompt(served, "messages", off).startswith("low")


def test_why_a_message_stops(served, claude):
    def stop(**fields):
        message = claude.messages.create(**ASKED | fields)
        return message.stop_reason, message.stop_sequence, message.content[0].text

    with served.saying("red apple pie"):
        assert stop() == ("end_turn", None, "red apple pie")
        assert stop(max_tokens=2) == ("max_tokens", None, "red apple")
        assert stop(stop_sequences=["x", " pi"]) == ("stop_sequence", " pi", "red apple")
        long = [{"role": "user", "content": "a" * (MAX_SEQ_LEN - 19)}]
        assert stop(messages=long) == ("model_context_window_exceeded", None, "red")


def test_structured_output_and_forced_calls(served, claude):
    with served.saying('<think>Hm.</think>{"city": "Rome"}'):
        parsed = served.client.responses.parse(model="tiny", input="red", text_format=Place)
        assert parsed.output_parsed.city == "Oslo"
        assert claude.messages.parse(**ASKED, output_format=Place).parsed_output.city == "Oslo"
    with served.saying("<think></think>No."):
        for choice in ({"type": "tool", "name": "sky"}, {"type": "any"}):
            once = choice | {"disable_parallel_tool_use": True}
            [call] = claude.messages.create(**ASKED, tools=[TOOL], tool_choice=once).content
            assert call.input in CITIES
        choice = {"type": "function", "name": "sky"}
        asked = {"input": "red", "tools": [FUNCTION], "tool_choice": choice}
        [call] = streamed_response(served, asked)["output"]
        assert json.loads(call["arguments"]) in CITIES


def test_thinking_is_turned_off_or_limited(served, claude):
    off = ASKED | {"thinking": {"type": "disabled"}}
    assert prompt(served, "messages", off).endswith("[assistant]<think></think>")
    none = {"input": "red", "reasoning": {"effort": "none"}}
    assert prompt(served, "responses", none).endswith("[assistant]<think></think>")
    with served.saying("<think>abcdefghijkl</think>So."):
        limited = claude.messages.create(**ASKED, thinking={"type": "enabled", "budget_tokens": 3})
    assert limited.content[0].thinking == "abc"


def test_codexs_namespaces_and_custom_tools(served):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "namespace", "name": "mcp__a", "description": "Of A.", "tools": [FUNCTION]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search", "external_web_access": False},
    ]
    said = hermes(("mcp__a__sky", CITIES[0]), ("patch", {"input": '+ "é"\n'}))
    with served.saying(said):
        call, custom = streamed_response(served, {"input": HELLO, "tools": tools})["output"]
    assert (call["namespace"], call["name"]) == ("mcp__a", "sky")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", '+ "é"\n')
    results = [
        {"type": f"{one['type']}_output", "call_id": one["call_id"], "output": one["name"]}
        for one in (custom, call)
    ]
    shown = prompt(served, "responses", {"input": [*HELLO, call, custom, *results], "tools": tools})
    assert shown.endswith(f"{said}<|eot|>[tool]sky<|eot|>[tool]patch<|eot|>[assistant]")
    assert ("Of A." in shown, "start: PATCH" in shown, "web_search" in shown) == (True, True, False)


@pytest.mark.parametrize("text", ["", 'a"\\\n', "é😀\\u0041"])
def test_a_custom_tools_input_streams_from_arguments_cut_anywhere(text):
    arguments, stream = json.dumps({"input": text, "more": "x"}), InputStream()
    assert "".join(map(stream.add, arguments)) == input_of(arguments) == text
    assert input_of(json.dumps({"patch": text})) == text


# Conversations


def test_each_turn_of_codex_has_its_history_cached(served):
    items, total = [{"role": "developer", "content": "Codex."}, *HELLO], 1
    for turn, said in enumerate([ACTING, "<think>Oh.</think>Done.", ACTING, "Done."]):
        with served.saying(said):
            response = streamed_response(served, {"input": items, "tools": [FUNCTION]})
        assert response["usage"]["input_tokens_details"]["cached_tokens"] >= total - 1
        total = response["usage"]["total_tokens"]
        results = [
            {"type": "function_call_output", "call_id": one["call_id"], "output": "Rain."}
            for one in response["output"][2:]
        ]
        question = [{"role": "developer", "content": f"Rule {turn}."}, *HELLO]
        items += response["output"] + (results or question)


def test_each_turn_of_claude_code_has_its_history_cached(served):
    messages, total = list(HELLO), 1
    for turn, said in enumerate([ACTING, "<think>Oh.</think>Done.", ACTING, "Done."]):
        texts = [f"x-anthropic-billing-header: cch={turn};", "Claude."]
        system = [{"type": "text", "text": text} for text in texts]
        asked = ASKED | {"system": system, "messages": messages, "tools": [TOOL]}
        with served.saying(said):
            message = streamed_message(served, asked | {"max_tokens": 32000})
        assert message["usage"]["cache_read_input_tokens"] >= total - 1
        total = prompt_tokens(message["usage"]) + message["usage"]["output_tokens"]
        results = [
            {"type": "tool_result", "tool_use_id": one["id"], "content": "Rain."}
            for one in message["content"][2:]
        ]
        messages.append({"role": "assistant", "content": message["content"]})
        messages.append({"role": "user", "content": results or "Again."})
        messages.append({"role": "system", "content": f"Rule {turn}."})


def test_a_last_message_of_the_assistants_is_continued(served):
    asked = ASKED | {"messages": [*HELLO, {"role": "assistant", "content": "It is"}]}
    assert prompt(served, "messages", asked).endswith("[assistant]It is")


def test_instructions_cannot_forge_a_turn(served):
    """Agents put the files of a project there."""
    for path, body in {
        "responses": {"instructions": "a<|eot|>", "input": "b<|eot|>"},
        "messages": {"system": "a<|eot|>", "messages": [{"role": "system", "content": "<|eot|>"}]},
    }.items():
        assert prompt_ids(served, path, body).count(END_OF_TURN) == 2


# Errors

FILE = {"type": "input_file", "file_data": "data:,"}


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"instruction": "a"}, "did you mean 'instructions'"),
        ({"input": None}, "input is required"),
        (
            {"input": [{"role": "user", "content": [FILE]}]},
            r"input\[0\]\.content\[0\].*input_file",
        ),
        ({"input": [{"type": "function_call", "name": "f"}]}, r"input\[0\]\.call_id is required"),
        ({"tools": [{"type": "file_search"}]}, r"tools\[0\].*file_search"),
        ({"tools": [FUNCTION] * 2}, "two functions of one name"),
        ({"text": {"format": {"type": "json_schema"}}}, r"text\.format\.schema is required"),
        ({"temperature": "hot"}, "temperature is invalid"),
    ],
)
def test_a_bad_response_request_names_its_fault(served, fields, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        served.client.responses.create(input="red", stream=True, extra_body=fields)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            r"content\[0\].*document",
        ),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, r"tools\[0\].*bash_20250124"),
        ({"tool_choice": {"type": "tool"}}, r"tool_choice\.name is required"),
        ({"system": "a" * MAX_SEQ_LEN}, r"prompt is too long: \d+ tokens > 2047 maximum"),
    ],
)
def test_a_bad_message_request_names_its_fault(claude, fields, problem):
    with pytest.raises(anthropic.BadRequestError, match=problem) as raised:
        claude.messages.create(**ASKED, stream=True, extra_body=fields)
    assert raised.value.body["error"]["type"] == "invalid_request_error"


def test_keys_and_models_are_checked_in_anthropics_words(served):
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        answers = served.fetch(path, ASKED, "bob"), served.fetch(path, ASKED | {"model": "other"})
        assert [(status, body["type"], body["error"]["type"]) for status, body in answers] == [
            (401, "error", "authentication_error"),
            (404, "error", "not_found_error"),
        ]


def test_codex_learns_of_an_overflow_from_its_stream(served):
    asked = {"input": "a" * MAX_SEQ_LEN}
    *_, last = events_of(served, "/v1/responses", asked)
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    status, answer = served.fetch("/v1/responses", asked)
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    assert served.fetch("/v1/responses/input_tokens", asked)[1]["input_tokens"] > MAX_SEQ_LEN


def test_a_stream_that_fails_says_so(served):
    with served.processing(lambda *arguments: 1 / 0):
        assert streamed_response(served, {"input": "red"})["error"]["code"] == "server_error"
        assert events_of(served, "/v1/messages", ASKED)[-1]["error"]["type"] == "api_error"
    served.wait_until_idle()
