"""Reads calls to tools in any format, from its description."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tokenmill._server.replies.loose_json import LooseJson, quoted, read_whole
from tokenmill._server.replies.markup import Markup, Reading
from tokenmill._server.replies.notations import NotationReader, is_well_formed
from tokenmill._server.replies.parameters import Parameters
from tokenmill._server.replies.scanning import Parse, Scanner
from tokenmill._server.replies.tagged_arguments import TaggedArguments
from tokenmill._text.tool_formats import Form, ToolFormat

if TYPE_CHECKING:  # It needs pydantic, which the command line does without.
    from tokenmill._server.bodies import Function

_MOST_SLIPS = 2  # before a call's arguments
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", *_ARGUMENT_KEYS, "type", "id", "function")
_SEPARATOR = re.compile(r"[,;]*")
_CLOSING_BRACKETS = re.compile(r"[}\]]*")
_NAME = re.compile(r"[\w.:-]*")


@dataclass(frozen=True)
class Calls:
    """The calls that a reply may make."""

    format: ToolFormat
    functions: Sequence[Function]
    required: bool = False
    several: bool = True
    answer_has_grammar: bool = False

    @property
    def allows_prose(self) -> bool:
        return not (self.required or self.answer_has_grammar)

    @functools.cached_property
    def have_grammar(self) -> bool:
        return bool(self.strict) or not (self.several and self.allows_prose)

    @functools.cached_property
    def strict(self) -> frozenset[str]:
        return frozenset(function.name for function in self.functions if function.strict)

    @functools.cached_property
    def parameters(self) -> dict[str, Parameters]:
        return {one.name: Parameters(one.parameters or {}) for one in self.functions}


class Sink:
    """Hears of calls as they are read. This one ignores them."""

    def begin(self, head: Head) -> None:
        pass

    def write(self, arguments: str) -> None:
        pass

    def end_arguments(self) -> None:
        pass

    def end_call(self) -> None:
        pass


class Head(NamedTuple):
    """A call, read as far as its arguments."""

    form: Form
    name: str
    slips: int
    is_clear: bool  # Otherwise it is a call only if closing tags follow, or it is the whole reply.
    arguments: str | None = None  # if they came before the name, or not as an object
    braces: int = 0  # that are open around the arguments
    is_forced: bool = False  # A grammar holds it to its schema.


class CallReader:
    def __init__(self, scanner: Scanner, calls: Calls) -> None:
        self._scanner = scanner
        self._calls = calls
        self._known = calls.parameters
        self._markup = Markup(scanner, calls.format)
        self._json = LooseJson(scanner)
        # The characters that can begin a call in the middle of a line.
        self.openers = "".join(sorted({*"<[{", *(form.lead[0] for form in calls.format.own)}))

    def find(self, *, grammar_sees_mark: bool, is_first: bool) -> Parse[Head | None]:
        """Takes the head of a call in the form that it fits best, or nothing."""
        scanner = self._scanner
        start, best, end = scanner.at, None, scanner.at
        if (yield from self._is_stray_bracket()):
            return None
        for form in self._calls.format.forms:
            head = yield from self._head(form, is_next=False)
            head = head and self._allowed(head, grammar_sees_mark if form.mark else is_first)
            if head and not head.slips:
                return head
            if head and (best is None or head.slips < best.slips):
                best, end = head, scanner.at
            scanner.rewind(start)
        scanner.at = end
        return best

    def could_begin(self, text: str) -> bool:
        """Whether text that the token limit cut is the start of a call."""
        text = "".join(text.split())
        leads = [form.mark for form in self._calls.format.forms if form.mark]
        for form in self._calls.format.own:
            leads += [step.text.replace(" ", "") for step in form.head if step.kind == "tag"]
            if not form.mark:
                begun = "NAME(" if form.notation else f'{{"name":"NAME","{form.key}":'
                lead = form.lead * bool(form.first) + begun
                leads += [lead.replace("NAME", name) for name in self._known]
        return any(text.startswith(lead) or lead.startswith(text) for lead in leads)

    def read_call(self, head: Head, sink: Sink) -> Parse[int]:
        """Takes the rest of a call. Returns how many tags closed it."""
        sink.begin(head)
        yield from self._arguments(head, sink)
        sink.end_arguments()
        yield from self._after_arguments(head)
        self._scanner.missed_text = False
        tail = yield from self._markup.take(head.form.tail)
        sink.end_call()
        return tail.tags

    def take_whole_arguments(self, head: Head, beyond: int) -> Parse[bool]:
        """Whether they go on past a position, and then end with no need of mending."""
        scanner = self._scanner
        start = scanner.at
        yield from self._arguments(head, Sink())
        end = scanner.at
        if end <= beyond:
            return False
        text = scanner.slice(start, end).lstrip()
        if notation := head.form.notation:
            return is_well_formed(text, notation)
        if text.startswith("{"):
            try:
                json.loads(text, strict=False)
            except (ValueError, RecursionError):
                return False
            return True
        tail = yield from self._markup.take(head.form.tail)
        scanner.at = end
        # Otherwise the closing tags may be those of a later call.
        return bool(tail.tags) and head.form.mark not in scanner.slice(beyond, end)

    def read_run(self, first: Head, sink: Sink) -> Parse[int]:
        """Takes a call and those that follow it directly. Returns how many tags closed them."""
        scanner, form, tags = self._scanner, first.form, 0
        head: Head | None = first
        while head:
            tags += yield from self.read_call(head, sink)
            if form.between:
                yield from scanner.space()
                yield from scanner.run(_SEPARATOR, 1)
            start = scanner.at
            if scanner.missed_text and self._rest_is_markup(form):
                break
            following = yield from self._head(form, is_next=True)
            has_grammar = head.is_forced and self._calls.several
            if not (head := following and self._allowed(following, has_grammar)):
                scanner.rewind(start)
        last = yield from self._markup.take(form.last)
        tags += last.tags
        if form.last and form.argument and not last.tags:  # as </tool_call> for </tool_calls>
            yield from self._markup.follow(form.tail, most=0)
        if scanner.missed_text and self._rest_is_markup(form):
            scanner.skip_rest()
        for other in () if form.mark else self._calls.format.forms:
            if other.last and other.last[-1].kind == "tag":  # Its first tag may have been lost.
                yield from self._markup.follow(other.last[-1:], most=0)
        return tags

    def _is_stray_bracket(self) -> Parse[bool]:
        """A quick test that spares code and mathematics a try at each form."""
        scanner = self._scanner
        bracket = yield from scanner.peek()
        if bracket not in "<[{" or (yield from self._markup.next_tag()):
            return False
        scanner.at += 1
        following = yield from scanner.after_space()
        scanner.at -= 1
        if bracket == "{":
            return not (following.isalpha() or following in "\"'")
        if bracket == "[" and any(form.notation for form in self._calls.format.forms):
            return not (following == "{" or any(name[:1] == following for name in self._known))
        return bracket + following != "[{"

    def _rest_is_markup(self, form: Form) -> bool:
        scanner = self._scanner
        rest = scanner.slice(scanner.at, scanner.size).strip()
        steps = (step for step in form.steps if step.kind in ("tag", "text"))
        if form.notation and form.first:
            in_list = bool(_NAME.fullmatch(rest.removesuffix("(")))
        else:
            in_list = bool(form.between) and rest.startswith("{")
        return in_list or any(step.text.startswith(rest) for step in steps)

    def _allowed(self, head: Head, has_grammar: bool) -> Head | None:
        """A call with a slip has passed the grammar as text, so it may break a promise."""
        calls = self._calls
        if calls.have_grammar and has_grammar and not head.slips and head.form in calls.format.own:
            return head._replace(is_forced=True)
        is_free = head.name in self._known or not calls.have_grammar
        return head if is_free and calls.allows_prose and head.name not in calls.strict else None

    def _head(self, form: Form, is_next: bool) -> Parse[Head | None]:
        """The caller rewinds after None."""
        steps = form.head if is_next else form.first + form.head
        is_in_list = is_next and bool(form.notation and form.first)
        reading = yield from self._markup.follow(
            steps, most=_MOST_SLIPS, known=self._known, any_word=True, is_in_list=is_in_list
        )
        if reading is None:
            return None
        # Only a well-formed call may name a function that was not offered.
        is_marked = bool(form.mark) and not reading.slips
        if form.key:
            is_clear = is_next or bool(reading.tags) or not form.mark
            return (yield from self._object(form, reading, is_marked, is_clear))
        name = reading.slot
        if name is not None and not (is_marked or name in self._known):
            return None
        if form.notation:
            return (yield from self._notation_head(form, reading, is_next))
        if name and reading.tags and (yield from self._scanner.after_space()) == "{":
            return Head(form, name, reading.slips, is_clear=True)
        if form.argument:
            return (yield from self._tagged_head(form, reading, is_next))
        return None

    def _notation_head(self, form: Form, reading: Reading, is_next: bool) -> Parse[Head | None]:
        """Looks at what follows the name, and takes none of it."""
        assert form.notation
        scanner, name = self._scanner, reading.slot
        if not name or (yield from scanner.peek()) != form.notation.brackets[0]:
            return None
        if reading.tags or (is_next and form.first):
            return Head(form, name, reading.slips, is_clear=True)
        is_clear = is_next or not (form.mark or reading.slips)
        if (
            yield from NotationReader(scanner, form.notation, None).has_arguments()
        ):  # unlike prose
            return Head(form, name, reading.slips, is_clear)
        return None

    def _tagged_head(self, form: Form, reading: Reading, is_next: bool) -> Parse[Head | None]:
        """Looks at what follows the name, and takes none of it."""
        assert form.argument
        scanner, name, start = self._scanner, reading.slot, self._scanner.at
        if name is None and not (reading.tags or (is_next and form.first)):
            return None
        argument = yield from self._tagged(form, name or "").head(most=2)
        scanner.at = start
        if name is None:  # Its tag was lost, but the first key may belong to one function alone.
            key = argument.slot if argument and not argument.slips else None
            owners = [one for one, parameters in self._known.items() if key in parameters.schemas]
            return Head(form, owners[0], reading.slips, True) if len(owners) == 1 else None
        if argument and (argument.tags or reading.tags):
            return Head(form, name, reading.slips, is_clear=True)
        tail = yield from self._markup.follow(form.tail, most=1)
        scanner.at = start
        if scanner.missed_text and not (tail and not tail.slips):
            return None
        if tail and tail.tags and (name in self._known or not tail.slips):
            return Head(form, name, reading.slips, is_clear=True)
        if reading.slips or name not in self._known:
            return None
        if not (yield from scanner.after_space()):
            return Head(form, name, 0, is_clear=True)
        # The first value may have lost its head.
        return Head(form, name, 1, False) if (yield from scanner.peek()) == "\n" else None

    def _object(
        self, form: Form, reading: Reading, is_marked: bool, is_clear: bool
    ) -> Parse[Head | None]:
        """Reads {"name": ..., "arguments": as far as the arguments, or else whole."""
        scanner = self._scanner
        yield from scanner.space()
        if not (scanner.may_look_far and (yield from scanner.accept("{"))):
            return None
        members: dict[str, str] = {}
        name, braces = None, 1
        while (key := (yield from self._next_key())) is not None:
            if key not in _CALL_KEYS and not reading.tags:
                return None
            yield from scanner.space()
            if (yield from scanner.peek()) == "{":
                if name and self._means_arguments(key, name):
                    return Head(form, name, reading.slips, is_clear, braces=braces)
                if key == "function":  # as OpenAI's API wraps a call
                    scanner.at += 1
                    braces += 1
                    continue
            pieces: list[str] = []
            yield from self._json.value(pieces.append)
            members[key] = "".join(pieces)
            if scanner.is_cut and not (yield from scanner.peek()):
                return None
            if key in ("name", "function") and name is None and members[key].startswith('"'):
                name = json.loads(members.pop(key))
                if not (name in self._known or (is_marked and name)):
                    return None
        is_closed = yield from self._close_object(braces)
        arguments = _arguments_among(members)
        if not name or arguments is None or not (is_closed or name in self._known):
            return None
        if not is_closed and scanner.missed_text:
            return None
        is_clear = is_clear and bool(reading.tags or members.keys() & _ARGUMENT_KEYS)
        return Head(form, name, reading.slips, is_clear, arguments)

    def _means_arguments(self, key: str, name: str) -> bool:
        is_parameter = name in self._known and key in self._known[name].schemas
        return key in _ARGUMENT_KEYS or (key.startswith(("arg", "param")) and not is_parameter)

    def _next_key(self) -> Parse[str | None]:
        scanner = self._scanner
        start = scanner.at
        yield from scanner.space()
        yield from scanner.accept(",")
        yield from scanner.space()
        if (key := (yield from self._json.key())) is None:
            scanner.at = start
        return key

    def _close_object(self, braces: int) -> Parse[bool]:
        """Takes the braces that there are, and one too many."""
        scanner, count = self._scanner, 0
        start = scanner.at
        if not (
            braces
            and (yield from scanner.accept(","))
            and (yield from scanner.after_space()) == "}"
        ):
            scanner.at = start
        while count <= braces and (yield from scanner.after_space()) == "}":
            yield from scanner.space()
            scanner.at += 1
            count += 1
        return count >= braces

    def _arguments(self, head: Head, sink: Sink) -> Parse[None]:
        scanner = self._scanner
        ends = None if head.is_forced else functools.partial(self._ends_in_string, head.form)
        if head.arguments is not None:
            sink.write(head.arguments)
        elif notation := head.form.notation:
            names = self._known[head.name].schemas if head.name in self._known else ()
            yield from NotationReader(scanner, notation, ends).arguments(sink.write, names)
        elif (yield from scanner.after_space()) == "{":
            yield from scanner.space()
            yield from LooseJson(scanner, ends).value(sink.write)
        else:
            is_strict = head.name in self._calls.strict
            reader = self._tagged(head.form, head.name)
            yield from reader.read(sink.write, is_forced=head.is_forced, is_strict=is_strict)

    def _after_arguments(self, head: Head) -> Parse[None]:
        if head.form.argument:
            return
        while head.braces and (yield from self._scanner.after_space()) == ",":
            if (yield from self._next_key()) is None:
                break
            yield from self._json.value(Sink().write)
        yield from self._close_object(head.braces)

    def _ends_in_string(self, form: Form) -> Parse[bool]:
        """Whether a string lost its quote: the call's closing tags end the reply, or the line."""
        scanner = self._scanner
        start = scanner.at
        braces = yield from scanner.run(_CLOSING_BRACKETS, 8)
        breaks = "\n" in (yield from scanner.space())  # which valid JSON cannot do in a string
        closing = yield from self._markup.follow(form.tail + form.last, most=1)
        ends = bool(closing and closing.tags)
        if ends and not (braces and breaks and not form.notation):
            ends = not ((yield from scanner.after_space()) or scanner.is_cut)
        scanner.at = start
        return ends

    def _tagged(self, form: Form, name: str) -> TaggedArguments:
        parameters = self._known.get(name) or Parameters({})
        return TaggedArguments(self._markup, form, parameters, lambda: self._take_head(form))

    def _take_head(self, form: Form) -> Parse[bool]:
        start = self._scanner.at
        head = yield from self._head(form, is_next=True)
        if head is None or not head.is_clear or self._scanner.at == start:
            self._scanner.at = start
            return False
        return True


def _arguments_among(members: dict[str, str]) -> str | None:
    """From the members of a call's object other than its name, each as JSON."""
    key = next((key for key in _ARGUMENT_KEYS if key in members), None)
    if key is None:  # They stand beside the name.
        pairs = (f"{quoted(key)}: {text}" for key, text in members.items() if key not in _CALL_KEYS)
        return f"{{{', '.join(pairs)}}}"
    text = members[key]
    if text in ("null", '""', "[]"):
        return "{}"
    if not text.startswith('"'):
        return text if text.startswith("{") else None
    try:
        value = read_whole(json.loads(text))
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return written if isinstance(value, dict) else None
