"""Builds a grammar in llguidance's dialect of Lark, with short names since its size is limited."""

import json
import re
from collections.abc import Mapping

from tokenmill._guided.grammars import MAX_BYTES, Grammars
from tokenmill._text.token_patterns import any_of
from tokenmill._text.tool_formats import Step, Steps

GAP = "GAP?"
MOST_IN_ANY_ORDER = 64  # the bits of a rule's parameter
_STRING = r"(?u:Q([^Q\\\x00-\x1f]|\\([Q\\\/bfnrt]|u[0-9a-fA-F]{4}))*Q)"  # Q is its quote.


class Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the ids of those tags that are special tokens."""
        self.special = special
        self._special_tags = any_of(special)
        self._names: dict[tuple[str, str, str], str] = {}
        # Without a bound, a model can write white space until max_tokens.
        self._lines = [r"GAP: /[ \t\r\n]{1,8}/"]
        self._included: Grammars = []
        self._size = 0

    def rule(self, body: str, options: str = "") -> str:
        return self._define("r", options, body)

    def terminal(self, body: str) -> str:
        return self._define("T", "", body)

    def text(self, pattern: str, *excluded: str) -> str:
        """A terminal for what matches one pattern and none of the others."""
        return self.terminal(" & ~".join(f"/(?su:{one})/" for one in (pattern, *excluded)))

    def python_string(self) -> str:
        return self.terminal(" | ".join(f"/{_STRING.replace('Q', quote)}/" for quote in "\"'"))

    def recursive(self, name: str, body: str) -> str:
        """A rule whose body can use its name."""
        if (line := f"{name}: {body}") not in self._lines:
            self._lines.append(line)
        return name

    def any_order(self, items: list[str], required: int, between: str = "") -> str:
        """Each item at most once. The first `required` must be there."""
        if not items:
            return ""
        name = f"o{len(self._lines)}"
        choices = [f'"" %if is_ones([0:{required}])' if required else '""']
        for bit, item in enumerate(items):
            choices.append(f"{between} {item} {name}::set_bit({bit}) %if bit_clear({bit})")
        self._lines.append(f"{name}::_: " + "\n | ".join(choices))
        if not between:
            return f"{name}::0x0"
        firsts = " | ".join(f"{item} {name}::{1 << bit:#x}" for bit, item in enumerate(items))
        return self.rule(firsts) + "?" * (not required)

    def include(self, grammars: Grammars) -> str:
        [grammar] = grammars
        key = ("part", "", json.dumps(grammar, ensure_ascii=False))
        if key not in self._names:
            self._count(key[2])
            name = f"part{len(self._included)}"
            self._included.append({"name": name, **grammar})
            self._names[key] = self.rule(f"@{name}")
        return self._names[key]

    def literal(self, text: str) -> str:
        pieces = [
            f"<[{self.special[piece]}]>" if at % 2 else json.dumps(piece, ensure_ascii=False)
            for at, piece in enumerate(self._special_tags.split(text))
            if piece
        ]
        return f"({' '.join(pieces)})" if len(pieces) > 1 else "".join(pieces)

    def steps(self, steps: Steps, slot: str = "") -> str:
        def spelt(step: Step) -> str:
            if step.slot == "ID":
                return "/[0-9]{1,4}/"
            return self.literal(step.text + (slot if step.slot else "") + step.end)

        return " ".join(GAP if step.kind == "gap" else spelt(step) for step in steps)

    def until(self, tag: str, text: str) -> str:
        """Text, up to and with the first tag that it can stand before."""
        if tag in self.special:
            return f"{text} {self.literal(tag)}"
        return self.rule(f"{text} {self.literal(tag)}", "[lazy]")

    def finish(self, start: str) -> Grammars:
        # Patterns then match bytes unless they say (?u). To llguidance a special token is bytes
        # too, of which the first is 0xFF, and free text must not swallow one.
        lines = ['%llguidance {"allow_invalid_utf8": true}', f"start: {start}", *self._lines]
        return [{"lark_grammar": "\n".join(lines)}, *self._included]

    def _count(self, text: str) -> None:
        """Stops early the work on a grammar that would be refused."""
        self._size += len(text)
        if self._size > MAX_BYTES:
            raise ValueError(f"the grammar of the tools has more than {MAX_BYTES} bytes, the limit")

    def _define(self, kind: str, options: str, body: str) -> str:
        key = (kind, options, body)
        if key not in self._names:
            self._count(body)
            self._names[key] = f"{kind}{len(self._lines)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def escaped(text: str) -> str:
    """For a pattern between slashes."""
    return re.sub(r"[][\\/.^$*+?{}|()]", r"\\\g<0>", text).replace("\n", r"\n")
