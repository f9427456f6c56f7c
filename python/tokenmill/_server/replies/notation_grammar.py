"""The grammar of a function's arguments, for a model that writes them in a `Notation`.

llguidance compiles schemas only to JSON. So the common shapes are spelt out here, and any other
value is left to it: the model then writes that value as JSON.
"""

import json
from typing import Any

from tokenmill._server.replies.lark import GAP, MOST_IN_ANY_ORDER, Lark, escaped
from tokenmill._server.replies.notations import BARE_KEY
from tokenmill._server.replies.parameters import Parameter, Parameters, Schema, referred_to
from tokenmill._server.replies.value_grammar import (
    ACROSS_MEMBERS,
    SCALARS,
    ValueGrammar,
    can_check_each,
)
from tokenmill._text.tool_formats import Notation

_DEEPEST = 8  # References can form a loop.
_ON_TEXT = {"minLength", "maxLength", "pattern", "format"}
_SPELT_OUT = {  # the keywords that are enforced here, for each type
    "string": _ON_TEXT,
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_KEYWORDS = {
    "type",
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "multipleOf",
    "uniqueItems",
    "contains",
}
_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "prefixItems"}
_KEYWORDS |= ACROSS_MEMBERS.union(*_SPELT_OUT.values(), {"unevaluatedItems"})
_MOST_COUNTED = 64  # items of an array


class NotationGrammar(ValueGrammar):
    def __init__(
        self, lark: Lark, notation: Notation, parameters: Parameters, is_strict: bool
    ) -> None:
        super().__init__(lark, parameters, is_strict)
        self._notation = notation
        self._rules: dict[tuple[str, int], str] = {}

    def arguments(self) -> str | None:
        """With their brackets. None if they can be checked only as one JSON object."""
        parameters = self._parameters
        schema = parameters.schema if parameters.root else {"additionalProperties": False}
        return self._object(schema, 0) if can_check_each(parameters) else None

    def _value(self, schema: Any, depth: int) -> str:
        schema = schema if isinstance(schema, dict) else {} if schema is True else {"enum": []}
        if (key := (json.dumps(schema), depth)) not in self._rules:
            spelt = self._spelt_out(schema, depth) if depth < _DEEPEST else None
            self._rules[key] = self._lark.rule(spelt or self._json(schema))
        return self._rules[key]

    def _spelt_out(self, schema: Schema, depth: int) -> str | None:
        keywords, kind = schema.keys() & _KEYWORDS, schema.get("type")
        if not keywords:
            return self._anything()
        if keywords == {"$ref"}:
            target = referred_to(schema["$ref"], self._parameters.root)
            return None if target is None else self._value(target, depth + 1)
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            return " | ".join(self._value(one, depth + 1) for one in schema["anyOf"])
        if keywords - {"type"} in ({"enum"}, {"const"}):
            words = schema["enum"] if "enum" in schema else [schema["const"]]
            return self._words(words) if kind in (None, "string") else None
        if isinstance(kind, list):
            return " | ".join(self._value({**schema, "type": one}, depth + 1) for one in kind)
        of_other_types = (one for name, one in _SPELT_OUT.items() if name != kind)
        if keywords.difference({"type"}, _SPELT_OUT.get(str(kind), ()), *of_other_types):
            return None
        if kind == "string":
            return self._string(schema)
        if kind == "array":
            return self._array(schema, depth)
        return self._object(schema, depth) if kind == "object" else SCALARS.get(str(kind))

    def _words(self, words: Any) -> str | None:
        if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
            return None
        if not (quote := self._notation.quote):
            return " | ".join(spelling for word in words for spelling in self._quoted(word))
        if any(quote in word for word in words):
            return None
        return " | ".join(self._lark.literal(quote + word + quote) for word in words)

    def _quoted(self, text: str) -> list[str]:
        """As Python may write it."""
        written = json.dumps(text, ensure_ascii=False)
        spellings = [written] if "'" in text else [written, f"'{written[1:-1]}'"]
        return [json.dumps(one, ensure_ascii=False) for one in spellings]

    def _string(self, schema: Schema) -> str | None:
        lark, quote = self._lark, self._notation.quote
        parameter = Parameter(schema, {})
        if self._is_strict and parameter.needs_quotes:
            return None
        if not quote:
            return lark.python_string() if parameter.takes_any_text else None
        if parameter.takes_any_text:
            text = lark.text(".+", f".*{escaped(quote)}.*") + "?"
        else:
            text = self._limited_text(parameter.texts[0], quote)
        return f"{lark.literal(quote)} {lark.until(quote, text)}"

    def _array(self, schema: Schema, depth: int) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        counts = (least,) if most is None else (least, most, most and most - 1)
        if not all(type(count) is int and 0 <= count <= _MOST_COUNTED for count in counts):
            return None
        items = schema.get("items", {})
        if most == 0 or not isinstance(items, dict) or (most is not None and most < least):
            return None
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        item = self._value(items, depth + 1)
        listed = f"{item} ({self._comma} {item}){more}" if most != 1 else item
        return self._between("[]", listed if least else f"({listed})?")

    def _object(self, schema: Schema, depth: int) -> str | None:
        lark, others = self._lark, schema.get("additionalProperties", True)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return None
        is_bare = bool(self._notation.quote) or depth == 0
        brackets, assign = self._notation[:2] if is_bare else ("{}", ":")
        keys = [*required, *(key for key in properties if properties[key] is not False)]
        if len(keys) > MOST_IN_ANY_ORDER or not all(map(_can_be_bare, keys)):
            return None
        if not keys:
            value = "" if others is False or properties else self._value(others, depth + 1)
            return self._between(brackets, value and self._members(is_bare, assign, value))
        members = [
            lark.rule(
                f"({lark.literal(key) if is_bare else ' | '.join(self._quoted(key))}) "
                f'"{assign}" {GAP} {self._value(properties.get(key, others), depth + 1)}'
            )
            for key in dict.fromkeys(keys)
        ]
        return self._between(brackets, lark.any_order(members, len({*required}), self._comma))

    def _members(self, is_bare: bool, assign: str, value: str) -> str:
        """Any number, under any keys."""
        key = r"/(?u:[\p{L}0-9_-]{1,64})/" if is_bare else self._lark.python_string()
        member = f'{key} "{assign}" {GAP} {value}'
        return f"({member} ({self._comma} {member})*)?"

    def _anything(self) -> str:
        is_bare = bool(self._notation.quote)
        name = "any_quoted" if is_bare else "any_python"
        kinds = [*SCALARS.values(), str(self._string({"type": "string"}))]
        kinds.append(self._between("[]", f"({name} ({self._comma} {name})*)?"))
        kinds.append(self._between("{}", self._members(is_bare, ":", name)))
        return self._lark.recursive(name, " | ".join(kinds))

    @property
    def _comma(self) -> str:
        return f'"," {GAP}'

    def _between(self, brackets: str, inside: str) -> str:
        return f'"{brackets[0]}" {GAP} {inside} {GAP if inside else ""} "{brackets[1]}"'


def _can_be_bare(key: Any) -> bool:
    return isinstance(key, str) and 0 < len(key) < 128 and bool(BARE_KEY.fullmatch(key))
