"""Splits a reply into its reasoning and its answer."""

import enum

from tokenmill._server.scanning import Parse, Scanner

OPEN, CLOSE = "<think>", "</think>"


class Thinking(enum.Enum):
    """Whether a reply begins with reasoning."""

    NO = enum.auto()
    IF_OPENED = enum.auto()  # by the reply's own <think>
    YES = enum.auto()


REASONING_PARSERS = {"deepseek-r1": Thinking.YES, "qwen3": Thinking.IF_OPENED}


def thinking_after(prompt: str, parser: str | None) -> Thinking:
    """A template can open the block itself, or close it to turn thinking off."""
    end = prompt.rstrip()
    if parser is None or end.endswith(CLOSE):
        return Thinking.NO
    return Thinking.YES if end.endswith(OPEN) else REASONING_PARSERS[parser]


def thinking_within(continued: str, parser: str | None) -> Thinking:
    """For a reply that goes on from the text `continued`."""
    is_open = parser is not None and OPEN in continued and CLOSE not in continued
    return Thinking.YES if is_open else Thinking.NO


class ReasoningParser:
    def __init__(self, thinking: Thinking) -> None:
        self._scanner = Scanner()
        self._parse = self._reply(thinking)
        self._reasoning: list[str] = []
        self._answer: list[str] = []

    def feed(self, text: str, ended: bool) -> tuple[str, str]:
        """The new reasoning and the new answer."""
        self._scanner.text += text
        self._scanner.ended = ended
        next(self._parse, None)
        news = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return news

    def _reply(self, thinking: Thinking) -> Parse[None]:
        scanner = self._scanner
        space = yield from scanner.space()
        if opened := (yield from scanner.starts_with(OPEN)):
            scanner.take(len(OPEN))
            yield from scanner.space()
        if not opened and thinking is not Thinking.YES:
            self._answer.append(space)
        elif (yield from scanner.until([CLOSE], self._reasoning)):
            scanner.take(len(CLOSE))
            yield from scanner.space()
        yield from scanner.rest(self._answer)
