"""What the grammars share that check a function's arguments one by one."""

import json
import re
from typing import Any

from tokenmill._guided.grammars import json_schema
from tokenmill._server.replies.lark import MOST_IN_ANY_ORDER, Lark, escaped
from tokenmill._server.replies.parameters import ANNOTATIONS, Parameters, Schema, whole_pattern

# These tie an object's members to each other, or limit keys that the schema does not list.
ACROSS_MEMBERS = {"anyOf", "oneOf", "allOf", "patternProperties", "minProperties", "maxProperties"}
ACROSS_MEMBERS |= {"not", "if", "dependencies", "dependentRequired", "dependentSchemas", "enum"}
ACROSS_MEMBERS |= {"const", "propertyNames", "unevaluatedProperties"}
SCALARS = {
    "integer": "/-?(0|[1-9][0-9]{0,99})/",
    "number": r"/-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?/",
    "boolean": "/[Tt]rue|[Ff]alse/",
    "null": "/null|None/",
}
_REFERENCE = re.compile(r'"\$ref": "(?:#/(\$defs|definitions)/([\w.-]+)")?')


def can_check_each(parameters: Parameters) -> bool:
    """Whether each argument can be checked alone."""
    return (
        len(parameters.schemas) <= MOST_IN_ANY_ORDER
        and not ACROSS_MEMBERS & parameters.schema.keys()
        and all(table for table, _ in _REFERENCE.findall(json.dumps(parameters.root)))
    )


class ValueGrammar:
    def __init__(self, lark: Lark, parameters: Parameters, is_strict: bool) -> None:
        self._lark = lark
        self._parameters = parameters
        self._is_strict = is_strict
        self._json_rules: dict[str, str] = {}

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
            self._json_rules[text] = self._lark.include([{"json_schema": whole}])
        return self._json_rules[text]

    def _limited_text(self, schema: Schema, close: str) -> str:
        """A terminal for a string without quotes or escapes, which does not hold `close`."""
        import llguidance

        least, most = (_count(schema.get(key)) for key in ("minLength", "maxLength"))
        parts = [self._lark.text(f".{{{least or 0},{most}}}", f".*{escaped(close)}.*")]
        if "pattern" in schema and (pattern := whole_pattern(schema)):
            parts.append(f"/(?u:{llguidance.regex_to_lark(pattern, 'dw')})/")
        return self._lark.terminal(" & ".join(parts))


def _count(value: Any) -> str:
    return str(value) if type(value) is int and value >= 0 else ""
