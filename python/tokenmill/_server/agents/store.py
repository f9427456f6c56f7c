"""The conversations behind recent responses, for `previous_response_id`."""

import re
import secrets
import threading
from collections import OrderedDict
from typing import Any

from pydantic_core import from_json, to_json

from tokenmill._server.errors import ApiError, invalid
from tokenmill._server.keys import Caller

_FIELD = "previous_response_id"
_ENTRY_BYTES = 256  # beside its items


def new_key(replica: int) -> str:
    """For a response's id. It says which replica has the conversation."""
    return f"{replica:02x}{secrets.token_hex(15)}"


def replica_of(sent: dict[str, Any]) -> int | None:
    """The one that stores what an unchecked body continues."""
    found = isinstance(named := sent.get(_FIELD), str) and re.match("resp_([0-9a-f]{2})", named)
    return int(found[1], 16) if found else None


class ResponseStore:
    """In memory, and for one API key each. The least recently used go first. For any thread."""

    def __init__(self, max_bytes: int) -> None:
        self.is_on = max_bytes > 0
        self._room = self._max_bytes = max_bytes
        self._items: OrderedDict[tuple[bytes, str], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def keep(self, caller: Caller, response_id: str, items: list[Any]) -> None:
        data = to_json(items)
        if len(data) + _ENTRY_BYTES > self._max_bytes:
            return
        with self._lock:
            self._items[caller.identity, response_id] = data
            self._room -= len(data) + _ENTRY_BYTES
            while self._room < 0:
                self._room += len(self._items.popitem(last=False)[1]) + _ENTRY_BYTES

    def items(self, caller: Caller, response_id: str) -> list[Any]:
        """The response's whole input, and then its output."""
        if not self.is_on:
            advice = "send the whole history, or start it with --max-stored-response-bytes"
            raise invalid(_FIELD, f"is not supported, as this server stores nothing: {advice}")
        with self._lock:
            if (data := self._items.get(key := (caller.identity, response_id))) is not None:
                self._items.move_to_end(key)
        if data is None:
            message = f"{_FIELD} names no response that is still stored: send the whole history"
            raise ApiError(400, message, param=_FIELD, code="previous_response_not_found")
        items: list[Any] = from_json(data)
        return items
