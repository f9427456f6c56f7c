"""A structural tag, in xgrammar's JSON form, as a grammar in Lark.

The formats become the edges of an automaton, and each of its states becomes a rule. That shows what
can follow free text: llguidance's lexer never goes back, so the text and its end are one lexeme.
"""

from __future__ import annotations

import collections
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill._guided import grammars
from tokenmill._guided.grammars import Grammars
from tokenmill._guided.tag_formats import Format
from tokenmill._text.token_patterns import any_of

_START, _END = 0, 1
_MOST_STATES = 20_000
Pieces = tuple[str | int, ...]  # text, and the ids of tokens


class _Fixed(NamedTuple):
    pieces: Pieces  # None are an edge that takes nothing.


class _Inner(NamedTuple):
    name: str  # of a schema or a grammar


class _Text(NamedTuple):
    terminal: str
    is_free: bool = False  # It would go on through anything that is not fixed.
    triggers: tuple[str, ...] = ()


class _Edge(NamedTuple):
    takes: _Fixed | _Inner | _Text
    target: int


def expand(tag: Any, special: Mapping[str, int], as_terminal: Callable[[str], str]) -> Grammars:
    """The grammar, then those that it refers to. `special` has the special tokens' ids."""
    automaton = _Automaton(special, as_terminal)
    try:
        automaton.add(Format.of_tag(tag), _START, _END)
    except RecursionError:
        raise ValueError("the structural tag is nested too deeply") from None
    return [{"lark_grammar": _Writer(automaton.edges).lark()}, *automaton.inner]


class _Automaton:
    def __init__(self, special: Mapping[str, int], as_terminal: Callable[[str], str]) -> None:
        self.edges: dict[int, list[_Edge]] = collections.defaultdict(list)
        self.inner: Grammars = []
        self._names: dict[str, str] = {}
        self._special = special
        self._special_tokens = any_of(special)
        self._as_terminal = as_terminal
        self._states = itertools.count(_END + 1)

    def add(self, one: Format, start: int, end: int) -> None:
        """No edge that it adds enters `start` or leaves `end`, so formats can share those."""
        if one.type == "const_string":
            self._fix(start, one["value"], end)
        elif one.type == "token":
            self._fix(start, one, end)
        elif one.type == "any_text":
            self._link(start, _Text(_free_text(one["excludes"]), is_free=True), end)
        elif one.type == "regex":
            self._link(start, _Text(self._as_terminal(one["pattern"])), end)
        elif one.type == "json_schema":
            self._include(start, {"json_schema": grammars.json_schema(one["json_schema"])}, end)
        elif one.type == "grammar":
            self._include(start, grammars.from_text(one["grammar"]), end)
        elif one.type == "or":
            for element in one["elements"]:
                self.add(element, start, end)
        elif one.type == "sequence":
            for element in one["elements"]:
                self.add(element, start, start := self._state())
            self._fix(start, "", end)
        elif one.type == "tag":
            self._tag(one, start, end)
        elif one.type == "tags_with_separator":
            self._separated(one, start, end)
        elif one.type == "triggered_tags":
            self._triggered(one, start, end)
        elif one.type == "repeat":
            self._repeat(one["content"], one["min"], one["max"], start, end)
        else:
            least, most = {"optional": (0, 1), "plus": (1, -1), "star": (0, -1)}[one.type]
            self._repeat(one["content"], least, most, start, end)

    def _tag(self, tag: Format, start: int, end: int) -> None:
        opened, filled = self._state(), self._state()
        self._fix(start, tag["begin"], opened)
        self.add(tag["content"], opened, filled)
        for closing in tag["end"] if isinstance(tag["end"], list) else [tag["end"]]:
            self._fix(filled, closing, end)

    def _separated(self, one: Format, start: int, end: int) -> None:
        before, after = self._state(), self._state()
        for tag in one["tags"]:
            self._tag(tag, before, after)
        self._fix(start, "", before)
        self._fix(after, "", end)
        if not one["stop_after_first"]:
            self._fix(after, one["separator"], before)
        if not one["at_least_one"]:
            self._fix(start, "", end)

    def _triggered(self, one: Format, start: int, end: int) -> None:
        """With `at_least_one` no text comes before the first tag, as in xgrammar."""
        free, read, before, after = (self._state() for _ in range(4))
        for tag in one["tags"]:
            self._tag(tag, before, after)
        # Spelt in plain tokens, a special one would look like a tag and start none.
        excluded = [*one["excludes"], *filter(self._special_tokens.search, one["triggers"])]
        self._link(free, _Text(_free_text(excluded), True, tuple(one["triggers"])), read)
        self._fix(read, "", before)
        self._fix(read, "", end)
        self._fix(start, "", before if one["at_least_one"] else free)
        self._fix(after, "", end if one["stop_after_first"] else free)

    def _repeat(self, content: Format, least: int, most: int, start: int, end: int) -> None:
        """A `most` of -1 is no limit."""
        for count in range(max(least, 1) if most < 0 else most):
            if count >= least:
                self._fix(start, "", end)
            self._fix(start, "", before := self._state())
            self.add(content, before, start := self._state())
        if most < 0:
            self._fix(start, "", before)
        self._fix(start, "", end)

    def _include(self, start: int, grammar: dict[str, Any], end: int) -> None:
        if (key := json.dumps(grammar)) not in self._names:
            self._names[key] = f"tagged{len(self.inner)}"
            self.inner.append({"name": self._names[key], **grammar})
        self._link(start, _Inner(self._names[key]), end)

    def _fix(self, start: int, given: str | Format, end: int) -> None:
        if isinstance(text := given if isinstance(given, str) else given["token"], int):
            return self._link(start, _Fixed((text,)), end)
        parts = enumerate(self._special_tokens.split(text))
        pieces = tuple(self._special[part] if at % 2 else part for at, part in parts if part)
        return self._link(start, _Fixed(pieces), end)

    def _link(self, start: int, takes: _Fixed | _Inner | _Text, end: int) -> None:
        self.edges[start].append(_Edge(takes, end))

    def _state(self) -> int:
        if (state := next(self._states)) > _MOST_STATES:
            raise ValueError("the structural tag is too large, with its repeats written out")
        return state


