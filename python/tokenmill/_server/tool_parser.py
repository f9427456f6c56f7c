"""Splits a reply into text and calls to tools. Arguments stream as the model writes them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenmill._server.scanning import Parse, Scanner
from tokenmill._server.tagged_arguments import read_tagged
from tokenmill._server.tool_formats import ToolFormat

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_HEAD_WINDOW = 256
_TAIL_WINDOW = 64


class ToolParser:
    """What only looks like the start of a call stays text."""

    def __init__(self, written: ToolFormat, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        """`schemas` has each function's parameters, by its name."""
        self.count = 0
        self._format = written
        self._schemas = schemas
        self._scanner = Scanner()
        self._parse = self._reply()
        self._text: list[str] = []
        self._arguments: list[str] = []  # of the latest call
        self._deltas: list[dict[str, Any]] = []

    def feed(self, text: str, ended: bool) -> tuple[str, list[dict[str, Any]]]:
        """The new text, and the news of each call as OpenAI streams it."""
        self._scanner.text += text
        self._scanner.ended = ended
        next(self._parse, None)
        self._flush_arguments()
        text, deltas, self._deltas = "".join(self._text), self._deltas, []
        self._text.clear()
        return text, deltas

    def _reply(self) -> Parse[None]:
        scanner = self._scanner
        space = yield from scanner.space()
        if self._format.bare and scanner.text.startswith("{"):
            yield from self._calls(space, marked=False)
        else:
            scanner.text = space + scanner.text
        if not self._format.marks:
            yield from scanner.rest(self._text)
        while (yield from scanner.until(self._format.marks, self._text)):
            lead = yield from scanner.match(self._format.lead, _HEAD_WINDOW)
            if lead is None:
                self._text.append(scanner.take(1))
            elif name := lead.groupdict().get("name"):
                scanner.take(lead.end())
                self._begin(name)
                if tags := self._format.arguments:
                    schema = self._schemas.get(name, {})
                    yield from read_tagged(scanner, tags, schema, self._arguments)
                else:
                    yield from scanner.json_object(self._arguments)
                yield from scanner.skip(self._format.tail, _TAIL_WINDOW)
            else:
                yield from self._calls(scanner.take(lead.end()), marked=True)

    def _calls(self, lead: str, marked: bool) -> Parse[None]:
        """A run of calls that are JSON objects."""
        while (yield from self._call(lead, marked)):
            yield from self._scanner.skip(self._format.tail, _TAIL_WINDOW)
            if not (yield from self._scanner.starts_with("{")):
                return
            lead = ""

    def _call(self, lead: str, marked: bool) -> Parse[bool]:
        scanner = self._scanner
        head = yield from scanner.match(_HEAD, _HEAD_WINDOW)
        if head and (marked or head[1] in self._schemas):
            scanner.take(head.end())
            self._begin(head[1])
            yield from scanner.json_object(self._arguments)
            yield from scanner.space()
            if scanner.text.startswith(("}", ",")):  # the rest of the outer object
                scanner.text = "{" + scanner.text
                yield from scanner.json_object([])
            return True
        pieces: list[str] = []
        yield from scanner.json_object(pieces)
        call = _read_call("".join(pieces))
        if call is None or not (marked or call[0] in self._schemas):
            self._text += [lead, *pieces]
            return False
        self._begin(call[0])
        self._arguments.append(call[1])
        return True

    def _begin(self, name: str) -> None:
        self._flush_arguments()
        function = {"name": name, "arguments": ""}
        call_id = self._format.new_id()
        self._deltas.append(
            {"index": self.count, "id": call_id, "type": "function", "function": function}
        )
        self.count += 1

    def _flush_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            if not self._deltas:
                self._deltas.append({"index": self.count - 1, "function": {}})
            self._deltas[-1]["function"]["arguments"] = arguments
        self._arguments.clear()


def _read_call(text: str) -> tuple[str, str] | None:
    """The name and the arguments of a call whose keys come in an unusual order or form."""
    try:
        call = json.loads(text)
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
            return None
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (call["name"] + written).encode()  # An escape can be half of a character.
    except (ValueError, RecursionError):
        return None
    return call["name"], written
