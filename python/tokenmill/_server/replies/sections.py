"""The reasoning and the answer of a reply: prose, with calls where it does not quote them."""

import abc
import enum
import re
from typing import Any

from tokenmill._server.replies.calls import CallReader, Calls, Head, Sink
from tokenmill._server.replies.markdown import Markdown, to_end_of_span
from tokenmill._server.replies.scanning import Parse, Scanner


class Part(enum.Enum):
    REASONING = enum.auto()
    CONTENT = enum.auto()
    CALL = enum.auto()


class Trimmed:
    """Text whose last white space is held back until more text follows."""

    def __init__(self) -> None:
        self.is_empty = True
        self._ready: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if words := text.rstrip():
            self.keep_space()
            self._ready.append(words)
            self.is_empty = False
        self._space.append(text[len(words) :])

    def keep_space(self) -> None:
        self._ready += self._space
        self._space.clear()

    def drop_space(self) -> str:
        space = "".join(self._space)
        self._space.clear()
        return space

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text


class CallDeltas:
    """The news of each call, as OpenAI streams it."""

    def __init__(self, calls: Calls | None) -> None:
        self.count = 0
        self._calls = calls
        self._deltas: list[dict[str, Any]] = []
        self._arguments: list[str] = []  # of the latest call
        self._is_surplus = False

    def begin(self, name: str) -> None:
        assert self._calls
        self._flush_arguments()
        self._is_surplus = self.count > 0 and not self._calls.several
        if not self._is_surplus:
            call = {"index": self.count, "id": self._calls.format.new_id(), "type": "function"}
            self._deltas.append(call | {"function": {"name": name, "arguments": ""}})
            self.count += 1

    def write(self, arguments: str) -> None:
        if not self._is_surplus:
            self._arguments.append(arguments)

    def take(self) -> list[dict[str, Any]]:
        self._flush_arguments()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _flush_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            if not self._deltas:
                self._deltas.append({"index": self.count - 1, "function": {}})
            self._deltas[-1]["function"]["arguments"] = arguments
        self._arguments.clear()


class _Section(Sink, abc.ABC):
    def __init__(self, calls: Calls | None) -> None:
        self.scanner = Scanner()
        self.may_be_in_call = False
        self._calls = calls
        self._markdown = Markdown()
        self._is_blank = True
        self._has_grammar = bool(calls and calls.have_grammar)
        self._heeds_markdown = True
        self._parse = self._read(CallReader(self.scanner, calls)) if calls else self._read_text()

    def feed(self, text: str) -> None:
        self.scanner.feed(text)
        next(self._parse, None)

    def end(self, is_cut: bool) -> None:
        self.scanner.end(is_cut)
        next(self._parse, None)

    @abc.abstractmethod
    def _take_text(self, text: str) -> None:
        """The text ends where the scanner is."""

    @abc.abstractmethod
    def _take_calls(self, reader: CallReader, head: Head, start: int) -> Parse[None]: ...

    @abc.abstractmethod
    def _take_cut_call(self, start: int) -> None:
        """The token limit came before a call's arguments."""

    @abc.abstractmethod
    def _find(self, reader: CallReader) -> Parse[Head | None]: ...

    def _read_text(self) -> Parse[None]:
        scanner = self.scanner
        while (yield from scanner.peek()):
            start, scanner.at = scanner.at, scanner.size
            self._take_text(scanner.slice(start, scanner.at))

    def _read(self, reader: CallReader) -> Parse[None]:
        scanner = self.scanner
        plain = re.compile(f"[^{re.escape(reader.openers)}\n]*")
        while character := (yield from scanner.peek()):
            start, markdown = scanner.at, self._markdown
            if character in reader.openers or (markdown.starts_line and not character.isspace()):
                self.may_be_in_call = True
                is_taken = yield from self._try_calls(reader, character)
                self.may_be_in_call = self._is_blank = False
                if is_taken:
                    continue
            scanner.at = max(scanner.at, start + 1)
            if not (character == "\n" or (markdown.starts_line and character.isspace())):
                scanner.arrived(plain)
            text = scanner.slice(start, scanner.at)
            markdown.feed(text)
            self._take_text(text)

    def _try_calls(self, reader: CallReader, character: str) -> Parse[bool]:
        """After False, whatever the scanner has taken is text."""
        scanner, markdown = self.scanner, self._markdown
        start = scanner.at
        if markdown.is_in_block(character) and self._heeds_markdown:
            return (yield from self._skip_forced_calls(reader))
        scanner.missed_text = False
        head = yield from self._find(reader)
        in_span = markdown.span and self._heeds_markdown
        if head is None:
            if in_span or not scanner.missed_text:
                return False
            if is_call := reader.could_begin(scanner.slice(start, start + 256)):
                scanner.skip_rest()
                self._take_cut_call(start)
            return is_call
        body = scanner.at
        if (in_span or not head.is_clear) and not scanner.may_look_far:
            scanner.at = start
            return False
        if in_span:
            # A stray backtick on an earlier line is not closed by one in the call's own values.
            if markdown.starts_line and not markdown.span_is_on_line:
                yield from reader.read_run(head, Sink())
            if (yield from to_end_of_span(scanner, markdown.span)) or scanner.missed_text:
                if not head.is_forced:
                    return False
                scanner.rewind(start)
                return (yield from self._skip_forced_calls(reader))
            scanner.rewind(body)
        if not head.is_clear:
            is_closed = yield from reader.read_run(head, Sink())
            if not is_closed and not (yield from self._is_all_there_is(head)):
                scanner.rewind(start)
                return False
            scanner.rewind(body)
        yield from self._take_calls(reader, head, start)
        return True

    def _skip_forced_calls(self, reader: CallReader) -> Parse[bool]:
        """A grammar holds quoted calls too. Nothing in their values may pass for a checked call."""
        scanner = self.scanner
        start = scanner.at
        head = (yield from self._find(reader)) if self._has_grammar else None
        if not (head and head.is_forced):
            scanner.rewind(start)
            return False
        yield from (reader.read_run if head.form.last else reader.read_call)(head, Sink())
        self._markdown.feed(".")
        self._take_text(scanner.slice(start, scanner.at))
        return True

    def _is_all_there_is(self, head: Head) -> Parse[bool]:
        if not (self._is_blank and (head.form.key or head.form.notation)):
            return False
        return not ((yield from self.scanner.after_space()) or self.scanner.is_cut)


