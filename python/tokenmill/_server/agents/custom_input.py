"""A custom tool's free text, taken from the JSON arguments in which the model wrote it."""

import re
from typing import Any

from pydantic_core import from_json

from tokenmill._server.agents.reply import partial_object
from tokenmill._server.agents.responses_body import CUSTOM_PARAMETER

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_PARAMETER}"\s*:\s*"')
_LONGEST_OPENING = 256
# Of a JSON string. An escape can arrive in pieces, and two can make one character.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*'
)


class InputStream:
    """Follows arguments that begin with the parameter, as nearly all do."""

    def __init__(self) -> None:
        self.has_begun = False
        self._has_ended = False
        self._unread = ""

    def add(self, arguments: str) -> str:
        """The text that is now known."""
        if self._has_ended:
            return ""
        self._unread += arguments
        if not self.has_begun:
            if not (opening := _OPENING.match(self._unread, endpos=_LONGEST_OPENING)):
                self._has_ended = len(self._unread) >= _LONGEST_OPENING
                return ""
            self.has_begun, self._unread = True, self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        self._has_ended = self._unread.startswith('"')
        text: str = from_json(f'"{whole[0]}"')
        return text


def input_of(arguments: str) -> str:
    """All of it. A lone string counts under any key, and other arguments pass as they are."""
    stream = InputStream()
    if (text := stream.add(arguments)) or stream.has_begun:
        return text
    given = partial_object(arguments)
    texts: list[Any] = list(given.values()) if len(given) <= 1 else [given.get(CUSTOM_PARAMETER)]
    return "".join(texts) if all(isinstance(one, str) for one in texts) else arguments
