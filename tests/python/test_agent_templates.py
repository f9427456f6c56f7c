"""An agent's prompt only grows, whatever the habits of its model's template."""

import types

import pytest

from tokenmill._server import bodies
from tokenmill._server.agents.messages_body import CountBody
from tokenmill._server.agents.responses_body import ResponsesBody
from tokenmill._server.chat_reply import prompt_tokens
from tokenmill._server.settings import ServerSettings
from tokenmill._text.conversation import render_chat


def template(before="", each="", thinks="true", shows="true"):
    """`ns.asked` is the place of the user's last message."""
    return (
        "{% set ns = namespace(asked=-1) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}{{ tools | length if tools }}"
        f"{before}{{% for m in messages %}}{{% set was = loop.previtem.role if not loop.first %}}"
        f"{{% if {shows} %}}[{{{{ m.role }}}}]{each}{{{{ m.reasoning_content if {thinks} }}}}"
        "{{ m.content or '' }}{% for call in m.tool_calls %}{{ call.function | tojson }}"
        "{% endfor %}{% endif %}{% endfor %}[assistant]"
    )


def refusing(condition):
    return f"{{{{ raise_exception('no') if {condition} }}}}"


LATE = "m.role == 'system' and not loop.first"
RECENT = "loop.index0 > ns.asked"
FORGETFUL = template(each=refusing(LATE), thinks=RECENT)
MOVING = template(
    each=refusing(f"{LATE} or m.role == was == 'user'")
    + "{{ messages[0].content if loop.last and messages[0].role + m.role == 'systemuser' }}",
    shows="m.role != 'system' or not loop.first",
)
HABITS = {
    "takes any order": template(),
    "refuses late instructions, as Qwen3.5's": template(each=refusing(LATE)),
    "drops late instructions, as gpt-oss's": template(shows=f"not ({LATE})"),
    "hoists instructions, as DeepSeek's": template(
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
        shows="m.role != 'system'",
    ),
    "needs turns to alternate, as Gemma's": template(
        each=refusing("m.role == 'system' or m.role == was == 'user'")
    ),
    "needs a reply after results, as Mistral's": template(
        each=refusing("was == 'tool' and m.role in ('user', 'system')")
    ),
    "moves instructions to the end, as Mistral Nemo's": MOVING,
    "keeps reasoning on request, as Qwen3.6's": template(
        each=refusing(LATE), thinks=f"preserve_thinking or {RECENT}"
    ),
    "keeps reasoning on request, as GLM-4.7's": template(
        thinks=f"clear_thinking is false or {RECENT}"
    ),
}
# What is added before each request. The last begins the user's second question.
STEPS = [
    [("system", "w0"), ("system", "w1"), ("user", "w2"), ("user", "w3")],
    [("reasoning", "w4"), ("assistant", "w5"), ("call", "w6"), ("result", "w7")],
    [("reasoning", "w8"), ("call", "w9"), ("result", "wa"), ("system", "wb")],
    [("reasoning", "wc"), ("call", "wd"), ("result", "we")],
    [("reasoning", "wf"), ("assistant", "wg"), ("system", "wh"), ("user", "wi")],
]


def as_responses(entries):
    def item(kind, word):
        return {
            "reasoning": {
                "type": "reasoning",
                "content": [{"type": "reasoning_text", "text": word}],
            },
            "call": {"type": "function_call", "call_id": "c", "name": word, "arguments": "{}"},
            "result": {"type": "function_call_output", "call_id": "c", "output": word},
        }.get(kind, {"role": kind.replace("system", "developer"), "content": word})

    tools = [{"type": "function", "name": "f"}]
    return bodies.check(ResponsesBody, {"input": [item(*one) for one in entries], "tools": tools})


def as_messages(entries):
    def message(kind, word):
        role, block = {
            "reasoning": ("assistant", {"type": "thinking", "thinking": word}),
            "call": ("assistant", {"type": "tool_use", "id": "c", "name": word, "input": {}}),
            "result": ("user", {"type": "tool_result", "tool_use_id": "c", "content": word}),
        }.get(kind, (kind, {"type": "text", "text": word}))
        return {"role": role, "content": [block]}

    tools = [{"name": "f", "input_schema": {}}]
    return bodies.check(CountBody, {"messages": [message(*one) for one in entries], "tools": tools})


def prompt_of(llm, body, **settings):
    settings = ServerSettings(model_names=("tiny",), **settings)
    model = types.SimpleNamespace(facts=llm._model, tokenizer=llm.tokenizer, settings=settings)
    chat = bodies.check(bodies.ChatBody, body.as_chat(model))
    return llm.tokenizer.decode(prompt_tokens(model, chat))


def check_growth(llm, as_body, steps, **settings):
    entries, before = [], ""
    for step in steps:
        entries += step
        prompt = prompt_of(llm, as_body(entries), **settings)
        assert prompt.startswith(before)
        assert sorted(entries, key=lambda entry: prompt.index(entry[1])) == entries
        before = prompt


@pytest.mark.parametrize("as_body", [as_responses, as_messages])
@pytest.mark.parametrize("habit", HABITS)
def test_a_prompt_begins_with_the_last_and_has_everything_in_order(cpu_llm, habit, as_body):
    check_growth(cpu_llm, as_body, STEPS, chat_template=HABITS[habit])


@pytest.mark.parametrize("as_body", [as_responses, as_messages])
def test_only_a_question_makes_a_template_forget_reasoning(cpu_llm, as_body):
    check_growth(cpu_llm, as_body, STEPS[:-1], chat_template=FORGETFUL)


def test_a_template_that_prints_arguments_as_they_are_prints_json(cpu_llm):
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": None}}
    body = bodies.check(CountBody, {"messages": [{"role": "assistant", "content": [call]}]})
    source = "{% for call in messages[0].tool_calls %}{{ call.function.arguments }}{% endfor %}"
    assert prompt_of(cpu_llm, body, chat_template=source) == '{"a": null}'


def test_the_operator_can_let_a_template_forget_reasoning(cpu_llm):
    source, off = template(thinks=f"preserve_thinking or {RECENT}"), {"preserve_thinking": False}
    with pytest.raises(AssertionError):
        check_growth(cpu_llm, as_messages, STEPS, chat_template=source, chat_template_kwargs=off)


def test_chat_keeps_instructions_that_a_template_shows_only_beside_a_question(cpu_llm):
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "A"},
        {"role": "user", "content": "B"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "C"},
    ]
    assert render_chat(cpu_llm.tokenizer, messages, chat_template=MOVING).startswith("[user]A\n\nB")
