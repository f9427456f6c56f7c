"""gpt-oss's replies: a series of messages, each with a channel and perhaps a recipient.

OpenAI's library is not used. It downloads a vocabulary of its own, so it fails without a network
and does not know a fine-tuned model's tokens.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from tokenmill._guided.grammars import Grammars, has_tag
from tokenmill._server.replies.calls import Calls
from tokenmill._server.replies.grammar import check_functions, json_arguments
from tokenmill._server.replies.lark import Lark
from tokenmill._server.replies.loose_json import LooseJson
from tokenmill._server.replies.parser import News
from tokenmill._server.replies.scanning import Parse, Scanner
from tokenmill._server.replies.sections import CallDeltas, Part
from tokenmill._text.detokenizer import TOKEN_SIGN
from tokenmill._text.reasoning import HARMONY_EFFORTS

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = (
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")
)
_ENDS = (_END, "<|call|>", "<|return|>")
TAGS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)
EFFORTS = HARMONY_EFFORTS

_TEXT = re.compile(f"[^{TOKEN_SIGN}]*")
_LONGEST_HEADER = 256  # characters between two of its tokens
_RECIPIENT = re.compile(r"\bto=([\w.:-]+)")
# What a header has after each token. If <|message|> is lost, the rest is the message's text.
_FIELDS = {
    "": re.compile(r"(\s*to=[\w.:-]+\s*(json\b)?)?"),
    _START: re.compile(r"\s*(assistant)?\s*(to=[\w.:-]+)?\s*(json\b)?"),
    _CHANNEL: re.compile(r"\s*(analysis|commentary|final)?\s*(to=[\w.:-]+)?\s*(json\b)?"),
    _CONSTRAIN: re.compile(r"\s*\w*\s*"),
}


class _Header(NamedTuple):
    channel: str = ""
    recipient: str = ""


class HarmonyParser:
    """As `ReplyParser`, for text in which `TOKEN_SIGN` precedes each of the `TAGS`.

    So a tag that the model spells out, as when it quotes a tool's result, stays text.
    """

    def __init__(self, calls: Calls | None, is_in_answer: bool = False) -> None:
        self.reasoning_end: int | None = None
        self.may_end_thinking = False
        self._calls = calls
        self._scanner = Scanner()
        self._deltas = CallDeltas(calls)
        self._thoughts: list[tuple[int, int | None]] = []
        self._texts: dict[Part, list[str]] = {Part.REASONING: [], Part.CONTENT: []}
        self._partings: dict[Part, str] = {}  # what stands before a part's next text
        self._spans: list[tuple[Part, int]] = []
        self._parse = self._messages(is_in_answer)

    @property
    def has_calls(self) -> bool:
        return self._deltas.count > 0

    @property
    def reasoning_spans(self) -> list[tuple[int, int | None]]:
        return self._thoughts

    def feed(self, text: str, finish_reason: str | None = None) -> News:
        self._scanner.feed(text)
        if finish_reason:
            self._scanner.end(finish_reason == "length")
        next(self._parse, None)
        reasoning, content = map("".join, self._texts.values())
        self._texts = {part: [] for part in self._texts}
        spans, self._spans = self._spans, []
        return News(reasoning, content, self._deltas.take(), spans)

    def _messages(self, is_in_answer: bool) -> Parse[None]:
        scanner = self._scanner
        if is_in_answer:
            yield from self._text(Part.CONTENT)
        while (yield from scanner.peek()):
            start = scanner.at
            header = yield from self._header()
            self._mark(Part.REASONING)  # No stop string applies to markup.
            if header is None:
                continue
            name = header.recipient.removeprefix("functions.")
            is_function = name != header.recipient
            if self._calls and name and (is_function or (yield from self._has_object())):
                self.reasoning_end = self.reasoning_end or start
                yield from self._call(name)
            elif header.channel == "analysis" or (name and not is_function):
                self._thoughts.append((start, None))
                self.may_end_thinking = not name
                yield from self._text(Part.REASONING)
                self._thoughts[-1] = (start, scanner.at)
            else:
                if header.channel == "final":
                    self.reasoning_end = self.reasoning_end or start
                yield from self._text(Part.CONTENT)

    def _has_object(self) -> Parse[bool]:
        """The tools that gpt-oss knows from its training take code or JSON."""
        return (yield from self._scanner.after_space()) == "{"

    def _tag(self) -> Parse[str]:
        """Takes the tag whose sign comes next. Nothing at the end of the text."""
        scanner = self._scanner
        if (yield from scanner.accept(TOKEN_SIGN)):
            for tag in TAGS:
                if (yield from scanner.accept(tag)):
                    return tag
            if scanner.is_cut:
                scanner.skip_rest()
        return ""

    def _header(self) -> Parse[_Header | None]:
        """Takes it. None if no message follows."""
        scanner, header, tag = self._scanner, _Header(), ""
        while True:
            start, opener = scanner.at, tag
            text = yield from scanner.run(_TEXT, _LONGEST_HEADER)
            is_long = len(text) == _LONGEST_HEADER
            tag = "" if is_long else (yield from self._tag())
            if has_lost_tag := not tag or tag in _ENDS:
                fields = _FIELDS[opener].match(text)
                assert fields
                is_all_header = fields.end() == len(text)
                text = fields[0]
            if opener == _CHANNEL and (word := re.match(r"\s*(\w+)", text)):
                header = header._replace(channel=word[1])
            if (found := _RECIPIENT.search(text)) and found[1] not in ("assistant", "user", "all"):
                header = header._replace(recipient=found[1])
            if tag == _MESSAGE:
                return header
            if has_lost_tag:
                if scanner.is_cut and not (tag or is_long):
                    return None
                if is_all_header and not (header.recipient or is_long):
                    return None
                scanner.at = start + len(text)
                return header

    def _body(self) -> Parse[str]:
        """Takes some of a message's text. Nothing once it has ended."""
        scanner = self._scanner
        while (yield from scanner.peek()):
            if text := scanner.arrived(_TEXT):
                return text
            start = scanner.at
            tag = yield from self._tag()
            if tag in (_START, _CHANNEL):
                scanner.at = start
            if tag not in (_MESSAGE, _CONSTRAIN):
                break
            self._mark(Part.REASONING)
        self.may_end_thinking = False
        return ""

    def _text(self, part: Part) -> Parse[None]:
        while text := (yield from self._body()):
            self._texts[part].append(self._partings.get(part, "") + text)
            self._partings[part] = ""
            self._mark(part)
        if part in self._partings:
            self._partings[part] = "\n\n"
        self._mark(Part.REASONING)

    def _call(self, name: str) -> Parse[None]:
        scanner, deltas = self._scanner, self._deltas
        deltas.begin(name)
        body = Scanner()
        arguments = self._arguments(body)
        while text := (yield from self._body()):
            body.feed(text)
            next(arguments, None)
            self._mark(Part.CALL)
        is_closed = scanner.slice(max(scanner.at - 2, 0), scanner.at) == "|>"
        body.end(scanner.is_cut and scanner.at == scanner.size and not is_closed)
        next(arguments, None)

    def _arguments(self, body: Scanner) -> Parse[None]:
        yield from body.space()
        if (yield from body.peek()) == "{":
            return (yield from LooseJson(body).value(self._deltas.write))
        text = (yield from body.run(_TEXT)).rstrip()
        if not body.is_cut:  # Text that is no object is left for the client to refuse.
            self._deltas.write(json.dumps({"": text} if text else {}, ensure_ascii=False))

    def _mark(self, part: Part) -> None:
        self._spans.append((part, self._scanner.at))


