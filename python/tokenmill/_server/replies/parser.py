"""Splits a reply into reasoning, content and calls, the same wherever its text was cut."""

import re
from typing import Any, NamedTuple, Protocol

from tokenmill._server.replies.calls import CallReader, Calls
from tokenmill._server.replies.scanning import Parse, Scanner
from tokenmill._server.replies.sections import Answer, Part, Reasoning, Trimmed
from tokenmill._text.detokenizer import partial_match
from tokenmill._text.reasoning import Thinking


class News(NamedTuple):
    reasoning: str
    content: str
    calls: list[dict[str, Any]]  # as OpenAI streams them
    spans: list[tuple[Part, int]]  # what the reply's text is, up to each position


class Parser(Protocol):
    reasoning_end: int | None  # No reasoning comes after this position. None until that is known.

    @property
    def has_calls(self) -> bool: ...
    @property
    def may_end_thinking(self) -> bool: ...
    @property
    def reasoning_spans(self) -> list[tuple[int, int | None]]:
        """Where it is in the text, with its tags. The last may be open."""

    def feed(self, text: str, finish_reason: str | None = None) -> News: ...


class ReplyParser:
    def __init__(self, thinking: Thinking | None, calls: Calls | None) -> None:
        self.reasoning_end: int | None = None if thinking else 0
        self.is_reasoning = bool(thinking and thinking.has_begun)
        self._thinking = thinking
        self._calls = calls
        self._scanner = Scanner()
        self._thoughts = Reasoning(calls)
        self._reasoning = Trimmed()
        self._answer = Answer(calls)
        self._answer_start: int | None = None if thinking else 0
        self._settled = 0  # The text before this is no part of the answer.
        self._answer_close = ""  # the tag that will end the answer
        self._held = ""  # the end of the text, which may be that tag
        self._parse = self._block(thinking) if thinking else None

    @property
    def has_calls(self) -> bool:
        return self._answer.deltas.count > 0

    @property
    def reasoning_spans(self) -> list[tuple[int, int | None]]:
        return [(0, self.reasoning_end)] if self.is_reasoning or self.reasoning_end else []

    @property
    def may_end_thinking(self) -> bool:
        """Whether a closing tag could come next without harm to a call or to the answer."""
        if self._thinking is None:
            return not self._answer.may_be_in_call
        is_read = self._scanner.at == self._scanner.size
        return self.is_reasoning and is_read and not self._thoughts.may_be_in_call

    def feed(self, text: str, finish_reason: str | None = None) -> News:
        scanner, answer = self._scanner, self._answer
        spans = []
        if self._parse is not None and self._answer_start is None:
            scanner.feed(text)
            if finish_reason:
                scanner.end(finish_reason == "length")
            next(self._parse, None)
            spans.append((Part.REASONING, self._settled))
            text = "" if self._answer_start is None else scanner.slice(scanner.at, scanner.size)
        if self._answer_start is not None:
            answer.feed(self._before_close(text, finish_reason) if self._answer_close else text)
            if finish_reason:
                answer.end(finish_reason == "length")
            spans += [(part, self._answer_start + end) for part, end in answer.spans]
            answer.spans.clear()
        return News(self._reasoning.take(), answer.content.take(), answer.deltas.take(), spans)

    def _before_close(self, text: str, finish_reason: str | None) -> str:
        """Leaves out the answer's closing tag, if nothing but a line's end follows."""
        text, close = self._held + text, self._answer_close
        cut = partial_match(text, close + "\n\n")
        self._held = text[cut:]
        is_text = finish_reason == "stop" and not self._held.startswith(close)
        return text if is_text else text[:cut]

    def _block(self, thinking: Thinking) -> Parse[None]:
        """Reads as far as the answer."""
        scanner, thoughts = self._scanner, self._thoughts
        yield from scanner.space()
        if not ((yield from scanner.accept(thinking.open)) or thinking.has_begun):
            scanner.at = self.reasoning_end = self._answer_start = 0
            return
        self.is_reasoning = True
        yield from scanner.space()
        start = self._settled = scanner.at
        is_closed = yield from self._read_thoughts(thinking.close, start)
        self.is_reasoning = False
        thoughts.end(scanner.is_cut and not is_closed)
        end = scanner.at
        yield from scanner.space()
        if (around := thinking.around_answer) and (yield from scanner.accept(around[0])):
            self._answer_close = around[1]
            yield from scanner.space()

        # Calls in the reasoning are made if the reply has no answer. One doubt is borne, of three:
        # that text follows them, that the block was closed, or that the token limit ended it.
        kept = thoughts.scanner.size
        if thoughts.calls_start is not None and not (yield from scanner.peek()):
            signs = (thoughts.ends_in_calls, not is_closed, not scanner.is_cut)
            kept = thoughts.calls_start if sum(signs) >= 2 else kept
        self._reasoning.add(scanner.slice(self._settled, start + kept))
        if kept < thoughts.scanner.size:
            self._answer.feed(thoughts.scanner.slice(kept, thoughts.scanner.size))
            end = start + kept
        elif not is_closed:
            self._reasoning.keep_space()
        self.reasoning_end = end
        self._answer_start = self._settled = scanner.at

    def _read_thoughts(self, close: str, start: int) -> Parse[bool]:
        """True at the closing tag, unless it stands between backticks or in a call's value."""
        scanner, thoughts = self._scanner, self._thoughts
        plain = re.compile(f"[^{re.escape(close[0])}]*")
        while (yield from scanner.peek()):
            here = scanner.at
            is_forced = thoughts.open_call and thoughts.open_call[0].is_forced
            if is_forced or not (yield from scanner.accept(close)):
                scanner.at += 1
                scanner.arrived(plain)
            elif (yield from self._take_rest_of_arguments(start)):
                pass
            elif scanner.slice(max(here - 1, 0), here) != "`" or (yield from scanner.peek()) != "`":
                return True
            thoughts.feed(scanner.slice(here, scanner.at))
            self._reasoning.add(scanner.slice(self._settled, start + thoughts.settled))
            self._settled = start + thoughts.settled
        return False

    def _take_rest_of_arguments(self, start: int) -> Parse[bool]:
        """After a closing tag inside a call: whether the call goes on, or was a draft given up."""
        scanner, calls, call = self._scanner, self._calls, self._thoughts.open_call
        if calls is None or call is None or calls.have_grammar:  # A grammar took the tag as such.
            return False
        after_tag, scanner.at = scanner.at, start + call[1]
        if (yield from CallReader(scanner, calls).take_whole_arguments(call[0], after_tag)):
            return True
        scanner.at = after_tag
        return False