class Reasoning(_Section):
    """Finds the calls that the reasoning would make if it ended there. They stay in its text."""

    def __init__(self, calls: Calls | None) -> None:
        super().__init__(calls)
        self.calls_start: int | None = None
        self.ends_in_calls = False
        self.open_call: tuple[Head, int] | None = None  # and where its arguments began
        # A grammar lets a call end the reasoning at the start of any line.
        self._heeds_markdown = not self._has_grammar
        self._read_to = 0
        self._calls_stand_apart = False  # They began a line, and tags closed them.

    @property
    def settled(self) -> int:
        """The text before this is reasoning, whatever follows."""
        return self._read_to if self.calls_start is None else self.calls_start

    def begin(self, head: Head) -> None:
        self.open_call = head, self.scanner.at

    def end_arguments(self) -> None:
        self.open_call = None

    def _take_text(self, text: str) -> None:
        self._read_to = self.scanner.at
        self.ends_in_calls = False
        if not self._calls_stand_apart:
            self.calls_start = None

    def _find(self, reader: CallReader) -> Parse[Head | None]:
        return reader.find(grammar_sees_mark=self._markdown.starts_line, is_first=False)

    def _take_calls(self, reader: CallReader, head: Head, start: int) -> Parse[None]:
        self._begin_calls(start)
        is_closed = yield from reader.read_run(head, self)
        self._calls_stand_apart &= bool(is_closed)
        yield from self.scanner.space()
        self._markdown = Markdown()

    def _take_cut_call(self, start: int) -> None:
        self._begin_calls(start)

    def _begin_calls(self, start: int) -> None:
        if not self.ends_in_calls:
            self.calls_start, self.ends_in_calls = start, True
            self._calls_stand_apart = self._markdown.starts_line


class Answer(_Section):
    def __init__(self, calls: Calls | None) -> None:
        super().__init__(calls)
        self.content = Trimmed()
        self.deltas = CallDeltas(calls)
        self.spans: list[tuple[Part, int]] = []  # what the text is, up to each position
        self._heeds_markdown = bool(calls and calls.allows_prose)
        self._parting: str | None = None  # what stands for the calls, should text follow them

    def end(self, is_cut: bool) -> None:
        super().end(is_cut)
        self.content.keep_space()

    def begin(self, head: Head) -> None:
        self.deltas.begin(head.name)

    def write(self, arguments: str) -> None:
        self.deltas.write(arguments)
        self._mark(Part.CALL)

    def end_call(self) -> None:
        self._mark(Part.CALL)

    def _mark(self, part: Part) -> None:
        if self.spans and self.spans[-1][0] is part:
            self.spans.pop()
        self.spans.append((part, self.scanner.at))

    def _take_text(self, text: str) -> None:
        self.content.add((self._parting or "") + text)
        self._parting = None
        if not self._calls:
            self.content.keep_space()
        self._mark(Part.CONTENT)

    def _find(self, reader: CallReader) -> Parse[Head | None]:
        assert self._calls
        scanner = self.scanner
        if not (self.content.is_empty or self._calls.allows_prose):
            return None
        before = scanner.slice(max(scanner.at - 4, 0), scanner.at)
        if before.rstrip().endswith('":') and (yield from scanner.peek()) in "{[":
            return None  # It is a value in other JSON.
        is_quoted = before.endswith("`")
        return (yield from reader.find(grammar_sees_mark=not is_quoted, is_first=self._is_blank))

    def _take_calls(self, reader: CallReader, head: Head, start: int) -> Parse[None]:
        before = self.content.drop_space() or self._parting
        yield from reader.read_run(head, self)
        after = yield from self.scanner.space()
        self._mark(Part.CALL)
        self._parting = None if self.content.is_empty else before or after or " "
        self._markdown = Markdown()

    def _take_cut_call(self, start: int) -> None:
        self.content.drop_space()
        self._mark(Part.CALL)
