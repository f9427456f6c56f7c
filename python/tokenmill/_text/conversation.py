"""OpenAI's messages, put in the form that a given chat template takes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill._text import template_probes as probes
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.earlier_calls import calls_as_text, with_fitting_calls
from tokenmill._text.reasoning import MISTRAL
from tokenmill._text.template_probes import Message
from tokenmill._text.tokenizer import Conversation, Tokenizer, check_conversation
from tokenmill._text.tool_declarations import tool_variables, with_all_keys, with_declarations
from tokenmill._text.tool_formats import PLAIN_JSON, ToolFormat, choose_format


def render_chat(
    tokenizer: Tokenizer,
    conversation: Conversation,
    written: ToolFormat | None = None,
    /,
    **options: Any,
) -> ChatPrompt:
    """`options` are those of `Tokenizer.apply_chat_template`.

    Where the template does not show tools or calls, they are `written` so, or else as it suggests.
    """
    check_conversation(conversation)
    tools = options.pop("tools", None)
    template = tokenizer._choose_template(options.pop("chat_template", None), tools is not None)
    form = (written or choose_format(None, template) or PLAIN_JSON).own[0]
    mark = tokenizer._control_tokens(template).mark

    def render(tools: Any, messages: list[Message]) -> ChatPrompt:
        variables = tool_variables(template, tools, mark) if tools else {"tools": tools}
        prompt: ChatPrompt = tokenizer.apply_chat_template(
            list(map(probes.in_parts, messages)) if probes.needs_parts(template) else messages,
            chat_template=template,
            tokenize=False,
            **variables | options,
        )
        return prompt

    messages = _place_instructions([_plain(one, template) for one in conversation], template)
    if tools:
        messages = with_declarations(messages, template, tools, form, mark)
    messages = _without_system_role(messages, template)
    if "tool_calls" not in template:
        messages = calls_as_text(messages, template, form, mark)
    try:
        return with_fitting_calls(messages, template, functools.partial(render, tools))
    except ValueError:
        # These change what the model reads, so they wait until the template has refused.
        filled = tools and list(map(with_all_keys, tools))
        knows_calls = probes.shows_calls(template, None) or probes.shows_calls(template, "Yes.")
        spelt = messages if knows_calls else calls_as_text(messages, template, form, mark)
        if spelt != messages or filled != tools:
            with contextlib.suppress(ValueError):
                return with_fitting_calls(spelt, template, functools.partial(render, filled))
        raise


def join_parts(parts: Sequence[Any], template: str) -> str:
    """A message's content from its parts, in OpenAI's form. Mistral's may also be reasoning."""
    kinds = ("text", "thinking") if MISTRAL.open in template else ("text",)
    text, last = [], None
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in kinds or not isinstance(part.get(kind), str):
            raise ValueError(f'a part needs type "text" and a text, and one has type {kind!r}')
        gap = "\n" * (kind == last)
        text.append(gap + part[kind] if kind == "text" else _as_thought(part[kind]))
        last = kind
    return "".join(text)


def _as_thought(text: str) -> str:
    return MISTRAL.open + text + MISTRAL.close


def _plain(given: Mapping[str, Any], template: str) -> Message:
    """Without nulls or parts, which a template would print as Python does."""
    message = {name: value for name, value in given.items() if value is not None}
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    content = message.setdefault("content", None if "tool_calls" in message else "")
    if isinstance(content, list):
        message["content"] = join_parts(content, template)
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        message["reasoning"] = message["reasoning_content"] = reasoning
        if MISTRAL.open in template and "reasoning_content" not in template:
            message["content"] = _as_thought(reasoning) + (message["content"] or "")
        elif "message.thinking" in template:
            message.setdefault("thinking", reasoning)
    return message


# System and developer messages


def _place_instructions(messages: list[Message], template: str) -> list[Message]:
    """Each stays where it is, so that the prompt before it stays cached."""
    if not re.search("""["']developer["']""", template):
        messages = [
            one | {"role": "system"} if one["role"] == "developer" else one for one in messages
        ]
    shows = functools.partial(probes.shows, template)
    opening = list(itertools.takewhile(_instructs, messages))
    rest = messages[len(opening) :]
    if len(opening) > 1 and not shows((opening[0]["role"], opening[-1]["role"], "user")):
        opening = [_joined(opening) | {"role": opening[0]["role"]}]
    late = {one["role"] for one in rest if _instructs(one)}
    if not all(shows((role, "user", "assistant", role, "user")) for role in late):
        runs = itertools.groupby(rest, lambda one: _instructs(one) or one["role"] == "user")
        rest = []
        for run in (list(run) for _, run in runs):
            rest += [_joined(run) | {"role": "user"}] if any(map(_instructs, run)) else run
    return opening + rest


def _without_system_role(messages: list[Message], template: str) -> list[Message]:
    """Gemma 2's template has none, so the instructions begin the user's first turn."""
    if not _instructs(messages[0]) or probes.shows(template, (messages[0]["role"], "user")):
        return messages
    if not probes.shows(template, ("user",)):
        return messages
    count = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [_joined(messages[:count]) | {"role": "user"}, *messages[count:]]


def _instructs(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _joined(messages: list[Message]) -> Message:
    return messages[-1] | {"content": "\n\n".join(str(one["content"]) for one in messages)}
