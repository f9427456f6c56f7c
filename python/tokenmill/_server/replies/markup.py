"""Follows the steps of a format through a reply, counting the tags that are lost or misspelt."""

import difflib
import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill._server.replies.scanning import Parse, Scanner
from tokenmill._text.tool_formats import Step, Steps, ToolFormat

_BRACKETS = {"<": ">", "[": "]"}
_BEFORE_WORD = re.compile(r"[ /\\]*")
_WORD = re.compile("[\\w|\uff5c\u2581-]*")
_PREFIXED_WORD = re.compile(r"[\w:-]*")  # as in <minimax:tool_call>
_AFTER_WORD = re.compile(r"[\w =:\"'./$@-]*")
_ATTRIBUTE = re.compile(r"[ =:]*(?:\w+ ?= ?|\w+ (?=[\"']))?[\"']?(.*?)[\"']? *")
_SLOTS = {"NAME": re.compile(r"[\w.:-]*"), "KEY": re.compile(r"[^<>\n]*"), "ID": re.compile(r"\w*")}
_QUOTED = re.compile(r'[^<>\n"]*')
_LONGEST = 128  # word, name or key
_OTHER_WORDS = ("think", "code", "pre")  # These tags mean something else, and are never a slip.


class Tag(NamedTuple):
    """What a reply has in the shape of a tag."""

    word: str
    meant: str  # the format's word that it is nearest to, if any
    is_closing: bool
    attribute: str  # the x of <word=x> or <word name="x">
    is_whole: bool  # It has its last bracket.
    end: int


@dataclass
class Reading:
    slips: int = 0  # steps that were lost or misspelt
    tags: int = 0  # tags that were there, spelt well enough to tell
    slot: str | None = None  # the name or the key
    has_last: bool = False  # The last step was there.