def _free_text(excluded: Sequence[str]) -> str:
    spelt = ("".join(f"\\x{{{ord(letter):x}}}" for letter in text) for text in excluded if text)
    return " & ~".join(["/(?su:.*)/", *(f"/(?su:.*{text}.*)/" for text in spelt)])


class _Writer:
    """A state's rule is all that leads to it: left recursion costs an Earley parser least."""

    def __init__(self, edges: Mapping[int, list[_Edge]]) -> None:
        self._edges = edges
        self._names: dict[str, str] = {}  # by definition

    def lark(self) -> str:
        ways: dict[int, list[str]] = {_START: ['""']}
        waiting = [_START]
        for state in waiting:
            for body, target in self._steps(state):
                if target not in ways:
                    waiting.append(target)
                ways.setdefault(target, []).append(f"s{state} {body}")
        rules = [f"s{state}: {' | '.join(bodies)}" for state, bodies in ways.items()]
        lexemes = [name + definition for definition, name in self._names.items()]
        return "\n".join([f"start: s{_END}", *rules, *lexemes])

    def _steps(self, state: int) -> Iterator[tuple[str, int]]:
        for takes, target in self._edges[state]:
            if isinstance(takes, _Fixed):
                yield _spelt(takes.pieces), target
            elif isinstance(takes, _Inner):
                yield f"@{takes.name}", target
            else:
                yield from self._text_steps(takes, target)

    def _text_steps(self, text: _Text, after: int) -> Iterator[tuple[str, int]]:
        """The text with each thing that can follow it."""
        terminal = self._define("T", f": {text.terminal}")
        states = self._reached_freely(after)
        if _END in states:
            yield terminal, _END
        for takes, target in (edge for state in states for edge in self._edges[state]):
            if isinstance(takes, _Fixed):
                if takes.pieces:
                    yield self._until(terminal, takes.pieces, text.triggers), target
            elif text.is_free:
                raise ValueError(
                    "the structural tag has free text that nothing ends: after any_text or "
                    "triggered_tags must come fixed text, or the end of the reply"
                )
            elif isinstance(takes, _Inner):
                yield f"{terminal} @{takes.name}", target
            else:
                yield from (
                    (f"{terminal} {body}", to) for body, to in self._text_steps(takes, target)
                )

    def _reached_freely(self, state: int) -> list[int]:
        states = [state]
        for one in states:
            free = (to for takes, to in self._edges[one] if takes == _Fixed(()))
            states += [to for to in dict.fromkeys(free) if to not in states]
        return states

    def _until(self, terminal: str, pieces: Pieces, triggers: Sequence[str]) -> str:
        """The text ends at a trigger, or else at the first token or with all of the pieces."""
        first, *rest = pieces
        if isinstance(first, int):
            return f"{terminal} {_spelt(pieces)}"
        trigger = next(filter(first.startswith, triggers), None)
        if trigger is None and rest:
            return f"{self._define('T', f': {terminal} {_spelt([first])}')} {_spelt(rest)}"
        ending = trigger or first
        lexeme = self._define("t", f"[lazy]: {terminal} {_spelt([ending])}")
        return f"{lexeme} {_spelt([first[len(ending) :], *rest])}"

    def _define(self, prefix: str, definition: str) -> str:
        return self._names.setdefault(definition, f"{prefix}{len(self._names)}")


def _spelt(pieces: Sequence[str | int]) -> str:
    return " ".join(
        f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
        for piece in pieces
        if piece != ""
    )
