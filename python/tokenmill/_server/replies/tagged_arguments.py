"""Arguments that a model writes between tags, turned into a JSON object.

Nothing escapes a tag inside a value, so a value ends only where the markup of a call goes on.
"""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill._server.replies.loose_json import LooseJson, Write, quoted
from tokenmill._server.replies.markup import Markup, Reading
from tokenmill._server.replies.parameters import Parameters
from tokenmill._server.replies.scanning import Parse, Scanner
from tokenmill._text.tool_formats import Form

_PLAIN = re.compile(r"[^</]*")
_LINE_FEEDS = re.compile(r"\n*")
_BLANKS = re.compile(r"[ \t]*")


class _End(enum.Enum):
    NO = enum.auto()
    MAYBE = enum.auto()  # Closing tags, and then text. The last of these counts if no better comes.
    ARGUMENT = enum.auto()  # Another follows.
    CALL = enum.auto()
    CUT = enum.auto()  # The token limit came before the markup could tell.


@dataclass
class _Value:
    key: str | None  # None if its tag was lost
    slips: int  # in its head
    start: int
    written: int  # how much has been passed on, if it streams
    streams: bool
    has_margin: bool
    shows_argument: bool = False  # It holds the head of an argument as text.


class TaggedArguments:
    """Reads the arguments of one call."""

    def __init__(
        self,
        markup: Markup,
        form: Form,
        parameters: Parameters,
        take_head: Callable[[], Parse[bool]],
    ) -> None:
        """`take_head` takes the start of another call, if one begins here."""
        assert form.argument
        self._scanner: Scanner = markup.scanner
        self._markup = markup
        self._tags = form.argument
        self._tail = form.tail
        self._last = form.last
        # Each argument is a pair of tags with its value between them, on a line of its own.
        self._is_one_to_a_line = len(form.argument.head) == 1 and not form.argument.margin
        self._parameters = parameters
        self._take_head = take_head
        self._given: set[str] = set()
        self._is_forced = self._is_strict = self._key_is_lost = False

    def read(self, write: Write, *, is_forced: bool, is_strict: bool) -> Parse[None]:
        """A forced call came through a grammar, so it has no slips to look for."""
        scanner = self._scanner
        self._is_forced, self._is_strict = is_forced, is_forced and is_strict
        write("{")
        self._key_is_lost = True
        keyless = None
        while True:
            scanner.missed_text = False
            head = yield from self.head(most=2)
            if scanner.missed_text:
                scanner.skip_rest()
                return
            if head is None and (not self._key_is_lost or (yield from self._call_ends())):
                break
            self._key_is_lost = False
            if is_forced and head and head.slot and self._is_json(head.slot):
                yield from self._copy_json(head.slot, write)
                continue
            value = yield from self._begin_value(head, write)
            end = yield from self._find_end(value, write)
            text = yield from self._finish_value(value, end, write)
            if text is None:
                return
            keyless = text if value.key is None else keyless
        if keyless is not None:
            missing = self._missing(self._parameters.required) or self._missing()
            # Rather than guess among several, leave the value for the client to refuse.
            self._write_argument(missing[0] if len(missing) == 1 else "", keyless, write)
        start = scanner.at
        if (yield from self._markup.take(self._tail)).tags or not scanner.missed_text:
            write("}")
        scanner.at = start

    def head(self, most: int) -> Parse[Reading | None]:
        """Takes the tags before a value. With a slip, only a key of the schema tells that it is."""
        start, keys = self._scanner.at, self._parameters.schemas
        head = yield from self._markup.follow(self._tags.head, most=most, known=keys)
        if head and head.slot and (head.slot in keys or not head.slips or (head.tags and not keys)):
            return head
        self._scanner.at = start
        return None

    def _missing(self, keys: list[str] | None = None) -> list[str]:
        wanted = self._parameters.schemas if keys is None else keys
        return [key for key in wanted if key not in self._given]

    def _call_ends(self) -> Parse[bool]:
        start = self._scanner.at
        tail = yield from self._markup.take(self._tail)
        ends = bool(tail.tags) or not (yield from self._scanner.after_space())
        self._scanner.at = start
        return ends

    def _is_json(self, key: str) -> bool:
        """Whether the grammar of a forced call takes only JSON for this value."""
        parameter = self._parameters[key]
        can_be_text = parameter.strings or parameter.words or parameter.takes_anything
        return not can_be_text or (self._is_strict and parameter.needs_quotes)

    def _copy_json(self, key: str, write: Write) -> Parse[None]:
        self._write_key(key, write)
        yield from self._scanner.space()
        yield from LooseJson(self._scanner).value(write)
        yield from self._markup.take((self._tags.close,))

    def _write_key(self, key: str, write: Write) -> None:
        write(f"{', ' if self._given else ''}{quoted(key)}: ")
        self._given.add(key)

    def _begin_value(self, head: Reading | None, write: Write) -> Parse[_Value]:
        scanner = self._scanner
        key, slips = (head.slot, head.slips) if head else (None, 1)
        has_margin = False
        if head is None:
            yield from scanner.run(_LINE_FEEDS)
        elif self._tags.margin or not head.has_last:  # Or a gap stands for a lost tag.
            has_margin = (yield from scanner.accept("\n")) and bool(self._tags.margin)
        streams = key is not None and self._parameters[key].is_text
        if key is not None and streams:
            self._write_key(key, write)
            write('"')
        return _Value(key, slips, scanner.at, scanner.at, streams, has_margin)

    def _finish_value(self, value: _Value, end: int | None, write: Write) -> Parse[str | None]:
        """The text that has not streamed, or None if the token limit cut the value."""
        scanner = self._scanner
        if end is None:
            scanner.skip_rest()
            return None
        scanner.rewind(end)
        closing = yield from self._close(value)
        text = scanner.slice(value.written, end)
        if not closing.tags:
            text = text.removesuffix("\n")  # the gap after the lost tag
        text = text.removesuffix(self._tags.margin)
        if value.streams:
            write(quoted(text)[1:])
        elif value.key is not None:
            self._write_argument(value.key, text, write)
        return text

    def _write_argument(self, key: str, text: str, write: Write) -> None:
        self._write_key(key, write)
        write(self._parameters[key].as_json(text, self._is_forced))

    def _stream(self, value: _Value, end: int, write: Write) -> None:
        if value.streams and end > value.written:
            text = self._scanner.slice(value.written, end)
            text = text.removesuffix("\n").removesuffix(self._tags.margin)  # These may be markup.
            value.written += len(text)
            write(quoted(text)[1:-1])

    def _find_end(self, value: _Value, write: Write) -> Parse[int | None]:
        """Where the value's text ends. None if the token limit came first."""
        scanner = self._scanner
        maybe = example = None  # The value streams up to the first of these.
        depth = 0  # of calls that the value shows as examples
        looks_for_examples = not self._is_forced and scanner.may_look_far
        while True:
            if maybe is None and example is None:
                self._stream(value, scanner.at, write)
            if not (yield from scanner.peek()):
                if scanner.is_cut:
                    self._stream(value, scanner.at, write)
                    return None
                if maybe is not None or example is None:
                    return scanner.at if maybe is None else maybe
                scanner.rewind(example)  # It took the value's own closing tags for its own.
                example, depth, looks_for_examples = None, 0, False
            here = scanner.at
            if scanner.arrived(_PLAIN):
                continue
            scanner.missed_text = False
            if not (yield from self._may_be_markup(value)):
                pass
            elif looks_for_examples and (yield from self._take_head()):
                example = here if example is None else example
                depth += 1
                continue
            elif depth:
                if (yield from self._markup.follow(self._tail, most=0)) or (
                    yield from self._markup.follow(self._tail[:1], most=0)
                ):
                    depth -= 1
                    continue
            elif (end := (yield from self._end_here(value))) is _End.CUT:
                self._stream(value, here, write)
                return None
            elif end is _End.MAYBE and scanner.may_look_far:
                maybe = here if maybe is None or example is None else maybe
                continue
            elif end is not _End.NO:
                if end is _End.CALL and maybe is not None and self._holds_lost_key(value, maybe):
                    self._key_is_lost = True
                    return maybe
                return here
            scanner.at = here + 1

    def _holds_lost_key(self, value: _Value, at: int) -> bool:
        """Whether a closing tag amid the text parts it from a required value without a head."""
        margin = "" if self._is_one_to_a_line else "\n"
        close, at = f"{margin}{self._tags.close.text}\n", at - len(margin)
        missing = [key for key in self._missing(self._parameters.required) if key != value.key]
        return len(missing) == 1 and self._scanner.slice(at, at + len(close)) == close

    def _may_be_markup(self, value: _Value) -> Parse[bool]:
        """A quick test that spares HTML and code the others."""
        scanner = self._scanner
        start = scanner.at
        if (yield from scanner.accept(self._tags.close.text[1:])):
            scanner.at = start
            return start == value.start or scanner.slice(start - 1, start) != "<"
        tag = yield from self._markup.next_tag()
        return scanner.missed_text or bool(tag and (tag.meant or tag.word == value.key))

    def _close(self, value: _Value) -> Parse[Reading]:
        return self._markup.take((self._tags.close,), known=(value.key or "",))

    def _end_here(self, value: _Value) -> Parse[_End]:
        """After MAYBE the scanner is past the closing tags, and otherwise anywhere."""
        scanner = self._scanner
        end = yield from (self._forced_end() if self._is_forced else self._free_end(value))
        return _End.CUT if end in (_End.NO, _End.MAYBE) and scanner.missed_text else end

    def _forced_end(self) -> Parse[_End]:
        if (yield from self._scanner.accept(self._tags.close.text)):
            for step in (self._tags.head[0], self._tail[0]):
                if (yield from self._markup.follow((step,), most=0)):
                    return _End.ARGUMENT
        return _End.NO

    def _free_end(self, value: _Value) -> Parse[_End]:
        scanner = self._scanner
        start = scanner.at
        # Around a value that has margins, tags stand on lines of their own.
        is_amid_line = value.has_margin and scanner.slice(start - 1, start) != "\n"
        closing = yield from self._close(value)
        # A model that misspelt this value's head may do so throughout.
        if head := (yield from self.head(most=1 + value.slips * 2 - closing.slips)):
            markup = scanner.slice(start, scanner.at) + (yield from scanner.peek())
            is_shown = not closing.tags and scanner.slice(start - 1, start) != "\n"
            is_doubtful = self._is_one_to_a_line and (head.slips or is_shown)
            if (is_amid_line or is_doubtful) and "\n" not in markup:
                return _End.NO
            return self._end_before(head, value, is_closed=bool(closing.tags))
        tag = yield from self._markup.next_tag()
        if tag and not (closing.tags or tag.is_closing):
            return _End.NO
        tail = yield from self._markup.take(self._tail)
        if not (closing.tags or tail.tags):
            return _End.NO
        end = scanner.at
        is_whole = closing.tags + tail.tags > sum(step.kind == "tag" for step in self._tail)
        if scanner.missed_text:
            return _End.CALL if closing.tags and not closing.slips else _End.CUT
        yield from scanner.run(_BLANKS)
        if is_whole and not is_amid_line and (yield from scanner.peek()) in "\r\n":
            return _End.CALL
        yield from scanner.space()
        if not (yield from scanner.peek()) or (yield from self._take_head()):
            return _End.CALL
        if self._last and is_whole and (yield from self._markup.follow(self._last, most=0)):
            return _End.CALL
        scanner.at = end
        return _End.MAYBE

    def _end_before(self, head: Reading, value: _Value, is_closed: bool) -> _End:
        keys = self._parameters.schemas
        is_new = head.slot not in self._given and head.slot != value.key
        is_wanted = is_new and (head.slot in keys or not keys)
        if (is_wanted and (is_closed or head.tags)) or (is_closed and not value.shows_argument):
            return _End.ARGUMENT
        value.shows_argument = True
        return _End.NO
