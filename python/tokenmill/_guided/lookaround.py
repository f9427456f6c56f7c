"""Patterns with look-around, which llguidance lacks, as plain ones that allow the same texts.

Read from its end, a text settles each look-ahead before the pattern reaches it. So the subset
construction, run backwards, gives a finite automaton, and eliminating its states gives a pattern.
"""

import itertools
import re
from collections.abc import Iterator

from tokenmill._guided import regex_tree
from tokenmill._guided.regex_tree import (
    ANY,
    ANYTHING,
    EMPTY,
    END,
    START,
    Ahead,
    Behind,
    Chars,
    Concat,
    Either,
    Node,
    Repeat,
)

_MOST_STATES = 2000  # of either automaton
_LONGEST = 100_000  # characters of a result
_TOO_COMPLEX = "it is too complex"
_PIECES = re.compile(r"(\(\?<?[=!]|\\[bB])|\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


def looks_around(pattern: str) -> bool:
    return any(_PIECES.findall(pattern))


def conditions(pattern: str, *, whole: bool) -> list[str]:
    """Plain patterns that a text matches whole, all of them, if `pattern` matches it or a part."""
    node = regex_tree.parse(pattern)
    parts = list(_parts(node))
    return list(_split([START, *parts, END] if whole else parts))


def one_pattern(wanted: list[str], unwanted: list[str]) -> str:
    """A plain pattern for whole texts in which all of `wanted` occur, and none of `unwanted`."""
    if len(wanted) == 1 and not unwanted and len(found := conditions(wanted[0], whole=False)) == 1:
        return found[0]
    tests = [
        Ahead(Concat((ANYTHING, regex_tree.parse(pattern))), patterns is wanted)
        for patterns in (wanted, unwanted)
        for pattern in patterns
    ]
    return _through_automaton(Concat(tuple(tests)))


def _parts(node: Node) -> tuple[Node, ...]:
    return node.parts if isinstance(node, Concat) else (node,)


def _split(parts: list[Node]) -> Iterator[str]:
    """Look-aheads at the start are conditions of their own. One automaton would multiply them."""
    leading = list(itertools.takewhile(lambda one: isinstance(one, Ahead | Behind), parts))
    if START in leading:
        parts = parts[len(leading) :]
        for test in leading:
            if isinstance(test, Ahead) and test.wanted:
                yield from _split([START, *_parts(test.body)])
            elif test != START:
                yield _through_automaton(test)
    else:
        parts = [ANYTHING, *parts]
    body = list(parts)
    while body and body[-1] == END:
        body.pop()
    if all(map(_is_plain, body)):
        yield regex_tree.write(Concat((*body, ANYTHING if body == parts else EMPTY)))
    else:
        yield _through_automaton(Concat(tuple(parts)))


def _is_plain(node: Node) -> bool:
    match node:
        case Concat(children) | Either(children):
            return all(map(_is_plain, children))
        case Repeat(body):
            return _is_plain(body)
    return isinstance(node, Chars)


class _Nfa:
    """A state is a number: a test, or None, and the states that may follow it. State 0 accepts."""

    def __init__(self, node: Node) -> None:
        self.tests: list[Chars | Behind | tuple[int, bool] | None] = [None]
        self._next: list[list[int]] = [[]]
        self.start = self._build(node, 0)

    def _add(self, test: Chars | Behind | tuple[int, bool] | None, following: list[int]) -> int:
        if len(self.tests) > _MOST_STATES:
            raise ValueError(_TOO_COMPLEX)
        self.tests.append(test)
        self._next.append(following)
        return len(self.tests) - 1

    def _build(self, node: Node, then: int) -> int:
        match node:
            case Chars() | Behind():
                return self._add(node, [then])
            case Ahead(body, wanted):
                return self._add((self._build(body, 0), wanted), [then])
            case Either(options):
                return self._add(None, [self._build(option, then) for option in options])
            case Concat(parts):
                for part in reversed(parts):
                    then = self._build(part, then)
                return then
        first = then
        if node.most is None:
            first = self._add(None, [then])
            self._next[first].append(self._build(node.body, first))
        for _ in range(node.least, node.most or 0):
            first = self._add(None, [self._build(node.body, first), then])
        for _ in range(node.least):
            first = self._build(node.body, first)
        return first

    def accepts(self, state: int, live: frozenset[int], before: int) -> bool:
        """Whether the rest of a text matches from `state`, after the character `before` or -1.

        `live` has the states that read a character and from which that rest matches.
        """
        waiting, seen = [state], set()
        while waiting:
            if (state := waiting.pop()) == 0 or state in live:
                return True
            test = self.tests[state]
            if state in seen or isinstance(test, Chars):
                continue
            seen.add(state)
            if isinstance(test, Behind) and (before in test.chars) != test.wanted:
                continue
            if isinstance(test, tuple) and self.accepts(test[0], live, before) != test[1]:
                continue
            waiting += self._next[state]
        return False

    def step_back(self, live: frozenset[int], readers: list[int], letter: int) -> frozenset[int]:
        return frozenset(one for one in readers if self.accepts(self._next[one][0], live, letter))


def _alphabet(nfa: _Nfa) -> list[Chars]:
    """The sets of characters that no test tells apart."""
    tests = [test.chars if isinstance(test, Behind) else test for test in nfa.tests]
    sets = list(dict.fromkeys(test for test in [ANY, *tests] if isinstance(test, Chars)))
    cuts = sorted({cut for chars in sets for pair in chars.ranges for cut in pair})
    alike: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for low, high in itertools.pairwise(cuts):
        if low in ANY:
            alike.setdefault(tuple(low in chars for chars in sets), []).append((low, high))
    return [Chars.of(ranges) for ranges in alike.values()]


def _through_automaton(node: Node) -> str:
    """For the texts whose start `node` matches."""
    nfa = _Nfa(node)
    alphabet = _alphabet(nfa)
    readers = {
        letter: [at for at, one in enumerate(nfa.tests) if isinstance(one, Chars) and letter in one]
        for letter in (chars.ranges[0][0] for chars in alphabet)
    }
    states: list[frozenset[int]] = [frozenset()]  # The first is at the text's end.
    numbers, moves = {states[0]: 0}, []
    for live in states:
        row = []
        for letter, reading in readers.items():
            if (earlier := nfa.step_back(live, reading, letter)) not in numbers:
                numbers[earlier] = len(states)
                states.append(earlier)
            row.append(numbers[earlier])
        moves.append(row)
        if len(states) > _MOST_STATES:
            raise ValueError(_TOO_COMPLEX)
    begins = [nfa.accepts(nfa.start, live, -1) for live in states]

    groups = _equal_states(moves, begins)
    edges = _Edges()
    edges.add(groups[0], _Edges.LAST, EMPTY)
    for state in {group: state for state, group in enumerate(groups)}.values():
        if begins[state]:
            edges.add(_Edges.FIRST, groups[state], EMPTY)
        for chars, earlier_state in zip(alphabet, moves[state], strict=True):
            edges.add(groups[earlier_state], groups[state], chars)
    return regex_tree.write(edges.pattern())


def _equal_states(moves: list[list[int]], begins: list[bool]) -> list[int]:
    """Moore's minimisation: a number for each state, shared by those that behave alike."""
    groups = [int(one) for one in begins]
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        finer = [
            numbers.setdefault((group, *(groups[to] for to in row)), len(numbers))
            for group, row in zip(groups, moves, strict=True)
        ]
        if len(numbers) == len(set(groups)):
            return finer
        groups = finer


class _Edges:
    """An automaton whose edges are patterns, in the direction of the text."""

    FIRST, LAST = -1, -2

    def __init__(self) -> None:
        self._out: dict[int, dict[int, Node]] = {self.FIRST: {}, self.LAST: {}}
        self._sources: dict[int, set[int]] = {self.FIRST: set(), self.LAST: set()}

    def add(self, source: int, target: int, node: Node) -> None:
        for state in (source, target):
            self._out.setdefault(state, {})
            self._sources.setdefault(state, set())
        if (old := self._out[source].get(target)) is not None:
            node = _either(old, node)
            if len(regex_tree.write(node)) > _LONGEST:
                raise ValueError(_TOO_COMPLEX)
        self._out[source][target] = node
        self._sources[target].add(source)

    def pattern(self) -> Node:
        while inner := [state for state in self._out if state >= 0]:
            self._eliminate(min(inner, key=self._paths))
        return self._out[self.FIRST].get(self.LAST, Chars(()))

    def _paths(self, state: int) -> int:
        loops = state in self._out[state]
        return (len(self._sources[state]) - loops) * (len(self._out[state]) - loops)

    def _eliminate(self, state: int) -> None:
        leaving = self._out.pop(state)
        loop = Repeat(leaving.pop(state), 0, None) if state in leaving else EMPTY
        for target in leaving:
            self._sources[target].remove(state)
        for source in sorted(self._sources.pop(state) - {state}):
            entering = self._out[source].pop(state)
            for target, node in leaving.items():
                self.add(source, target, _concat(entering, loop, node))


def _as_repeat(node: Node) -> Repeat:
    return node if isinstance(node, Repeat) else Repeat(node, 1, 1)


def _concat(*nodes: Node) -> Node:
    """Joins repeats of one thing, so that a count does not come out as that many nested groups."""
    parts: list[Node] = []
    for part in (part for node in nodes for part in _parts(node)):
        if parts and (left := _as_repeat(parts[-1])).body == (right := _as_repeat(part)).body:
            most = None if left.most is None or right.most is None else left.most + right.most
            parts[-1] = Repeat(left.body, left.least + right.least, most)
        else:
            parts.append(part)
    return parts[0] if len(parts) == 1 else Concat(tuple(parts))


def _either(one: Node, other: Node) -> Node:
    if isinstance(one, Chars) and isinstance(other, Chars):
        return Chars.of(one.ranges + other.ranges)
    if EMPTY in (one, other):
        rest = other if one == EMPTY else one
        repeat = _as_repeat(rest)
        return Repeat(repeat.body, 0, repeat.most) if repeat.least <= 1 else Repeat(rest, 0, 1)
    # What both begin or end with is written once.
    left, right = _parts(one), _parts(other)
    if left[0] == right[0]:
        return _concat(left[0], _either(_concat(*left[1:]), _concat(*right[1:])))
    if left[-1] == right[-1]:
        return _concat(_either(_concat(*left[:-1]), _concat(*right[:-1])), left[-1])
    return Either((*(one.options if isinstance(one, Either) else [one]), other))
