"""/v1/messages."""

import secrets
from typing import Any

from pydantic_core import to_json

from tokenmill._server import bodies
from tokenmill._server.agents.errors import anthropic_error
from tokenmill._server.agents.messages_body import MessagesBody
from tokenmill._server.agents.reply import AgentReply, Kind, Segment, partial_object
from tokenmill._server.errors import ApiError
from tokenmill._server.keys import Caller
from tokenmill._server.reply import Json
from tokenmill._server.served_model import ServedModel

_SIGNATURE = "unsigned"  # Clients drop thinking that has none. The server never checks one.
# The type of a block's deltas, and their field.
_DELTAS = {
    Kind.REASONING: (b"thinking_delta", b"thinking"),
    Kind.TEXT: (b"text_delta", b"text"),
    Kind.CALL: (b"input_json_delta", b"partial_json"),
}


class MessagesReply(AgentReply):
    def __init__(self, model: ServedModel, sent: Json, caller: Caller) -> None:
        body = bodies.check(MessagesBody, sent)
        model.check(body)
        super().__init__(model, body.as_chat(model), caller)
        self._max_tokens = body.max_tokens
        self._message = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": body.model or model.name,
        }
        self._delta_head = b""  # of the open block's deltas

    def failure_events(self, error: ApiError) -> bytes:
        return _event("error", error=anthropic_error(error)["error"])

    def _answer(self) -> bytes:
        content = list(map(_block, self._segments))
        message = {**self._message, "content": content, **self._stop(), "usage": self._tokens()}
        return to_json(message, inf_nan_mode="null")

    def _stop(self) -> Json:
        finish_reason, stop = self._last_choice["finish_reason"], self._last_choice["stop_reason"]
        if finish_reason == "length":
            is_spent = self._usage()["completion_tokens"] >= self._max_tokens
            reason = "max_tokens" if is_spent else "model_context_window_exceeded"
        elif finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    def _tokens(self) -> Json:
        """The three counts of input add up to the prompt."""
        usage = self._usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }

    def _first_events(self) -> bytes:
        begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return _event("message_start", message={**self._message, **begun, "usage": self._tokens()})

    def _opening_events(self, segment: Segment) -> bytes:
        index = len(self._segments) - 1
        self._delta_head = (
            b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
            b'"delta":{"type":"%b","%b":' % (index, *_DELTAS[segment.kind])
        )
        block = _block(segment) | ({"signature": ""} if segment.kind is Kind.REASONING else {})
        return _event("content_block_start", index=index, content_block=block)

    def _delta_event(self, text: str) -> bytes:
        return b"%b%b}}\n\n" % (self._delta_head, to_json(text))

    def _closing_events(self, segment: Segment) -> bytes:
        index, events = len(self._segments) - 1, b""
        if segment.kind is Kind.REASONING:
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            events = _event("content_block_delta", index=index, delta=delta)
        return events + _event("content_block_stop", index=index)

    def _last_events(self) -> bytes:
        ending = _event("message_delta", delta=self._stop(), usage=self._tokens())
        return ending + _event("message_stop")


def _block(segment: Segment) -> Json:
    if segment.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": segment.text, "signature": _SIGNATURE}
    if segment.kind is Kind.TEXT:
        return {"type": "text", "text": segment.text}
    given = partial_object(segment.text)
    return {"type": "tool_use", "id": segment.call_id, "name": segment.name, "input": given}


def _event(name: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), to_json({"type": name, **fields}))
