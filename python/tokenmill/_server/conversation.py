"""OpenAI's messages, as chat templates expect them."""

import contextlib
import json
from typing import Any

from tokenmill._server.bodies import ChatBody
from tokenmill._server.errors import invalid
from tokenmill._tokenizer import Tokenizer, join_parts

_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = {"self", "conversation", "messages", "tools", "chat_template", "tokenize"}
_RESERVED |= {"add_generation_prompt", "continue_final_message"}


def render(body: ChatBody, tokenizer: Tokenizer, template: str) -> str:
    variables = dict(body.chat_template_kwargs or {})
    if clash := _RESERVED & variables.keys():
        raise invalid("chat_template_kwargs", f"cannot set {min(clash)}")
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in template:
            raise invalid("reasoning_effort", "is not used by this model's chat template")
        variables["reasoning_effort"] = body.reasoning_effort
    prompted = body.add_generation_prompt

    def apply(messages: list[dict[str, Any]]) -> str:
        text: str = tokenizer.apply_chat_template(
            messages,
            tools=body._sent_tools,
            chat_template=template,
            add_generation_prompt=not body.continue_final_message if prompted is None else prompted,
            continue_final_message=body.continue_final_message,
            tokenize=False,
            **variables,
        )
        return text

    messages = [_message(one, f"messages[{index}]") for index, one in enumerate(body.messages)]
    if not any("tool_calls" in message for message in messages):
        return apply(messages)
    # Most templates take a call's arguments as an object. DeepSeek's take the text as it was sent,
    # and some of those cannot take a message whose content is null.
    with contextlib.suppress(ValueError):
        return apply([_with_parsed_calls(message) for message in messages])
    with contextlib.suppress(ValueError):
        return apply(messages)
    return apply([message | {"content": message["content"] or ""} for message in messages])


def _message(sent: dict[str, Any], where: str) -> dict[str, Any]:
    message = {name: value for name, value in sent.items() if value is not None}
    if message.get("role") not in _ROLES:
        raise invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    if message["role"] == "developer":
        message["role"] = "system"
    for name in ("audio", "function_call"):
        if name in message:
            raise invalid(f"{where}.{name}", "is not supported by this server")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list) or not all(map(_is_call, calls)):
            raise invalid(f"{where}.tool_calls", "must list functions with a name and arguments")
        message["tool_calls"] = calls
    content = message.get("content", None if calls or message["role"] != "assistant" else "")
    if isinstance(content, list):
        try:
            content = join_parts(content)
        except ValueError as error:
            raise invalid(f"{where}.content", f"is invalid: {error}") from None
    if not (isinstance(content, str) or (content is None and calls)):
        raise invalid(f"{where}.content", "must be text or a list of text parts")
    return message | {"content": content}


def _is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments"), str | dict)
    )


def _with_parsed_calls(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = [
        call
        | {"function": call["function"] | {"arguments": _parsed(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"content": message["content"] or "", "tool_calls": calls}


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # A model wrote it, and may have been cut off.
        return arguments
