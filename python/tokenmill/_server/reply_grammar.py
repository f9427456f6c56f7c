"""The grammar of a whole chat reply: free reasoning, then an answer or calls to tools."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenmill._guided.grammars import Grammars, json_schema
from tokenmill._server.bodies import Function
from tokenmill._server.reasoning import Thinking
from tokenmill._server.tool_formats import Style, ToolFormat

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Calls:
    """The calls that a reply may make."""

    format: ToolFormat
    functions: Sequence[Function]
    required: bool
    several: bool


def reply_grammar(
    answer: Grammars | None,
    calls: Calls | None,
    thinking: Thinking | None,
    special: Mapping[str, int],
) -> Grammars | None:
    """`special` has the ids of those tags that are special tokens. None leaves the reply free."""
    if calls and not (answer or calls.required):
        strict = any(function.strict for function in calls.functions)
        calls = calls if strict or not calls.several else None
    if calls is None and (answer is None or thinking is None):
        return answer
    lark = _Lark(special)
    options = [lark.include(answer)] if answer and not (calls and calls.required) else []
    if calls:
        options += lark.calls(calls, free_text=not (answer or calls.required))
    reply = lark.rule(" | ".join(options))
    reserved = ["{"] if calls and calls.format.bare else []
    if thinking is None:
        return lark.finish(reply, reserved)
    opening = lark.literal(thinking.open)
    thought = f"{lark.text_until(thinking.close, 'THOUGHT')} /\\n{{0,2}}/ {reply}"
    if not thinking.has_begun:
        return lark.finish(f"{opening} {thought} | {reply}", [*reserved, thinking.open])
    return lark.finish(f"{opening}? {thought}" if thinking.open in special else thought, reserved)


class _Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._rules: list[str] = []
        self._included: Grammars = []

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def include(self, grammars: Grammars) -> str:
        [grammar] = grammars
        name = f"part{len(self._included)}"
        self._included.append({"name": name, **grammar})
        return f"@{name}"

    def literal(self, text: str) -> str:
        tags = "|".join(map(re.escape, self._special))
        pieces = filter(None, re.split(f"({tags})", text) if tags else [text])
        return " ".join(
            f"<[{self._special[piece]}]>"
            if piece in self._special
            else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
        )

    def text_until(self, tag: str, text: str) -> str:
        if tag in self._special:
            return f"{text}? {self.literal(tag)}"
        return self.rule(f"{text}? {self.literal(tag)}", "[lazy]")

    def calls(self, calls: Calls, free_text: bool) -> list[str]:
        """The alternatives for a reply."""
        arguments = {}
        for function in calls.functions:
            schema = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
            grammar = {"json_schema": json_schema(schema, lenient=not function.strict)}
            arguments[function.name] = self.rule(self.include([grammar]))
        options = ["TEXT"] if free_text else []
        for style in calls.format.styles:
            marked = free_text and style.mark
            lead = self.text_until(style.mark, "TEXT") if marked else self.literal(style.mark)
            options.append(f"{lead} {self._after_mark(style, arguments, calls.several)}")
        return options

    def _after_mark(self, style: Style, arguments: Mapping[str, str], several: bool) -> str:
        heads = (
            f"{self.literal(style.before.replace('NAME', name))} {rule}"
            for name, rule in arguments.items()
        )
        call = self.rule(f"({' | '.join(heads)}) {self.literal(style.after)}")
        more = f"({self.literal(style.between)} {call})*" if several else ""
        return f"{self.literal(style.first)} {call} {more} {self.literal(style.last)}"

    def finish(self, start: str, reserved: Sequence[str]) -> Grammars:
        """Free text cannot begin with one of `reserved`, or what follows would pass unchecked."""
        unlike = "".join(rf" & ~/(?su:\s*{re.escape(text)}.*)/" for text in reserved)
        lines = [
            # Patterns then match bytes unless they say (?u). To llguidance a special token is bytes
            # too, of which the first is 0xFF, and free text must not swallow one.
            '%llguidance {"allow_invalid_utf8": true}',
            f"start: {start}",
            *self._rules,
            f"TEXT: /(?su:.+)/{unlike}",
            r"THOUGHT: /[^\xFF]+/",  # A thinking budget can end it inside a character.
        ]
        return [{"lark_grammar": "\n".join(lines)}, *self._included]
