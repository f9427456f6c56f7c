"""The grammar of a whole chat reply: free reasoning, then an answer or calls to tools."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokenmill._guided.grammars import Grammars, check_size, has_tag, json_schema
from tokenmill._server.replies.calls import Calls
from tokenmill._server.replies.lark import GAP, Lark, escaped
from tokenmill._server.replies.notation_grammar import NotationGrammar
from tokenmill._server.replies.tagged_grammar import TaggedGrammar, can_be_tagged
from tokenmill._text.reasoning import Thinking
from tokenmill._text.tool_formats import Form

if TYPE_CHECKING:
    from tokenmill._server.bodies import Function

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def reply_grammar(
    answer: Grammars | None,
    calls: Calls | None,
    thinking: Thinking | None,
    special: Mapping[str, int],
) -> Grammars | None:
    """`special` has the ids of those tags that are special tokens. None leaves the reply free."""
    calls = calls if calls and calls.have_grammar else None
    if calls is None and (answer is None or thinking is None or has_tag(answer, thinking.close)):
        return answer
    if calls:
        check_functions(calls)
    lark = Lark(special)
    runs = {form: _run(lark, calls, form) for form in calls.format.own} if calls else {}
    if calls and calls.allows_prose:
        options = _among_prose(lark, calls, runs, thinking)
    else:
        options = [
            f"{GAP if form.mark else ''} {lark.literal(form.mark)} {run} {GAP}"
            for form, run in runs.items()
        ]
        options += [lark.include(answer)] if answer and not (calls and calls.required) else []
    reply = lark.rule(" | ".join(options))
    return lark.finish(_after_thought(lark, thinking, reply, runs) if thinking else reply)


def check_functions(calls: Calls) -> None:
    check_size(json.dumps([one.parameters for one in calls.functions], ensure_ascii=False))


def json_arguments(lark: Lark, function: Function) -> str:
    schema = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
    return lark.include([{"json_schema": json_schema(schema, lenient=not function.strict)}])


def _after_thought(lark: Lark, thinking: Thinking, reply: str, runs: Mapping[Form, str]) -> str:
    # A thinking budget can end it inside a character.
    closed = lark.until(thinking.close, lark.terminal(r"/[^\xFF]+/") + "?")
    answer = f"/\\n{{0,2}}/ {reply}"
    thought = f"{closed} {answer}"
    # A call at the start of a line can end the reply in place of the closing tag.
    lines = lark.terminal(rf"/([^\xFF]*\n|[ \t\r\n]*{escaped(thinking.open)})?[ \t\r]*/")
    calls = {form: f"{lark.until(form.mark, lines)} {runs[form]}" for form in runs if form.mark}
    for form in [form for form in calls if form.is_open_ended]:
        ending = f"({lark.literal(thinking.close)} {answer})?"
        thought = f"({thought} | {calls.pop(form)} {GAP} {ending})"
    if calls:
        call = lark.rule(" | ".join(calls.values()))
        thought = f"({call}* {thought} | {call}+ {GAP})"
    opening = lark.literal(thinking.open)
    if not thinking.has_begun:
        return f"{opening} {thought} | {reply}"
    return f"{opening}? {thought}" if thinking.open in lark.special else thought


def _among_prose(
    lark: Lark, calls: Calls, runs: Mapping[Form, str], thinking: Thinking | None
) -> list[str]:
    # Prose cannot begin as reasoning or a bare call does, or what follows would pass unchecked.
    reserved = [thinking.open] if thinking and not thinking.has_begun else []
    reserved += [form.lead for form in runs if not form.mark]
    unlike = [rf"\s*{escaped(text)}.*" for text in reserved]
    # The lexer does not go back, so white space before a call must end at its first character.
    unlike += [rf"\s+{escaped(form.lead[0])}.*" for form in runs if not form.mark]
    prose = lark.text(".+", *unlike)
    # What follows a single call can only close the Markdown that quotes it.
    marks = (f".*{escaped(form.mark)}.*" for form in runs if form.mark)
    after = prose if calls.several else lark.text(r"\s*[`~].*", *marks)
    options, marked = [prose], []
    for form, run in runs.items():
        if not form.mark:
            options.append(f"{run} {GAP}")
            continue
        # After a backtick a tag is quoted. A special token cannot be a part of prose, though.
        lead = prose if form.mark in lark.special else lark.text(".*[^`]", *unlike)
        call = f"{lark.until(form.mark, lead + '?')} {run}"
        if form.is_open_ended:
            options.append(f"{call} {GAP}")
        else:
            marked.append(call)
    if marked:
        options.append(f"({' | '.join(marked)}){'+' * calls.several} (GAP | {after})?")
    return options


def _run(lark: Lark, calls: Calls, form: Form) -> str:
    """One call or several, from after the mark that begins them."""
    marked = int(bool(form.mark) and not form.first)  # Each call begins with the mark.
    choices = (
        f"{lark.steps(form.head[marked:], function.name)} {_body(lark, calls, form, function)}"
        for function in calls.functions
    )
    call = lark.rule(f"({' | '.join(choices)}) {lark.steps(form.tail)}")
    between = f"{lark.literal(form.between)} {GAP} {lark.steps(form.head[:marked])}"
    more = f"({between} {call})*" if calls.several else ""
    return lark.rule(
        f"{lark.steps(form.first[bool(form.mark) :])} {call} {more} {lark.steps(form.last)}"
    )


def _body(lark: Lark, calls: Calls, form: Form, function: Function) -> str:
    parameters = calls.parameters[function.name]
    if form.argument and can_be_tagged(parameters):
        body = TaggedGrammar(lark, form.argument, parameters, function.strict).arguments()
    elif notation := form.notation:
        whole = '"(" {} ")"' if notation.brackets == "()" else "{}"
        spelt = NotationGrammar(lark, notation, parameters, function.strict).arguments()
        body = spelt or whole.format(json_arguments(lark, function))
    else:
        body = json_arguments(lark, function) + f" {GAP}" * bool(form.argument)
    if form.key:
        opening = lark.literal(f'{{"name": "{function.name}", "{form.key}": ')
        body = f'{opening} {body} "}}"'
    return body
