"""OpenAI's messages, put in the form that a given chat template takes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill._text.chat_template import JsonObject
from tokenmill._text.chat_template import render as render_template
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.tokenizer import Conversation, Tokenizer, check_conversation

Message = dict[str, Any]
_Render = Callable[[list[Message]], ChatPrompt]


def render_chat(tokenizer: Tokenizer, conversation: Conversation, **options: Any) -> ChatPrompt:
    """`options` are those of `Tokenizer.apply_chat_template`."""
    check_conversation(conversation)
    has_tools = options.get("tools") is not None
    template = tokenizer._choose_template(options.pop("chat_template", None), has_tools)
    render = functools.partial(
        tokenizer.apply_chat_template, chat_template=template, tokenize=False, **options
    )
    messages = _place_instructions([_plain(message) for message in conversation], template)
    try:
        return _with_fitting_calls(messages, template, render)
    except ValueError:
        # These change what the model reads, so they wait until the template has refused.
        tools = [_with_all_keys(tool) for tool in options["tools"]] if has_tools else None
        knows_calls = _shows_calls(template, None) or _shows_calls(template, "Yes.")
        spelt = messages if knows_calls else _calls_as_text(messages)
        if spelt != messages or tools != options.get("tools"):
            with contextlib.suppress(ValueError):
                return _with_fitting_calls(spelt, template, functools.partial(render, tools=tools))
        raise


def join_parts(parts: Sequence[Any]) -> str:
    """A message's content from its parts, in OpenAI's form."""
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'a part needs type "text" and a text, and one has type {kind!r}')
    return "\n".join(part["text"] for part in parts)


def is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments"), str | dict)
    )


def _plain(given: Mapping[str, Any]) -> Message:
    """Without nulls or parts, which a template would print as Python does."""
    message = {name: value for name, value in given.items() if value is not None}
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    content = message.setdefault("content", None if "tool_calls" in message else "")
    if isinstance(content, list):
        message["content"] = join_parts(content)
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        message["reasoning"] = message["reasoning_content"] = reasoning
    return message


def _with_all_keys(tool: Any) -> Any:
    """OpenAI lets a function leave out what some templates read without asking."""
    if not (isinstance(tool, dict) and isinstance(function := tool.get("function"), dict)):
        return tool
    parameters = function.get("parameters") or {"type": "object"}
    filled = {"description": function.get("description") or ""}
    return tool | {"function": function | filled | {"parameters": {"properties": {}} | parameters}}


# System and developer messages


def _place_instructions(messages: list[Message], template: str) -> list[Message]:
    """Each stays where it is, so that the prompt before it stays cached."""
    if not re.search("""["']developer["']""", template):
        messages = [
            one | {"role": "system"} if one["role"] == "developer" else one for one in messages
        ]
    opening = list(itertools.takewhile(_instructs, messages))
    rest = messages[len(opening) :]
    if len(opening) > 1 and not _shows(template, (opening[0]["role"], opening[-1]["role"], "user")):
        opening = [_joined(opening) | {"role": opening[0]["role"]}]
    late = {one["role"] for one in rest if _instructs(one)}
    if not all(_shows(template, (role, "user", "assistant", role, "user")) for role in late):
        runs = itertools.groupby(rest, lambda one: _instructs(one) or one["role"] == "user")
        rest = []
        for run in (list(run) for _, run in runs):
            rest += [_joined(run) | {"role": "user"}] if any(map(_instructs, run)) else run
    return opening + rest


def _instructs(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _joined(messages: list[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(str(one["content"]) for one in messages)}


@functools.lru_cache(maxsize=64)
def _shows(template: str, roles: tuple[str, ...]) -> bool:
    """Whether the template takes messages of these roles, and drops none of them."""
    messages = [{"role": role, "content": f"Message {at}."} for at, role in enumerate(roles)]
    text = _probe(template, messages)
    return all(message["content"] in text for message in messages)


def _probe(template: str, messages: list[Message]) -> str:
    """Nothing, if the template refuses the messages."""
    variables = {"bos_token": "", "eos_token": "", "tools": None, "add_generation_prompt": True}
    try:
        return render_template(template, {"messages": messages, **variables})
    except ValueError:
        return ""


# Earlier tool calls


def _with_fitting_calls(messages: list[Message], template: str, render: _Render) -> ChatPrompt:
    if any(map(_calls, messages)) and _drops_calls_beside_text(template):
        messages = [part for message in messages for part in _text_then_calls(message)]
    failures, without_calls = [], []
    for form in _forms_of_calls(messages):
        try:
            prompt, may_lack_calls = _with_fitting_content(form, render)
        except ValueError as error:
            failures.append(error)
            continue
        if not (may_lack_calls and _ignores_calls(prompt, form, render)):
            return prompt
        without_calls.append(prompt)
    if without_calls:
        return without_calls[0]
    raise failures[0]


def _forms_of_calls(messages: list[Message]) -> Iterator[list[Message]]:
    """The likeliest first. Most templates take arguments as an object, and DeepSeek's as text."""
    if not any(map(_calls, messages)):
        yield messages
        return
    yield (parsed := _with_arguments(messages, _parsed))
    # A model wrote the arguments, so they may be cut off, or no object at all.
    if (wrapped := _with_arguments(parsed, _wrapped)) != parsed:
        yield wrapped
    yield _with_arguments(messages, _as_text)
    if any(len(_calls(message)) > 1 for message in messages):
        yield _one_call_at_a_time(wrapped)


def _calls(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) and all(map(is_call, calls)) else []


def _with_arguments(messages: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    def converted(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": convert(function["arguments"])}}

    return [
        one | {"tool_calls": list(map(converted, calls))} if (calls := _calls(one)) else one
        for one in messages
    ]


def _parsed(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(arguments.strip() or "{}"), dict):
                str(JsonObject(value)).encode()  # An escape can be half of a character.
                return JsonObject(value)
    return arguments


def _wrapped(arguments: Any) -> Any:
    return arguments if isinstance(arguments, dict) else JsonObject(arguments=arguments)


def _as_text(arguments: Any) -> Any:
    return arguments if isinstance(arguments, str) else str(JsonObject(arguments))


@functools.lru_cache(maxsize=64)
def _shows_calls(template: str, content: str | None) -> bool:
    """Whether the template writes out the calls of a reply that has this content."""

    def shows(arguments: Any) -> bool:
        call = {"id": "123456789", "type": "function"}
        calls = [call | {"function": {"name": "probed_function", "arguments": arguments}}]
        reply = {"role": "assistant", "content": content, "tool_calls": calls}
        return "probed_function" in _probe(template, [{"role": "user", "content": "Go."}, reply])

    return shows({}) or shows("{}")


def _drops_calls_beside_text(template: str) -> bool:
    return _shows_calls(template, None) and not _shows_calls(template, "Yes.")


def _text_then_calls(message: Message) -> list[Message]:
    if not (_calls(message) and message["content"]):
        return [message]
    text = {name: value for name, value in message.items() if name != "tool_calls"}
    return [text, {"role": message["role"], "content": None, "tool_calls": message["tool_calls"]}]


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Llama 3's template takes one call in a message. Each is followed by its result."""
    results: list[dict[Any, Message]] = []  # for each message that is none: those after it, by id
    others: list[Message] = []
    for message in messages:
        key = str(message.get("tool_call_id"))
        if message["role"] == "tool" and others and key not in results[-1]:
            results[-1][key] = message
        else:
            others.append(message)
            results.append({})
    split = []
    for message, after in zip(others, results, strict=True):
        if not _calls(message):
            split.append(message)
        for at, call in enumerate(_calls(message)):
            turn = {"role": message["role"], "content": None} if at else message
            split.append(turn | {"tool_calls": [call]})
            if result := after.pop(str(call.get("id")), None):
                split.append(result)
        split += after.values()
    return split


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """For a template that knows no calls: each as a grammar forces it, and results as a user's."""

    def spelt(message: Message) -> Message:
        functions = (call["function"] for call in _calls(message))
        calls = (JsonObject(name=f["name"], arguments=_parsed(f["arguments"])) for f in functions)
        lines = filter(None, [message["content"], *calls])
        return {"role": message["role"], "content": "\n".join(map(str, lines))}

    turns: list[Message] = []
    runs = itertools.groupby(messages, lambda one: one["role"] in ("user", "tool"))
    for run in (list(run) for _, run in runs):
        if any(one["role"] == "tool" for one in run):
            turns.append({"role": "user", "content": _joined(run)["content"]})
        else:
            turns += [spelt(one) if _calls(one) else one for one in run]
    return turns


def _with_fitting_content(messages: list[Message], render: _Render) -> tuple[ChatPrompt, bool]:
    """Templates differ in whether calls without text have a null content or an empty one.

    Given the other, one fails, another prints "None", and DeepSeek's leaves the calls out.
    The second result says that only one of the two could be rendered.
    """
    if (first := next(filter(_has_only_calls, messages), None)) is None:
        return render(messages), False
    prompts, failures = [], []
    for empty in (None, "") if first["content"] is None else ("", None):
        form = [one | {"content": empty} if _has_only_calls(one) else one for one in messages]
        try:
            prompts.append(render(form))
        except ValueError as error:
            failures.append(error)
    if not prompts:
        raise failures[0]
    names = [call["function"]["name"] for call in _calls(first)[:1]]

    def merit(prompt: str) -> tuple[int, int]:
        rest = prompt.replace("None", "")
        return sum(map(rest.count, names)), len(rest) - len(prompt)

    return max(prompts, key=merit), bool(failures)


def _has_only_calls(message: Message) -> bool:
    return "tool_calls" in message and not message["content"]


def _ignores_calls(prompt: str, messages: list[Message], render: _Render) -> bool:
    emptied = {"content": "", "tool_calls": []}
    try:
        return prompt == render(
            [one | emptied if _has_only_calls(one) else one for one in messages]
        )
    except ValueError:
        return False