def harmony_grammar(
    answer: Grammars | None, calls: Calls | None, special: Mapping[str, int], is_in_answer: bool
) -> Grammars | None:
    """As `reply_grammar`: perhaps reasoning, and then the answer or one call."""
    calls = calls if calls and calls.have_grammar else None
    if calls is None and (answer is None or is_in_answer or has_tag(answer, TAGS[1])):
        return answer
    lark = Lark(special)
    start, channel, constrain, message, end = map(lark.literal, TAGS[:5])
    text = lark.terminal(r"/[^\xFF]+/") + "?"  # A thinking budget can end it inside a character.
    assistant = f'{start} "assistant"'
    then = lark.rule(f"{text} {end} {assistant}")
    as_json = lark.rule(f'(" "? {constrain} " "? "json" | " json")? {message}')

    replies = []
    if calls:
        check_functions(calls)
        either = lark.rule(f'{channel} ("commentary" | "analysis")')
        for function in calls.functions:
            to = lark.literal(f" to=functions.{function.name}")
            body = json_arguments(lark, function)
            replies.append(f"({to} {either} | {either} {to}) {as_json} {body}")
    final = text if answer is None else lark.include(answer)
    may_answer = not (calls and calls.required)
    if may_answer:
        replies.append(f'{channel} "final" {as_json} {final}')
    reply = lark.rule(" | ".join(replies))
    if is_in_answer:
        continued = [final] * may_answer + [f"{then} {reply}"] * (answer is None or not may_answer)
        return lark.finish(" | ".join(continued))
    preamble = f'({channel} "commentary" {message} {then})?' * bool(calls and calls.allows_prose)
    return lark.finish(
        f'({assistant})? ({channel} "analysis" {message} {then})? {preamble} {reply}'
    )
