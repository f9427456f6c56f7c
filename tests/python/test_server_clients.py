"""The fields that vLLM's clients, gateways and trainers send, on a server with vLLM's flags."""

import json
import re

import openai
import pytest

import tiny
from serving import HELLO, Served
from test_lora import write_adapter
from test_server_process import started

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TEMPLATE = "{{ mood }}{{ tools | tojson if tools }}" + tiny.TEMPLATE
TOOL = {"type": "function", "function": {"name": "look"}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
CHOICES = ["a.b", "c|d", "(é) [x]\\", "a b\n#&~-"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    model = tiny.write_model(folder / "model", tokenizer_config={"chat_template": TEMPLATE})
    flags = "--load-format dummy --device cpu --cpu-threads 1 --max-model-len 200 --enforce-eager"
    flags += (
        f" --served-model-name tiny other --enable-lora --lora-modules sql={write_adapter(folder)}"
    )
    flags += " --default-chat-template-kwargs.mood CALM --enable-auto-tool-choice"
    with started(model, flags) as (_, endpoint, _):
        yield endpoint


def ok(served, path, body):
    status, answer = served.fetch(path, body)
    assert status == 200, answer
    return answer


def chunks(served, path, body):
    *events, last = ok(served, path, body | {"stream": True}).strip().split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def prompt_of(served, **fields):
    tokens = ok(served, "/tokenize", {"messages": HELLO} | fields)["tokens"]
    return ok(served, "/detokenize", {"tokens": tokens})["prompt"]


def test_every_name_and_adapter_is_listed_and_answers(served):
    cards = ok(served, "/v1/models", None)["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [
        ("tiny", None),
        ("other", None),
        ("sql", "tiny"),
    ]
    assert served.client.models.retrieve("other").max_model_len == 200
    first, second, adapted = (
        served.complete(model=card["id"], temperature=0, logprobs=0) for card in cards
    )
    assert first.choices == second.choices != adapted.choices
    assert (second.model, adapted.model) == ("tiny", "sql")


def test_a_request_outranks_the_templates_default_variables(served):
    assert prompt_of(served).startswith("CALM<s>")
    assert prompt_of(served, chat_template_kwargs={"mood": "GLAD"}).startswith("GLAD<s>")


def test_tokenize_counts_a_chat_even_beyond_the_context(served):
    body = {"messages": HELLO, "tools": [TOOL], "tool_choice": "none"}
    reply = ok(served, CHAT, body | {"max_tokens": 1, "return_token_ids": True})
    assert ok(served, "/tokenize", body)["tokens"] == reply["prompt_token_ids"]
    long = {"messages": [{"role": "user", "content": "z" * 300}]}
    assert ok(served, "/tokenize", long)["count"] > 300


def test_hints_change_neither_prompt_nor_reply(served):
    plain = {"messages": HELLO, "tools": [TOOL], "tool_choice": "none", "seed": 1}
    plain |= {"max_tokens": 8, "return_token_ids": True}
    hints = {"store": True, "service_tier": "flex", "verbosity": "low", "priority": 0}
    hints |= {"reasoning_effort": "low", "prompt_cache_retention": "24h"}
    hints |= {"tools": [TOOL | {"cache_control": {"type": "ephemeral"}}]}
    hints |= {"request_id": "a", "spaces_between_special_tokens": False}
    expected, found = (ok(served, CHAT, body) for body in (plain, plain | hints))
    for name in ("choices", "prompt_token_ids"):
        assert found[name] == expected[name]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": CITY}, r'\{\s*"city"\s*:\s*"Oslo"\s*\}'),
        ({"structured_outputs": {"json": json.dumps(CITY)}}, r'\{\s*"city"\s*:\s*"Oslo"\s*\}'),
        ({"guided_regex": "[0-9]{3}"}, r"\d{3}"),
        ({"structured_outputs": {"grammar": 'root ::= "yes" | "no"'}}, "yes|no"),
    ],
)
def test_vllms_guides_hold_on_both_routes(served, fields, pattern):
    fields = {"max_tokens": 100, "seed": 0, "extra_body": fields}
    assert re.fullmatch(pattern, served.chat(**fields).choices[0].message.content)
    assert re.fullmatch(pattern, served.complete(**fields).choices[0].text)


def test_choices_are_plain_text(served):
    reply = served.chat(n=32, seed=0, temperature=2, extra_body={"guided_choice": CHOICES})
    assert {choice.message.content for choice in reply.choices} <= set(CHOICES)
    for one in CHOICES:
        reply = served.chat(extra_body={"structured_outputs": {"choice": [one]}})
        assert reply.choices[0].message.content == one


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regx": "a"}}, "structured_outputs.regx"),
        ({"guided_choice": []}, "guided_choice"),
        ({"stor": True}, "stor"),
    ],
)
def test_a_wrong_field_is_named(served, fields, param):
    status, answer = served.fetch(CHAT, {"messages": HELLO} | fields)
    assert (status, answer["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_token_ids_of_a_stream_add_up_to_the_replys(served, path):
    body = {"messages": HELLO} if path == CHAT else {"prompt": "red"}
    body |= {"n": 2, "seed": 3, "max_tokens": 9, "ignore_eos": True}
    assert "token_ids" not in json.dumps(ok(served, path, body))
    body["return_token_ids"] = True
    whole, stream = ok(served, path, body), chunks(served, path, body)
    holders = (whole, stream[0]) if path == CHAT else (whole["choices"][1], stream[0]["choices"][0])
    prompt, streamed = (holder["prompt_token_ids"] for holder in holders)
    assert prompt == streamed
    assert len(prompt) == whole["usage"]["prompt_tokens"]
    assert json.dumps(stream).count("prompt_token_ids") == (1 if path == CHAT else 2)
    pieces = [choice for chunk in stream for choice in chunk["choices"]]
    for choice in whole["choices"]:
        ids = [
            one for part in pieces if part["index"] == choice["index"] for one in part["token_ids"]
        ]
        assert (ids, len(ids)) == (choice["token_ids"], 9)


def test_log_probabilities_name_tokens_by_id_on_request(served):
    body = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    [choice] = ok(served, TEXT, body | {"prompt": "red", "logprobs": 1})["choices"]
    names = [f"token_id:{token}" for token in choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == names
    assert [name for top in choice["logprobs"]["top_logprobs"] for name in top] == names
    [choice] = ok(served, CHAT, body | {"messages": HELLO, "logprobs": True})["choices"]
    names = [f"token_id:{token}" for token in choice["token_ids"]]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == names


def test_reasoning_has_both_names_unless_it_is_left_out(cpu_llm):
    with Served(cpu_llm, reasoning_parser="qwen3") as served, served.saying("<think>hm</think>ok"):
        for wanted, thoughts in ((True, ["hm", "hm"]), (False, [None, None])):
            [choice] = ok(served, CHAT, {"messages": HELLO, "include_reasoning": wanted})["choices"]
            fields = map(choice["message"].get, ("reasoning", "reasoning_content", "content"))
            assert list(fields) == [*thoughts, "ok"]


@pytest.mark.parametrize("prompt", [[7] * 200, "z" * 90_000], ids=["ids", "text"])
def test_an_overflow_has_the_words_that_gateways_know(served, prompt):
    with pytest.raises(
        openai.BadRequestError, match=r"prompt is too long: \d+ tokens > 199"
    ) as got:
        served.complete(prompt, stream=True)
    assert got.value.code == "context_length_exceeded"
