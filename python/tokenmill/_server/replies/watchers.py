"""What must know the parts of a reply token by token: stop strings, the budget and the usage."""

import bisect
from collections.abc import Callable, Sequence

from tokenmill._server.replies.parser import News, Parser
from tokenmill._server.replies.scanning import Scanner
from tokenmill._server.replies.sections import Part
from tokenmill._text.detokenizer import Detokenizer, StopMatcher

_LONGEST_GAP = 64  # characters of white space after a call that a stop string can begin with


class ContentStops:
    """A `StopMatcher` for a reply's content. Only a stop string with one of `tags` ends a call."""

    def __init__(
        self,
        new_parser: Callable[[], Parser],
        tags: Sequence[str],
        stops: Sequence[str],
        include_stop: bool,
        min_tokens: int,
    ) -> None:
        self.matched: str | None = None
        self._parser = new_parser()
        self._stops = {
            Part.CONTENT: stops,
            Part.CALL: [stop for stop in stops if any(tag in stop for tag in tags)],
        }
        self._include_stop = include_stop
        self._min_tokens = min_tokens
        self._text = Scanner()  # taken as far as its parts are known
        self._starts: list[int] = []  # where each token's text begins
        self._shown = 0
        self._part = Part.REASONING
        self._matcher: StopMatcher | None = None  # for the current run of one part
        self._repeated = 0  # characters that the matcher will give, but were shown before

    def add(self, piece: str, *, is_token: bool = True) -> str:
        if is_token:
            self._starts.append(self._text.size)
        self._text.feed(piece)
        return self._show(self._parser.feed(piece))

    def flush(self) -> str:
        text = self._show(self._parser.feed("", "stop"))
        return text if self.matched else text + self._match(Part.REASONING, self._text.size)

    @property
    def shown_tokens(self) -> int:
        least = min(self._min_tokens, len(self._starts))
        return bisect.bisect_left(self._starts, self._shown, lo=least)

    def _show(self, news: News) -> str:
        text, starts = "", self._starts
        earliest = starts[self._min_tokens] if len(starts) > self._min_tokens else self._text.size
        for part, end in news.spans:
            if self._text.at < earliest:
                text += self._match(Part.REASONING, min(end, earliest))
            if self._text.at < end and not self.matched:
                text += self._match(part, end)
        return text

    def _match(self, part: Part, end: int) -> str:
        text = gap = ""
        if part is not self._part:
            text = self._matcher.flush()[self._repeated :] if self._matcher else ""
            stops = self._stops.get(part)
            if stops and self._part is Part.CALL:
                gap = self._gap_after_call(stops)
            self._repeated = len(gap)
            self._part = part
            self._matcher = StopMatcher(stops, self._include_stop, 0) if stops else None
        end = min(max(end, self._text.at), self._text.size)
        piece, self._text.at = self._text.slice(self._text.at, end), end
        if self._matcher:
            given = self._matcher.add(gap + piece)
            piece, self._repeated = given[self._repeated :], max(self._repeated - len(given), 0)
            self.matched = self._matcher.matched
        self._shown += len(text) + len(piece)
        return text + piece

    def _gap_after_call(self, stops: Sequence[str]) -> str:
        """White space that can begin a stop string such as "\\nResult:", but not be all of one."""
        before = self._text.slice(max(self._text.at - _LONGEST_GAP, 0), self._text.at)
        gap = before[len(before.rstrip()) :]
        while any(stop in gap for stop in stops):
            gap = gap[1:]
        return gap


class BudgetGate:
    """Tells the engine's thread when a spent thinking budget may close a choice's block."""

    def __init__(
        self, new_parser: Callable[[], Parser], new_detokenizer: Callable[[], Detokenizer]
    ) -> None:
        self._new_parser = new_parser
        self._new_detokenizer = new_detokenizer
        self._choices: dict[int, tuple[Parser, Detokenizer]] = {}

    def __call__(self, choice: int, tokens: list[int]) -> bool:
        if choice not in self._choices:
            self._choices[choice] = self._new_parser(), self._new_detokenizer()
        parser, detokenizer = self._choices[choice]
        parser.feed("".join(map(detokenizer.add, tokens)))
        return parser.may_end_thinking


class ReasoningCount:
    """How many tokens began in a reply's reasoning, with its tags."""

    def __init__(self, parser: Parser, detokenizer: Detokenizer) -> None:
        self._parser = parser
        self._detokenizer = detokenizer
        self._starts: list[int] = []
        self._length = 0

    def add(self, tokens: Sequence[int]) -> None:
        """Takes the tokens after the parser has read their text."""
        end = self._parser.reasoning_end
        for token in tokens:
            if end is not None and self._length >= end:
                return
            self._starts.append(self._length)
            self._length += len(self._detokenizer.add(token))

    @property
    def tokens(self) -> int:
        starts = self._starts
        return sum(
            (len(starts) if end is None else bisect.bisect_left(starts, end))
            - bisect.bisect_left(starts, start)
            for start, end in self._parser.reasoning_spans
        )
