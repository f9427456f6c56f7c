"""Tools as the TypeScript declarations that Kimi K2.5 was trained on.

Its template prints them from a variable, which the code that comes with its tokenizer would set.
"""

import json
from collections.abc import Sequence
from typing import Any

_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_UNIONS = {"integer": "number", "object": "{}", "array": "Array<any>"}
_STEP = "  "


def declare(tools: Sequence[Any]) -> str:
    """Nothing if a schema has no such form. The template then prints the tools as JSON."""
    try:
        functions = "".join(_function(tool["function"]) for tool in tools)
    except (LookupError, TypeError, AttributeError, RecursionError):
        return ""
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def _function(function: dict[str, Any]) -> str:
    schema = function.get("parameters") or {}
    parameters, text = _object(schema, ""), ""
    if '"$ref": "#"' in json.dumps(schema):
        named = _object(schema | {"additionalProperties": None}, "")
        parameters, text = "parameters", f"interface parameters {named}\n"
    for name, definition in schema.get("$defs", {}).items():
        text += f"{_comment(definition, '')}interface {name} {_type(definition, '')}\n"
    return f"{text}{_comment(function, '')}type {function['name']} = (_: {parameters}) => any;\n"


def _comment(described: dict[str, Any], indent: str) -> str:
    lines = described["description"].split("\n") if described.get("description") else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _notes(schema: Any, indent: str) -> str:
    """The lines before a value: its description, and the limits that its type cannot state."""
    if not isinstance(schema, dict):
        return ""
    kind = None if schema.keys() & {"$ref", "anyOf", "enum"} else schema.get("type")
    limits = [f"{key}: {schema[key]}" for key in _LIMITS.get(str(kind), ()) if key in schema]
    return _comment(schema, indent) + f"{indent}// {', '.join(limits)}\n" * bool(limits)


def _type(schema: Any, indent: str) -> str:
    if schema in (True, False, {}):
        return "null" if schema is False else "any"
    if (target := schema.get("$ref")) is not None:
        return "parameters" if target == "#" else str(target.split("#/$defs/")[1])
    if "anyOf" in schema:
        return " | ".join(_type(one, indent) for one in schema["anyOf"])
    if "enum" in schema:
        return " | ".join(
            f'"{one}"' if isinstance(one, str) else f"{one}" for one in schema["enum"]
        )
    kind = schema["type"]
    if isinstance(kind, list):
        return " | ".join(_IN_UNIONS.get(one, str(one)) for one in kind)
    if kind == "array":
        items, inner = schema.get("items") or {}, indent + _STEP
        if notes := _notes(items, inner):
            return f"Array<\n{notes}{inner}{_type(items, inner)}\n{indent}>"
        return f"Array<{_type(items, indent)}>"
    return _object(schema, indent) if kind == "object" else _IN_UNIONS.get(kind, str(kind))


def _object(schema: dict[str, Any], indent: str) -> str:
    inner, required = indent + _STEP, schema.get("required", ())
    properties, members = schema.get("properties", {}), []
    for key in sorted(properties, key=lambda key: (key not in required, key)):
        value = properties[key]
        notes = _notes(value, inner)
        if isinstance(value, dict) and (usual := value.get("default")) is not None:
            shown = usual if isinstance(usual, bool) else json.dumps(usual, ensure_ascii=False)
            notes += f"{inner}// Default: {shown}\n"
        members.append(f"{notes}{inner}{key}{'?' * (key not in required)}: {_type(value, inner)}")
    if (others := schema.get("additionalProperties")) is not None:
        members.append(
            f"{inner}[k: string]: {'never' if others is False else _type(others, inner)}"
        )
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"
