"""Splits a reply into its reasoning and its answer."""

from typing import NamedTuple

from tokenmill._server.scanning import Parse, Scanner


class Thinking(NamedTuple):
    """How a reply can begin with reasoning."""

    open: str
    close: str
    has_begun: bool  # Otherwise the reply reasons only if it opens the block itself.


REASONING_PARSERS = {
    "deepseek-r1": Thinking("<think>", "</think>", has_begun=True),
    "mistral": Thinking("[THINK]", "[/THINK]", has_begun=False),
    "qwen3": Thinking("<think>", "</think>", has_begun=False),
}


def thinking_after(prompt: str, usual: Thinking) -> Thinking | None:
    """A template can open the block itself, or close it to turn thinking off."""
    end = prompt.rstrip()
    if end.endswith(usual.close):
        return None
    return usual._replace(has_begun=True) if end.endswith(usual.open) else usual


def thinking_within(continued: str, usual: Thinking) -> Thinking | None:
    """For a reply that goes on from the text `continued`."""
    is_open = usual.open in continued and usual.close not in continued
    return usual._replace(has_begun=True) if is_open else None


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
        if opened := (yield from scanner.starts_with(thinking.open)):
            scanner.take(len(thinking.open))
            yield from scanner.space()
        if not (opened or thinking.has_begun):
            self._answer.append(space)
        elif (yield from scanner.until([thinking.close], self._reasoning)):
            scanner.take(len(thinking.close))
            yield from scanner.space()
        yield from scanner.rest(self._answer)
