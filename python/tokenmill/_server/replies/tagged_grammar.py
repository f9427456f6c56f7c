"""The grammar of a function's arguments, for a model that writes them between tags."""

import json
import re
from typing import Any

from tokenmill._server.replies.lark import GAP, Lark
from tokenmill._server.replies.loose_json import PYTHON_WORDS
from tokenmill._server.replies.parameters import ANNOTATIONS, Parameter, Parameters, Schema
from tokenmill._server.replies.value_grammar import SCALARS, ValueGrammar, can_check_each
from tokenmill._text.tool_formats import TaggedArgument

_KEY = re.compile(r"[^<>\s\"']([^<>\n]{0,120}[^<>\s\"'])?")


def can_be_tagged(parameters: Parameters) -> bool:
    """Whether each argument can be checked alone, under a key that fits in a tag."""
    return can_check_each(parameters) and all(map(_KEY.fullmatch, parameters.schemas))


class TaggedGrammar(ValueGrammar):
    def __init__(
        self, lark: Lark, tags: TaggedArgument, parameters: Parameters, is_strict: bool
    ) -> None:
        super().__init__(lark, parameters, is_strict)
        self._tags = tags

    def arguments(self) -> str:
        lark, parameters = self._lark, self._parameters
        if not parameters.schemas:
            return self._unlisted()
        required = dict.fromkeys(parameters.required)
        rules = {
            key: lark.rule(
                f"{lark.steps(self._tags.head, key)} {self._value(parameters[key])} {GAP}"
            )
            for key in required | parameters.schemas
            if parameters.schemas[key] is not False
        }
        return lark.any_order(list(rules.values()), len(required.keys() & rules.keys()))

    def _unlisted(self) -> str:
        """A schema that lists no properties takes any keys, unless it forbids them."""
        lark, parameters = self._lark, self._parameters
        if not parameters.root or parameters.schema.get("additionalProperties") is False:
            return ""
        head = " ".join(
            f"{lark.literal(step.text)} /[A-Za-z0-9_]{{1,64}}/ {lark.literal(step.end)}"
            if step.slot
            else lark.steps((step,))
            for step in self._tags.head
        )
        return f"({head} {self._value(parameters[''])} {GAP})*"

    def _value(self, parameter: Parameter) -> str:
        """With its margins and its closing tag."""
        lark, margin = self._lark, self._tags.margin
        if self._is_strict and parameter.needs_quotes:
            choices = [self._closed_json(parameter.schema)]
        elif parameter.takes_anything or parameter.takes_any_text:
            return self._free_text()
        else:
            choices = [self._closed(lark.literal(word)) for word in parameter.words]
            choices += map(self._closed_text, parameter.texts)
            if parameter.words or parameter.strings:
                choices += map(self._closed_json, parameter.others)
            elif either := _either_spelling(lark, parameter.schema):
                return f"{lark.literal(margin)} {self._closed(either)}"
            else:
                choices.append(self._closed_json(parameter.schema))
            choices += [
                self._closed(lark.literal(python))
                for python, word in PYTHON_WORDS.items()
                if _takes_word(parameter, json.loads(word))
            ]
        return f"{lark.literal(margin)} ({' | '.join(choices)})"

    def _closed(self, value: str) -> str:
        lark, tags = self._lark, self._tags
        return f"{value} {lark.literal(tags.margin)} {lark.literal(tags.close.text)}"

    def _closed_json(self, schema: Schema) -> str:
        return self._closed(self._json(schema))

    def _free_text(self) -> str:
        """A closing tag is a part of the value if more text follows it on its line."""
        lark, close = self._lark, self._tags.close.text
        first, more = lark.text(".+") + "?", lark.text(r"[ \t]*[^\s<].*")
        return lark.rule(f"{lark.until(close, first)} ({lark.until(close, more)})*")

    def _closed_text(self, schema: Schema) -> str:
        lark, close = self._lark, self._tags.close.text
        text = self._limited_text(schema, close)
        return lark.until(close, lark.terminal(f"{text} {lark.literal(self._tags.margin)}"))


def _either_spelling(lark: Lark, schema: Any) -> str | None:
    """A value as JSON or as Python prints it, for a schema that gives nothing but types."""
    if not isinstance(schema, dict) or schema.keys() - {"type", "items", *ANNOTATIONS}:
        return None
    string = lark.python_string()

    def listed(item: str, brackets: str) -> str:
        items = f'{item} {GAP} ("," {GAP} {item} {GAP})*'
        return lark.rule(f'"{brackets[0]}" {GAP} ({items})? "{brackets[1]}"')

    kinds = SCALARS | {"string": string, "array": listed("anything", "[]")}
    kinds["object"] = listed(f'{string} ":" {GAP} anything', "{}")
    anything = lark.recursive("anything", " | ".join(kinds.values()))
    if schema.get("type") == "array" and "items" in schema:
        item = _either_spelling(lark, schema["items"])
        return item and listed(item, "[]")
    return kinds.get(str(schema["type"])) if "type" in schema else anything


def _takes_word(parameter: Parameter, value: bool | None) -> bool:
    kind = "null" if value is None else "boolean"
    return any(one["type"] == kind and one.get("const", value) is value for one in parameter.others)
