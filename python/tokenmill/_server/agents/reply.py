"""A chat's reply as a series of segments, which both protocols send one after another."""

import abc
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic_core import from_json

from tokenmill._server.chat_reply import ChatReply
from tokenmill._server.errors import cut_by_pause
from tokenmill._server.keys import Caller
from tokenmill._server.reply import Json
from tokenmill._server.served_model import ServedModel


class Kind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


_FIELDS = (("reasoning_content", Kind.REASONING), ("content", Kind.TEXT))
# For a segment of text: the field of a delta that adds to it, and those that end it.
_GOES_ON = {
    Kind.REASONING: ("reasoning_content", frozenset({"content", "tool_calls"})),
    Kind.TEXT: ("content", frozenset({"reasoning_content", "tool_calls"})),
}


@dataclass
class Segment:
    """An item of a response, or a block of a message."""

    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    is_cut: bool = False  # by the token limit

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class AgentReply(ChatReply):
    """Runs as a chat request. A subclass spells the segments in its protocol."""

    def __init__(self, model: ServedModel, chat: Json, caller: Caller) -> None:
        super().__init__(model, chat, caller)
        self._segments: list[Segment] = []
        self._has_begun = False
        self._last_choice: Json = {}
        self._goes_on: tuple[str, frozenset[str]] | None = None  # for the last segment

    @abc.abstractmethod
    def _answer(self) -> bytes:
        """The whole of it, once `_segments` and `_last_choice` are complete."""

    @abc.abstractmethod
    def _first_events(self) -> bytes: ...

    @abc.abstractmethod
    def _opening_events(self, segment: Segment) -> bytes:
        """This and the next two are about the last of `_segments`."""

    @abc.abstractmethod
    def _delta_event(self, text: str) -> bytes:
        """Runs for each token."""

    @abc.abstractmethod
    def _closing_events(self, segment: Segment) -> bytes: ...

    def whole(self) -> list[bytes]:
        [choice] = self._news(0, self.requests[0])
        for segment, text in self._split(choice["message"]):
            self._segments += [segment] if segment else []
            self._segments[-1].pieces.append(text)
        self._conclude(choice)
        return [self._answer()]

    def _choice_events(self, choice: Json) -> bytes:
        segments, delta, events = self._segments, choice["delta"], b""
        if self._goes_on and not choice["finish_reason"]:  # A short way for nearly every token.
            name, others = self._goes_on
            if others.isdisjoint(delta):
                segments[-1].pieces.append(text := delta[name])
                return self._delta_event(text)
        if not self._has_begun:
            self._has_begun, events = True, self._first_events()
        for segment, text in self._split(delta):
            if segment:
                events += self._closing_events(segments[-1]) if segments else b""
                segments.append(segment)
                self._goes_on = _GOES_ON.get(segment.kind)
                events += self._opening_events(segment)
            if text:
                segments[-1].pieces.append(text)
                events += self._delta_event(text)
        if choice["finish_reason"]:
            self._conclude(choice)
            events += self._closing_events(segments[-1]) if segments else b""
        return events

    def _split(self, delta: Json) -> Iterator[tuple[Segment | None, str]]:
        """Each new text, with its segment if it begins one."""
        calls = delta.get("tool_calls", ())
        if calls and "id" not in calls[0]:
            yield None, calls[0]["function"]["arguments"]
            calls = calls[1:]
        for name, kind in _FIELDS:
            if text := delta.get(name):
                goes_on = self._segments and self._segments[-1].kind is kind
                yield None if goes_on else Segment(kind), text
        for call in calls:
            function = call["function"]
            yield Segment(Kind.CALL, call["id"], function["name"]), function["arguments"]

    def _conclude(self, choice: Json) -> None:
        if choice["finish_reason"] == "abort":  # Neither protocol has a word for it.
            raise cut_by_pause()
        self._last_choice = choice
        if self._segments and choice["finish_reason"] == "length":
            self._segments[-1].is_cut = True


def partial_object(arguments: str) -> Json:
    """The members that are whole, since the token limit can cut a call's arguments."""
    try:
        value = from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
