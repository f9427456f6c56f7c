"""Gathers a protocol's items or blocks into chat's messages."""

from collections.abc import Sequence

from tokenmill._server.reply import Json
from tokenmill._text.chat_template import JsonObject

Content = str | list[Json]  # Chat's parts, where there are images.


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def joined(pieces: Sequence[str | Json]) -> Content:
    """Texts and images, with a line end between two texts."""
    if len(texts := [one for one in pieces if isinstance(one, str)]) == len(pieces):
        return "\n".join(texts)
    return [{"type": "text", "text": one} if isinstance(one, str) else one for one in pieces]


class History:
    """One turn's reasoning, text and calls become one message, as templates expect."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def add_text(self, role: str, text: Content) -> None:
        if role != "user" and not isinstance(text, str):
            raise ValueError("only a user's message or a tool's result may hold images")
        if role == "assistant" and isinstance(text, str):
            self._extend_turn("content", text)
        else:
            self._messages.append({"role": role, "content": text})

    def add_reasoning(self, text: str) -> None:
        self._extend_turn("reasoning_content", text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        given = arguments if isinstance(arguments, str) else JsonObject(arguments)
        function = {"name": name, "arguments": given}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: Content) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def messages(self) -> list[Json]:
        """Results are in the order of their calls, since most templates show no ids."""
        ordered: list[Json] = []
        results: list[Json] = []
        places: dict[str, int] = {}
        for message in [*self._messages, None]:
            if message and message["role"] == "tool":
                results.append(message)
                continue
            ordered += sorted(results, key=lambda one: places.get(one["tool_call_id"], len(places)))
            results.clear()
            if message:
                ordered.append(message)
                places = {call["id"]: at for at, call in enumerate(message.get("tool_calls", ()))}
        return ordered

    def _turn(self) -> Json:
        if not (self._messages and self._messages[-1]["role"] == "assistant"):
            self._messages.append({"role": "assistant", "content": ""})
        return self._messages[-1]

    def _extend_turn(self, field: str, text: str) -> None:
        """A stream's text that went on after a call begins with its own white space."""
        if text:
            turn = self._turn()
            gap = "\n" * bool(turn.get(field) and not text[0].isspace())
            turn[field] = turn.get(field, "") + gap + text
