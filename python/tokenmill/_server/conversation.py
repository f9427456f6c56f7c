"""A chat request's messages, checked and rendered."""

from typing import Any

from tokenmill._options.settings import say_no_effect
from tokenmill._requests.options import ModelFacts
from tokenmill._server.bodies import ChatBody
from tokenmill._server.errors import invalid
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.conversation import join_parts, render_chat
from tokenmill._text.earlier_calls import is_call
from tokenmill._text.image_parts import Attachments, is_media
from tokenmill._text.tool_declarations import shows_tools
from tokenmill._text.tool_formats import ToolFormat

_ROLES = ("system", "developer", "user", "assistant", "tool")
_RESERVED = {"self", "conversation", "messages", "tools", "chat_template", "tokenize"}
_RESERVED |= {"add_generation_prompt", "continue_final_message"}


def render(
    body: ChatBody, model: ModelFacts, template: str, written: ToolFormat | None
) -> ChatPrompt:
    variables = dict(body.chat_template_kwargs or {})
    if clash := _RESERVED & variables.keys():
        raise invalid("chat_template_kwargs", f"cannot set {min(clash)}")
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in template:
            say_no_effect("a request's reasoning_effort")
        variables["reasoning_effort"] = body.reasoning_effort
    prompted = body.add_generation_prompt
    # Tools that a template does not show are described to the model, unless it is not to call them.
    offers_tools = body.tool_choice != "none" or shows_tools(template)
    trial = Attachments(model.placeholder)
    return render_chat(
        model.need_tokenizer("chat"),
        [_message(one, f"messages[{at}]", template, trial) for at, one in enumerate(body.messages)],
        written,
        model.placeholder,
        tools=body._sent_tools if offers_tools else None,
        chat_template=template,
        add_generation_prompt=not body.continue_final_message if prompted is None else prompted,
        continue_final_message=body.continue_final_message,
        **variables,
    )


def _message(sent: dict[str, Any], where: str, template: str, trial: Attachments) -> dict[str, Any]:
    if sent.get("role") not in _ROLES:
        raise invalid(f"{where}.role", f"must be one of {', '.join(_ROLES)}")
    for name in ("audio", "function_call"):
        if sent.get(name) is not None:
            raise invalid(f"{where}.{name}", "is not supported by this server")
    for name in ("reasoning", "reasoning_content"):
        if not isinstance(sent.get(name), str | None):
            raise invalid(f"{where}.{name}", "must be text")
    calls = sent.get("tool_calls")
    if calls and not (isinstance(calls, list) and all(map(is_call, calls))):
        raise invalid(f"{where}.tool_calls", "must list functions with a name and arguments")
    content = sent.get("content")
    if isinstance(content, list):
        try:
            content = join_parts(content, template, trial, sent["role"])
        except ValueError as error:
            raise invalid(f"{where}.content", f"is invalid: {error}") from None
        if any(map(is_media, sent["content"])):
            return sent
    may_be_null = sent["role"] in ("assistant", "tool")
    if not (isinstance(content, str) or (content is None and may_be_null)):
        raise invalid(f"{where}.content", "must be text or a list of parts")
    return sent | {"content": content}
