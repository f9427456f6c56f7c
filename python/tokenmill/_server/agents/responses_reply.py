"""/v1/responses."""

import functools
import itertools
import time
from typing import Any

from pydantic_core import to_json

from tokenmill._server import bodies
from tokenmill._server.agents.custom_input import InputStream, input_of
from tokenmill._server.agents.reply import AgentReply, Kind, Segment
from tokenmill._server.agents.responses_body import ResponsesBody
from tokenmill._server.agents.store import new_key
from tokenmill._server.errors import ApiError, PromptTooLongError
from tokenmill._server.keys import Caller
from tokenmill._server.reply import Json
from tokenmill._server.served_model import ServedModel

# By an item's type: the start of its id, and the name of its events.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "previous_response_id",
    "temperature",
    "top_p",
)


class StreamedOverflowError(Exception):
    """Codex knows that a prompt is too long only by a stream that fails with that code."""

    def __init__(self, events: bytes) -> None:
        self.events = events


class _Response:
    """The response object, and the numbered events about it."""

    def __init__(self, body: ResponsesBody, sent: Json, model: ServedModel) -> None:
        self.key = new_key(model.settings.replica)
        self.id = f"resp_{self.key}"
        self.is_stored = body.store and model.responses.is_on
        self.numbers = itertools.count()
        # Written once and on the worker's thread, since tools and instructions can be long.
        self._head = to_json(
            {
                "id": self.id,
                "object": "response",
                "created_at": int(time.time()),
                "model": body.model or model.name,
                "store": self.is_stored,
                "tools": sent.get("tools") or [],
                "tool_choice": sent.get("tool_choice") or "auto",
                "parallel_tool_calls": body.parallel_tool_calls,
                **{name: sent.get(name) for name in _ECHOED},
            }
        )[:-1]

    def json(self, status: str, **fields: Any) -> bytes:
        empty: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return b"%b,%b" % (self._head, to_json({"status": status, **empty, **fields})[1:])

    def event(self, name: str, /, **fields: Any) -> bytes:
        return _event_head(name, fields) + b"%d}\n\n" % next(self.numbers)

    def state_event(self, name: str, response: bytes) -> bytes:
        head = _event_head(name, {})
        return b'%b%d,"response":%b}\n\n' % (head, next(self.numbers), response)

    def first_events(self) -> bytes:
        response = self.json("in_progress")
        return self.state_event("created", response) + self.state_event("in_progress", response)

    def failure_events(self, code: str | None, error: ApiError, has_begun: bool) -> bytes:
        first = b"" if has_begun else self.first_events()
        response = self.json("failed", error={"code": code, "message": str(error)})
        return first + self.state_event("failed", response)


def _event_head(name: str, fields: Json) -> bytes:
    """As far as the event's number."""
    data = to_json({"type": f"response.{name}", **fields})[:-1]
    return b'event: response.%b\ndata: %b,"sequence_number":' % (name.encode(), data)


class ResponsesReply(AgentReply):
    def __init__(self, model: ServedModel, sent: Json, caller: Caller) -> None:
        body = bodies.check(ResponsesBody, sent)
        model.check(body)
        items = body.recall(model.responses, caller, sent)
        self._response = _Response(body, sent, model)
        self._input_items = items if self._response.is_stored else None
        self._keep = functools.partial(model.responses.keep, caller, self._response.id)
        try:
            super().__init__(model, body.as_chat(model), caller)
        except PromptTooLongError as error:
            if not body.stream:
                raise
            events = self._response.failure_events(error.code, error, has_begun=False)
            raise StreamedOverflowError(events) from None
        self._offered = body.offered
        self._delta_head = b""  # of the open item's deltas
        self._custom: InputStream | None = None  # if that is a custom tool's call

    def failure_events(self, error: ApiError) -> bytes:
        return self._response.failure_events("server_error", error, self._has_begun)

    def _answer(self) -> bytes:
        usage, is_cut = self._usage(), self._status == "incomplete"
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        output = [self._item(at, one) for at, one in enumerate(self._segments)]
        if self._input_items is not None:
            self._keep(self._input_items + output)
        return self._response.json(
            self._status,
            output=output,
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            usage={
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        )

    @property
    def _status(self) -> str:
        return "incomplete" if self._last_choice["finish_reason"] == "length" else "completed"

    def _item(self, index: int, segment: Segment) -> Json:
        text = segment.text
        if segment.kind is Kind.REASONING:
            content: list[Json] = [{"type": "reasoning_text", "text": text}]
            item: Json = {"type": "reasoning", "summary": [], "content": content}
        elif segment.kind is Kind.TEXT:
            content = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
            item = {"type": "message", "role": "assistant", "content": content}
        else:
            item = self._call(segment.name, text) | {"call_id": segment.call_id}
        item_id = f"{_NAMES[item['type']][0]}_{self._response.key}{index}"
        return item | {"id": item_id, "status": "incomplete" if segment.is_cut else "completed"}

    def _call(self, shown_name: str, arguments: str) -> Json:
        """A model can also call a function that was not offered."""
        offered = self._offered.get(shown_name)
        names = {"name": offered.tool.name if offered else shown_name}
        names |= {"namespace": offered.namespace} if offered and offered.namespace else {}
        if offered and offered.tool.type == "custom":
            return {"type": "custom_tool_call", **names, "input": input_of(arguments)}
        return {"type": "function_call", **names, "arguments": arguments}

    def _latest(self) -> tuple[Json, Json]:
        """The last item, and the fields by which events refer to it."""
        index = len(self._segments) - 1
        item = self._item(index, self._segments[index])
        place = {"item_id": item["id"], "output_index": index}
        return item, place | {"content_index": 0} if "content" in item else place

    def _first_events(self) -> bytes:
        return self._response.first_events()

    def _opening_events(self, segment: Segment) -> bytes:
        event, (item, place) = self._response.event, self._latest()
        begun: Json = (
            item | {"status": "in_progress"} | ({"content": []} if "content" in item else {})
        )
        events = event("output_item.added", output_index=place["output_index"], item=begun)
        if "content" in item:
            events += event("content_part.added", **place, part=item["content"][0])
        place |= {"logprobs": []} if segment.kind is Kind.TEXT else {}
        self._delta_head = _event_head(f"{_NAMES[item['type']][1]}.delta", place)
        self._custom = InputStream() if "input" in item else None
        return events

    def _delta_event(self, text: str) -> bytes:
        if self._custom and not (text := self._custom.add(text)):
            return b""
        number = next(self._response.numbers)
        return b'%b%d,"delta":%b}\n\n' % (self._delta_head, number, to_json(text))

    def _closing_events(self, segment: Segment) -> bytes:
        event, (item, place) = self._response.event, self._latest()
        done, events = f"{_NAMES[item['type']][1]}.done", b""
        if "content" in item:
            logprobs: Json = {"logprobs": []} if segment.kind is Kind.TEXT else {}
            events += event(done, **place, text=segment.text, **logprobs)
            events += event("content_part.done", **place, part=item["content"][0])
        elif custom := self._custom:
            self._custom = None
            if item["input"] and not custom.has_begun:  # The model gave it another key.
                events += self._delta_event(item["input"])
            events += event(done, **place, input=item["input"])
        else:
            events += event(done, **place, name=item["name"], arguments=item["arguments"])
        return events + event("output_item.done", output_index=place["output_index"], item=item)

    def _last_events(self) -> bytes:
        return self._response.state_event(self._status, self._answer())