class Markup:
    def __init__(self, scanner: Scanner, written: ToolFormat) -> None:
        self.scanner = scanner
        steps = (step for form in written.forms for step in form.steps)
        self._word = _PREFIXED_WORD if any(":" in tag for tag in written.tags) else _WORD
        self._words = tuple({_letters(step.text): None for step in steps if step.kind == "tag"})
        tagged = (form.argument.head[1:] for form in written.forms if form.argument)
        self._after_keys = [step.text for head in tagged for step in head if step.kind == "tag"]
        self._last: tuple[int, Tag | None] = (-1, None)

    def follow(
        self,
        steps: Steps,
        *,
        most: int = 8,
        known: Collection[str] = (),
        any_word: bool = False,
        is_in_list: bool = False,
    ) -> Parse[Reading | None]:
        """Takes what is there of the steps, or nothing after more than `most` slips.

        `known` has the names or keys that can stand in a slot. With `any_word`, a tag of any
        spelling is taken for the one that belongs in its place. `is_in_list` says that a tag
        came before the steps.
        """
        scanner, reading = self.scanner, Reading()
        start = scanner.at
        for at, step in enumerate(steps):
            if step.kind == "gap":
                continue
            before = scanner.at
            yield from scanner.space()
            if step.kind == "tag":
                found = yield from self._tag(step, reading, known, any_word)
            elif step.kind == "text":
                found = yield from scanner.accept(step.text)
            else:
                is_numbered = any(one.slot == "ID" for one in steps[at + 2 : at + 3])
                after = steps[at + 1].text if is_numbered else ""
                found = yield from self._slot(step, reading, known, is_in_list, after)
            reading.has_last = found
            if not found:
                scanner.at = before
                reading.slips += 1
            if reading.slips > most:
                scanner.rewind(start)
                return None
        return reading

    def take(self, steps: Steps, *, known: Collection[str] = ()) -> Parse[Reading]:
        """For closing steps, which may all be lost."""
        reading = yield from self.follow(steps, known=known, any_word=not known)
        assert reading
        return reading

    def next_tag(self) -> Parse[Tag | None]:
        """Takes nothing."""
        scanner = self.scanner
        start = scanner.at
        if self._last[0] != start or scanner.is_cut:  # A cut tag must set `missed_text` again.
            self._last = start, (yield from self._read_tag())
            scanner.at = start
        return self._last[1]

    def _read_tag(self) -> Parse[Tag | None]:
        scanner = self.scanner
        bracket = _BRACKETS.get((yield from scanner.peek()))
        if bracket is None:
            return None
        scanner.at += 1
        yield from scanner.accept("|")
        before = yield from scanner.run(_BEFORE_WORD, 3)
        word = yield from scanner.run(self._word, _LONGEST)
        if not word:
            return None
        meant, end = _nearest(_letters(word), self._words), scanner.at
        after = yield from scanner.run(_AFTER_WORD, _LONGEST)
        is_whole = yield from scanner.accept(bracket)
        attribute = _ATTRIBUTE.fullmatch(after)
        assert attribute
        if is_whole or after[:1] == "=":
            return Tag(word, meant, bool(before.strip()), attribute[1], is_whole, scanner.at)
        return Tag(word, meant, bool(before.strip()), "", False, end)

    def _slot(
        self, step: Step, reading: Reading, known: Collection[str], is_in_list: bool, after: str
    ) -> Parse[bool]:
        """`after` parts a name from the call's number, as in Kimi's NAME:0."""
        scanner = self.scanner
        first = yield from scanner.peek()
        is_expected = reading.tags or reading.slot or is_in_list
        if not (is_expected or any(name[:1] == first for name in known)):
            return False  # Prose is not held back for a word that can be no name.
        start = scanner.at
        text = (yield from scanner.run(_SLOTS[step.slot], _LONGEST)).strip()
        if after and after in text:
            text = text.rpartition(after)[0]
            scanner.at = start + len(text)
        elif text not in known and (yield from self._is_past_a_tag(step)):
            text = max(filter(text.startswith, known), key=len, default=text)
            scanner.at = start + len(text)
        if text and step.slot != "ID":
            reading.slot = text
        return bool(text)

    def _is_past_a_tag(self, step: Step) -> Parse[bool]:
        """Whether a name has run on, because the tag after it lost its start or is lost."""
        scanner = self.scanner
        start = scanner.at
        for text in (*_BRACKETS.values(), *(self._after_keys if step.slot == "NAME" else ())):
            if (yield from scanner.accept(text)):
                scanner.at = start
                return True
        return False

    def _tag(
        self, step: Step, reading: Reading, known: Collection[str], any_word: bool
    ) -> Parse[bool]:
        scanner = self.scanner
        start = scanner.at
        for lost in (0, 1):  # the first bracket
            if (yield from scanner.accept(step.text[lost:])):
                reading.tags += 1
                reading.slips += lost
                if step.slot:
                    yield from self._rest_of_tag(step, reading, known)
                return True
        tag = yield from self.next_tag()
        if tag is None:
            return False
        word = _letters(step.text)
        letters = _letters(tag.word)
        runs_on = letters.startswith(word) and letters not in self._words and tag.meant != ""
        if (tag.meant == word or runs_on) and not tag.is_whole and not step.slot:
            # Without its last bracket, a tag runs into what follows.
            if not (yield from scanner.accept(step.text[:-1])):
                scanner.at = tag.end
        elif _can_stand_for(tag, step, known, any_word):
            scanner.at = tag.end
            if step.slot:
                spelt = (tag.attribute, tag.word, tag.word[len(word) + 1 :])
                reading.slot = next((one for one in spelt if one in known), tag.attribute)
        else:
            scanner.at = start
            return False
        reading.tags += tag.meant == word or (tag.is_closing and tag.word in known)
        reading.slips += 1
        return True

    def _rest_of_tag(self, step: Step, reading: Reading, known: Collection[str]) -> Parse[None]:
        scanner, start = self.scanner, self.scanner.at
        text = yield from scanner.run(_QUOTED if '"' in step.end else _SLOTS["KEY"], _LONGEST)
        if text not in known and (yield from scanner.peek()) == "<":  # A key ran into its value.
            text = max(filter(text.startswith, known), key=len, default=text)
            scanner.at = start + len(text)
        reading.slot = text.strip(" \r\"'")
        for character in step.end:
            reading.slips += not (yield from self.scanner.accept(character))


def _can_stand_for(tag: Tag, step: Step, known: Collection[str], any_word: bool) -> bool:
    resembles = tag.meant == _letters(step.text)
    if step.slot:
        return not tag.is_closing and (resembles or tag.attribute in known or tag.word in known)
    if tag.attribute and not tag.is_closing:
        return False  # It opens something that has a name.
    if resembles:
        return True
    if not tag.is_whole or tag.is_closing != step.text.startswith(("</", "<|/")):
        return False
    if tag.is_closing and tag.word in known:  # A value is closed by its own key.
        return True
    word = _letters(tag.word)
    return any_word and word != tag.meant and word not in _OTHER_WORDS


@functools.lru_cache(1024)
def _letters(text: str) -> str:
    """Of a tag's first word."""
    return "".join(filter(str.isalnum, text.partition(" ")[0])).casefold()


@functools.lru_cache(1024)
def _nearest(word: str, words: tuple[str, ...]) -> str:
    if close := difflib.get_close_matches(word, words, n=1, cutoff=0.75):
        return close[0]
    parts = (one for one in words if one in word or (len(word) > 2 and word in one))
    return next(parts, "")
