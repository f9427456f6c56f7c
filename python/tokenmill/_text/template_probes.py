"""What a chat template does with messages, found by running it on small ones."""

import functools
from typing import Any

from tokenmill._text.chat_template import render

Message = dict[str, Any]
_QUESTION = {"role": "user", "content": "Go."}
_RESULT = {"role": "tool", "tool_call_id": "123456780", "content": "Probed result."}


def probe(template: str, messages: list[Message], **variables: Any) -> str:
    """Nothing, if the template refuses the messages."""
    usual = {"bos_token": "", "eos_token": "", "tools": None, "add_generation_prompt": True}
    try:
        return render(template, {"messages": messages, **usual, **variables})
    except ValueError:
        return ""


def in_parts(message: Message) -> Message:
    text = message.get("content")
    is_text = text and isinstance(text, str)
    return message | {"content": [{"type": "text", "text": text}]} if is_text else message


@functools.lru_cache(maxsize=64)
def needs_parts(template: str) -> bool:
    """Whether it shows content only as a list of parts, as some of processors' templates do."""
    said = _QUESTION["content"]
    shown = (said in probe(template, [one]) for one in (_QUESTION, in_parts(_QUESTION)))
    return tuple(shown) == (False, True)


def _shown(template: str, messages: list[Message], **variables: Any) -> str:
    fitted = list(map(in_parts, messages)) if needs_parts(template) else messages
    return probe(template, fitted, **variables)


@functools.lru_cache(maxsize=256)
def shows(template: str, roles: tuple[str, ...]) -> bool:
    """Whether the template takes messages of these roles, and drops none of them."""
    messages = [{"role": role, "content": f"Message {at}."} for at, role in enumerate(roles)]
    text = _shown(template, messages)
    return all(message["content"] in text for message in messages)


def with_variables(template: str, **variables: Any) -> str:
    """A question's prompt. Nothing, if the template refuses a value."""
    return _shown(template, [_QUESTION], **variables)


def _with_calls(template: str, count: int, after: list[Message], **reply: Any) -> str:
    """A reply with calls, rendered with the kind of arguments that the template takes."""
    arguments: Any
    for arguments in ({}, "{}"):
        functions = ({"name": f"probed_{at}", "arguments": arguments} for at in range(count))
        calls = [
            {"id": f"12345678{at}", "type": "function", "function": function}
            for at, function in enumerate(functions)
        ]
        message = {"role": "assistant", "tool_calls": calls, **reply}
        if "probed_0" in (text := _shown(template, [_QUESTION, message, *after])):
            return text
    return ""


@functools.lru_cache(maxsize=64)
def shows_calls(template: str, content: str | None) -> bool:
    """Whether the template writes out the calls of a reply that has this content."""
    return bool(_with_calls(template, 1, [], content=content))


@functools.lru_cache(maxsize=64)
def keeps_in_place(template: str, role: str) -> bool:
    """Whether a message of this role can come late. DeepSeek's moves it to the prompt's start."""
    roles = (role, "user", "assistant", role, "user")
    messages = [{"role": role, "content": f"Message {at}."} for at, role in enumerate(roles)]
    text = _shown(template, messages)
    places = [text.find(message["content"]) for message in messages]
    return places == sorted(places) and places[0] >= 0


@functools.lru_cache(maxsize=64)
def moves_instructions(template: str) -> bool:
    """Mistral's earlier ones put them in the last message, or drop them if it is not the user's."""
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"Message {at}."} for at, role in enumerate(roles)]
    text = _shown(template, messages)
    return 0 <= text.find("Message 2.") < text.find("Message 0.")


@functools.lru_cache(maxsize=256)
def refuses_after_results(template: str, role: str) -> bool:
    """Mistral's wants the assistant to speak next."""
    then = {"role": role, "content": "Probed text."}
    takes_results = bool(_with_calls(template, 1, [_RESULT], content=""))
    return takes_results and not _with_calls(template, 1, [_RESULT, then], content="")


@functools.lru_cache(maxsize=64)
def forgets_reasoning(template: str) -> bool:
    """Whether the user's next message takes the reasoning behind earlier calls from the prompt."""
    thought = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Probed thought.")
    shown = (
        "Probed thought." in _with_calls(template, 1, after, content="", **thought)
        for after in ([_RESULT], [_RESULT, _QUESTION])
    )
    return tuple(shown) == (True, False)


@functools.lru_cache(maxsize=64)
def drops_later_calls(template: str) -> bool:
    text = _with_calls(template, 2, [], content="")
    return bool(text) and "probed_1" not in text


@functools.lru_cache(maxsize=64)
def puts_text_after_results(template: str) -> bool:
    """Gemma 4's takes the text beside calls for the answer to their results, and ends the turn."""
    text = _with_calls(template, 1, [_RESULT], content="Probed text.")
    return 0 <= text.find(_RESULT["content"]) < text.find("Probed text.")


@functools.lru_cache(maxsize=64)
def refuses_text_beside_thinking(template: str) -> bool:
    """gpt-oss's takes either with calls, but not both."""
    both = _with_calls(template, 1, [], content="Yes.", thinking="Hm.")
    return shows_calls(template, "Yes.") and not both


def between_turns(template: str, named_tokens: dict[str, str]) -> str:
    """What the template writes between a reply and the user's next message."""
    reply, then = {"role": "assistant", "content": "Probed text."}, "Probed question."
    text = _shown(template, [_QUESTION, reply, {"role": "user", "content": then}], **named_tokens)
    return text.partition(reply["content"])[2].partition(then)[0].lstrip()
