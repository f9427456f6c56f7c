"""OpenAI's messages, put in the form that a given chat template takes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenmill._text import template_probes as probes
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.earlier_calls import calls_as_text, with_fitting_calls
from tokenmill._text.image_parts import Attachments, is_media
from tokenmill._text.reasoning import MISTRAL
from tokenmill._text.template_probes import Message
from tokenmill._text.tokenizer import Conversation, Tokenizer, check_conversation
from tokenmill._text.tool_declarations import tool_variables, with_all_keys, with_declarations
from tokenmill._text.tool_formats import PLAIN_JSON, ToolFormat, choose_format


def render_chat(
    tokenizer: Tokenizer,
    conversation: Conversation,
    written: ToolFormat | None = None,
    placeholder: Callable[[str], str] | None = None,
    /,
    **options: Any,
) -> ChatPrompt:
    """`options` are those of `Tokenizer.apply_chat_template`.

    Where the template does not show tools or calls, they are `written` so, or else as it suggests.
    With a `placeholder` for each modality, messages may hold images: see `ChatPrompt.media`.
    """
    check_conversation(conversation)
    tools = options.pop("tools", None)
    template = tokenizer._choose_template(options.pop("chat_template", None), tools is not None)
    form = (written or choose_format(None, template) or PLAIN_JSON).own[0]
    mark = tokenizer._control_tokens(template).mark

    attached = placeholder and Attachments(placeholder)

    def apply(tools: Any, messages: list[Message]) -> ChatPrompt:
        variables = tool_variables(template, tools, mark) if tools else {"tools": tools}
        prompt: ChatPrompt = tokenizer.apply_chat_template(
            list(map(probes.in_parts, messages)) if probes.needs_parts(template) else messages,
            chat_template=template,
            tokenize=False,
            **variables | options,
        )
        return prompt

    def render(tools: Any, messages: list[Message]) -> ChatPrompt:
        run = functools.partial(apply, tools)
        return attached.render(messages, template, run) if attached else run(messages)

    messages = [_plain(one, template, attached) for one in conversation]
    messages = _place_instructions(messages, template)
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


def join_parts(
    parts: Sequence[Any], template: str, attached: Attachments | None = None, role: str = "user"
) -> str:
    """A message's content from its parts, in OpenAI's form. Mistral's may also be reasoning."""
    kinds = ("text", "thinking") if MISTRAL.open in template else ("text",)
    text, last = [], None
    for part in parts:
        if attached and is_media(part):
            text.append(attached.take(role, part))
            last = None
            continue
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in kinds or not isinstance(part.get(kind), str):
            raise ValueError(
                f'a part needs type "text" and a text, or "image_url", and one has type {kind!r}'
            )
        gap = "\n" * (kind == last)
        text.append(gap + part[kind] if kind == "text" else _as_thought(part[kind]))
        last = kind
    return "".join(text)


def _as_thought(text: str) -> str:
    return MISTRAL.open + text + MISTRAL.close


def _plain(given: Mapping[str, Any], template: str, attached: Attachments | None) -> Message:
    """Without nulls or parts, which a template would print as Python does."""
    message = {name: value for name, value in given.items() if value is not None}
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    content = message.setdefault("content", None if "tool_calls" in message else "")
    if isinstance(content, list):
        message["content"] = join_parts(content, template, attached, message["role"])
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
    opening = list(itertools.takewhile(_instructs, messages))
    rest = messages[len(opening) :]
    if len(opening) > 1 and not probes.shows(
        template, (opening[0]["role"], opening[-1]["role"], "user")
    ):
        opening = [_joined(opening)]
    return opening + _in_turns(rest, template)


def _in_turns(messages: list[Message], template: str) -> list[Message]:
    """A message that cannot stand alone joins the user's turn, or the result before it."""
    turns: list[tuple[str, list[Message]]] = []  # each with the role that it gets
    for message in messages:
        role, (before, turn) = message["role"], turns[-1] if turns else (None, [])
        if is_folded := _instructs(message) and not probes.keeps_in_place(template, role):
            role = "user"
        if before == "tool" and (role == "user" or _instructs(message)):
            # As a turn of the user's, it would drop the reasoning so far, and with that the cache.
            joins = is_folded and probes.forgets_reasoning(template)
            joins = joins or probes.refuses_after_results(template, role)
        elif before == role == "user":
            joins = is_folded or len(turn) > 1 or _instructs(turn[0])
            joins = joins or not probes.shows(template, ("user", "user"))
        else:
            joins = False
        if joins:
            turn.append(message)
        else:
            turns.append((role, [message]))
    return [(_joined(turn) if turn[1:] else turn[0]) | {"role": role} for role, turn in turns]


def _without_system_role(messages: list[Message], template: str) -> list[Message]:
    """Instructions that the template drops, or refuses as Gemma 2's does, join the user's turn."""
    if not _instructs(messages[0]):
        return messages
    is_dropped = messages[-1]["role"] != "user" and probes.moves_instructions(template)
    is_shown = not is_dropped and probes.shows(template, (messages[0]["role"], "user"))
    if is_shown or not probes.shows(template, ("user",)):
        return messages
    count = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [_joined(messages[:count]) | {"role": "user"}, *messages[count:]]


def _instructs(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _joined(messages: list[Message]) -> Message:
    text = "\n\n".join(str(one["content"]) for one in messages)
    return messages[-1] | messages[0] | {"content": text}
