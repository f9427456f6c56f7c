"""Reads the agent routes' streams, and checks them against the SDKs' types and themselves."""

import json
import re
from typing import get_args

from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from serving import strict_json

_CLASSES = {
    get_args(kind.model_fields["type"].annotation)[0]: kind
    for union in (RawMessageStreamEvent, ResponseStreamEvent)
    for kind in get_args(get_args(union)[0])
}
_ITEM_EVENTS = {
    "reasoning": "content_part.added (reasoning_text.delta )+reasoning_text.done content_part.done",
    "message": "content_part.added (output_text.delta )+output_text.done content_part.done",
    "function_call": "(function_call_arguments.delta )*function_call_arguments.done",
    "custom_tool_call": "(custom_tool_call_input.delta )*custom_tool_call_input.done",
}


def events_of(served, path, body):
    status, text = served.fetch(path, body | {"stream": True})
    assert status == 200, text
    *blocks, rest = text.split("\n\n")
    events = []
    for block in blocks:
        name, data = re.fullmatch("event: (.*)\ndata: (.*)", block).groups()
        events.append(strict_json(data))
        assert events[-1]["type"] == name
    assert not rest
    return events


def text_of(item):
    if "content" in item:
        return item["content"][0]["text"]
    return item["arguments"] if "arguments" in item else item["input"]


def streamed_response(served, body):
    events = events_of(served, "/v1/responses", body)
    for number, event in enumerate(events):
        assert _CLASSES[event["type"]].model_validate(event).sequence_number == number
    created, begun, *middle, last = events
    response = last["response"]
    assert (created["type"], begun["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == f"response.{response['status']}"
    assert created["response"]["id"] == response["id"]
    for index, item in enumerate(response["output"]):
        count = sum(event["output_index"] == index for event in middle)
        (added, *inner, done), middle = middle[:count], middle[count:]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        names = " ".join(event["type"].removeprefix("response.") for event in inner)
        assert re.fullmatch(_ITEM_EVENTS[item["type"]], names)
        assert "".join(event.get("delta", "") for event in inner) == text_of(item)
    assert not middle
    return response


def streamed_message(served, body):
    """A call's `input` is its text if the token limit has cut that."""
    events = events_of(served, "/v1/messages?beta=true", body)
    for event in events:
        _CLASSES[event["type"]].model_validate(event)
    block = "content_block_start (content_block_delta )*content_block_stop "
    names = " ".join(event["type"] for event in events)
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop", names)
    start, *middle, end, _ = events
    blocks = []
    for event in middle:
        blocks += [event["content_block"]] if "content_block" in event else []
        assert event["index"] == len(blocks) - 1
        for name, text in event.get("delta", {}).items():
            if name != "type":
                blocks[-1][name] = blocks[-1].get(name, "") + text
    for one in blocks:
        if text := one.pop("partial_json", None):
            is_cut = one is blocks[-1] and end["delta"]["stop_reason"] == "max_tokens"
            one["input"] = text if is_cut else json.loads(text)
    return start["message"] | end["delta"] | {"content": blocks, "usage": end["usage"]}
