"""The tool calls of a conversation's history, put in the form that a chat template takes."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill._text import template_probes as probes
from tokenmill._text.chat_template import JsonObject
from tokenmill._text.control_tokens import ChatPrompt, Marked
from tokenmill._text.template_probes import Message
from tokenmill._text.tool_declarations import Mark
from tokenmill._text.tool_formats import Form

_Render = Callable[[list[Message]], ChatPrompt]


def is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments"), str | dict)
    )


def with_fitting_calls(messages: list[Message], template: str, render: _Render) -> ChatPrompt:
    if any(map(_calls, messages)):
        messages = _rearranged(_with_fitting_ids(messages, template), template)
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


def _with_fitting_ids(messages: list[Message], template: str) -> list[Message]:
    """Kimi reads a call's name from its id, and Mistral's templates refuse any but their own."""
    is_kimi = "<|tool_call_argument_begin|>" in template
    if not (is_kimi or "[TOOL_CALLS]" in template):
        return messages
    count, ids, fitted = itertools.count(), dict[str, str](), []

    def renamed(call: Message) -> Message:
        old = str(call.get("id"))
        if is_kimi:
            ids[old] = f"functions.{call['function']['name']}:{next(count)}"
        else:
            ids[old] = old if len(old) == 9 else hashlib.sha256(old.encode()).hexdigest()[:9]
        return call | {"id": ids[old]}

    for message in messages:
        if calls := _calls(message):
            message = message | {"tool_calls": list(map(renamed, calls))}
        elif "tool_call_id" in message and (new := ids.get(str(message["tool_call_id"]))):
            message = message | {"tool_call_id": new}
        fitted.append(message)
    return fitted


def _rearranged(messages: list[Message], template: str) -> list[Message]:
    """So that the template loses nothing of a reply that has text and calls, or several calls."""
    if probes.shows_calls(template, None) and not probes.shows_calls(template, "Yes."):
        messages = [part for message in messages for part in _text_then_calls(message)]
    elif probes.puts_text_after_results(template):
        messages = list(map(_text_as_reasoning, messages))
    elif probes.refuses_text_beside_thinking(template):
        messages = [_text_as_reasoning(one) if "thinking" in one else one for one in messages]
    return _one_call_at_a_time(messages) if probes.drops_later_calls(template) else messages


def _text_then_calls(message: Message) -> list[Message]:
    if not (_calls(message) and message["content"]):
        return [message]
    text = {name: value for name, value in message.items() if name != "tool_calls"}
    return [text, {"role": message["role"], "content": None, "tool_calls": message["tool_calls"]}]


def _text_as_reasoning(message: Message) -> Message:
    if not (_calls(message) and message["content"]):
        return message
    thought = message.get("reasoning") or message.get("thinking")
    text = "\n\n".join(map(str, filter(None, [thought, message["content"]])))
    names = ("reasoning", "reasoning_content", "thinking")
    return message | dict.fromkeys(names, text) | {"content": ""}


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Llama 3's and gpt-oss's templates take one call in a message. Its result follows each."""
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


def calls_as_text(messages: list[Message], template: str, form: Form, mark: Mark) -> list[Message]:
    """For a template that knows no calls: each as the model writes it, in the reply's text."""

    def spelt(message: Message) -> Message:
        if not _calls(message):
            return message
        functions = (call["function"] for call in _calls(message))
        calls = form.write([mark([one["name"], _parsed(one["arguments"])]) for one in functions])
        text = "\n".join(map(str, filter(None, [mark(message["content"]), calls])))
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        return others | {"content": Marked(text)}

    has_results = any(one["role"] == "tool" for one in messages)
    if not has_results or probes.shows(template, ("user", "assistant", "tool")):
        return list(map(spelt, messages))
    turns: list[Message] = []
    runs = itertools.groupby(messages, lambda one: one["role"] in ("user", "tool"))
    for run in (list(run) for _, run in runs):
        if any(one["role"] == "tool" for one in run):
            text = "\n\n".join(str(one["content"]) for one in run)
            turns.append({"role": "user", "content": text})
        else:
            turns += map(spelt, run)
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
