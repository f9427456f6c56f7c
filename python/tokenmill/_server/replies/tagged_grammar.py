"""The grammar of a function's arguments, for a model that writes them between tags."""

import json
import re
from typing import Any

from tokenmill._guided.grammars import json_schema
from tokenmill._server.replies.lark import GAP, MOST_IN_ANY_ORDER, Lark, escaped
from tokenmill._server.replies.loose_json import PYTHON_WORDS
from tokenmill._server.replies.parameters import (
    ANNOTATIONS,
    Parameter,
    Parameters,
    Schema,
    whole_pattern,
)
from tokenmill._server.replies.tool_formats import TaggedArgument

# These tie an object's members to each other, or limit keys that the schema does not list.
_ACROSS_MEMBERS = {"anyOf", "oneOf", "allOf", "patternProperties", "minProperties", "maxProperties"}
_ACROSS_MEMBERS |= {"not", "if", "dependencies", "dependentRequired", "dependentSchemas", "enum"}
_ACROSS_MEMBERS |= {"const", "propertyNames", "unevaluatedProperties"}
_STRING = r"(?u:Q([^Q\\\x00-\x1f]|\\([Q\\\/bfnrt]|u[0-9a-fA-F]{4}))*Q)"  # Q is its quote.
_SCALARS = {
    "integer": "/-?(0|[1-9][0-9]{0,99})/",
    "number": r"/-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?/",
    "boolean": "/[Tt]rue|[Ff]alse/",
    "null": "/null|None/",
}
_KEY = re.compile(r"[^<>\s\"']([^<>\n]{0,120}[^<>\s\"'])?")
_REFERENCE = re.compile(r'"\$ref": "(?:#/(\$defs|definitions)/([\w.-]+)")?')


def can_be_tagged(parameters: Parameters) -> bool:
    """Whether each argument can be checked alone, under a key that fits in a tag."""
    return (
        len(parameters.schemas) <= MOST_IN_ANY_ORDER
        and not _ACROSS_MEMBERS & parameters.schema.keys()
        and all(map(_KEY.fullmatch, parameters.schemas))
        and all(table for table, _ in _REFERENCE.findall(json.dumps(parameters.root)))
    )


class TaggedGrammar:
    def __init__(
        self, lark: Lark, tags: TaggedArgument, parameters: Parameters, is_strict: bool
    ) -> None:
        self._lark = lark
        self._tags = tags
        self._parameters = parameters
        self._is_strict = is_strict
        self._json_rules: dict[str, str] = {}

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
            choices = [self._json(parameter.schema)]
        elif parameter.takes_anything or parameter.takes_any_text:
            return self._free_text()
        else:
            choices = [self._closed(lark.literal(word)) for word in parameter.words]
            choices += map(self._limited_text, parameter.texts)
            if parameter.words or parameter.strings:
                choices += map(self._json, parameter.others)
            elif either := _either_spelling(lark, parameter.schema):
                return f"{lark.literal(margin)} {self._closed(either)}"
            else:
                choices.append(self._json(parameter.schema))
            choices += [
                self._closed(lark.literal(python))
                for python, word in PYTHON_WORDS.items()
                if _takes_word(parameter, json.loads(word))
            ]
        return f"{lark.literal(margin)} ({' | '.join(choices)})"

    def _closed(self, value: str) -> str:
        lark, tags = self._lark, self._tags
        return f"{value} {lark.literal(tags.margin)} {lark.literal(tags.close.text)}"

    def _json(self, schema: Schema) -> str:
        """The schema gets those of the function's definitions that it needs."""
        schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        text = json.dumps(schema)
        if text not in self._json_rules:
            tables: dict[str, dict[str, Any]] = {}
            references = _REFERENCE.findall(text)
            for table, name in references:
                known = self._parameters.root.get(table)
                if isinstance(known, dict) and name in known and name not in tables.get(table, ()):
                    tables.setdefault(table, {})[name] = known[name]
                    references += _REFERENCE.findall(json.dumps(known[name]))
            whole = json_schema({**schema, **tables}, lenient=not self._is_strict)
            self._json_rules[text] = self._closed(self._lark.include([{"json_schema": whole}]))
        return self._json_rules[text]

    def _free_text(self) -> str:
        """A closing tag is a part of the value if more text follows it on its line."""
        lark, close = self._lark, self._tags.close.text
        first, more = lark.text(".+") + "?", lark.text(r"[ \t]*[^\s<].*")
        return lark.rule(f"{lark.until(close, first)} ({lark.until(close, more)})*")

    def _limited_text(self, schema: Schema) -> str:
        import llguidance

        lark, close = self._lark, self._tags.close.text
        least, most = (_count(schema.get(key)) for key in ("minLength", "maxLength"))
        parts = [lark.text(f".{{{least or 0},{most}}}", f".*{escaped(close)}.*")]
        if "pattern" in schema and (pattern := whole_pattern(schema)):
            parts.append(f"/(?u:{llguidance.regex_to_lark(pattern, 'dw')})/")
        text = lark.terminal(" & ".join(parts))
        return lark.until(close, lark.terminal(f"{text} {lark.literal(self._tags.margin)}"))


def _either_spelling(lark: Lark, schema: Any) -> str | None:
    """A value as JSON or as Python prints it, for a schema that gives nothing but types."""
    if not isinstance(schema, dict) or schema.keys() - {"type", "items", *ANNOTATIONS}:
        return None
    string = lark.terminal(" | ".join(f"/{_STRING.replace('Q', quote)}/" for quote in "\"'"))

    def listed(item: str, brackets: str) -> str:
        items = f'{item} {GAP} ("," {GAP} {item} {GAP})*'
        return lark.rule(f'"{brackets[0]}" {GAP} ({items})? "{brackets[1]}"')

    kinds = _SCALARS | {"string": string, "array": listed("anything", "[]")}
    kinds["object"] = listed(f'{string} ":" {GAP} anything', "{}")
    anything = lark.recursive("anything", " | ".join(kinds.values()))
    if schema.get("type") == "array" and "items" in schema:
        item = _either_spelling(lark, schema["items"])
        return item and listed(item, "[]")
    return kinds.get(str(schema["type"])) if "type" in schema else anything


def _count(value: Any) -> str:
    return str(value) if type(value) is int and value >= 0 else ""


def _takes_word(parameter: Parameter, value: bool | None) -> bool:
    kind = "null" if value is None else "boolean"
    return any(one["type"] == kind and one.get("const", value) is value for one in parameter.others)
