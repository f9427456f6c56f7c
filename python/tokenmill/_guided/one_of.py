"""`oneOf` as `anyOf`, where no value can match two branches.

llguidance proves that itself, but not through `$ref`, which is how pydantic writes a tagged union.
"""

import json
from typing import Any

from tokenmill._guided.subschemas import Schema, target

_TYPES = ["null", "boolean", "number", "string", "array", "object"]


def simplify(schema: Schema, definitions: Schema) -> None:
    """In place. A tag that tells objects apart becomes required, as pydantic needs it to be."""
    by_type: dict[str, list[tuple[int, Schema]]] = {}
    for number, branch in enumerate(schema["oneOf"]):
        for leaf in _leaves(branch, definitions):
            for name in _types(leaf):
                by_type.setdefault(name, []).append((number, leaf))
    tagged: list[tuple[Schema, str]] = []
    for name, leaves in by_type.items():
        if len({number for number, _ in leaves}) == 1 or _differ(leaves, definitions):
            continue
        tags = (tag for tag in leaves[0][1].get("properties", ()) if name == "object")
        tag = next((tag for tag in tags if _differ(_property(leaves, tag), definitions)), None)
        if tag is None:
            return
        tagged += [(leaf, tag) for _, leaf in leaves]
    for leaf, tag in tagged:
        if isinstance(required := leaf.get("required", []), list) and tag not in required:
            leaf["required"] = [*required, tag]
    schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": schema.pop("oneOf")}]


def _leaves(schema: Any, definitions: Schema) -> list[Schema]:
    """Schemas of which each value of `schema` matches at least one."""
    leaves: list[Schema] = []
    waiting, seen = [schema], set()
    while waiting:
        if (node := waiting.pop()) is False or id(node) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, dict):
            leaves.append({})
        elif node.keys() & {"type", "const", "enum"}:
            leaves.append(node)
        elif "$ref" in node:
            waiting.append(target(node, definitions))
        elif inner := node.get("anyOf") or node.get("oneOf") or node.get("allOf", [])[:1]:
            waiting += inner
        else:
            leaves.append(node)
    return leaves


def _types(leaf: Schema) -> set[str]:
    stated = leaf.get("type", _TYPES)
    names = stated if isinstance(stated, list) else [stated]
    return {"number" if name == "integer" else str(name) for name in names}


def _property(leaves: list[tuple[int, Schema]], name: str) -> list[tuple[int, Schema]]:
    return [(number, leaf.get("properties", {}).get(name, {})) for number, leaf in leaves]


def _differ(branches: list[tuple[int, Schema]], definitions: Schema) -> bool:
    """Whether each lists its values, and no two branches share one."""
    owners: dict[str, int] = {}
    for number, schema in branches:
        for leaf in _leaves(schema, definitions):
            if (values := [leaf["const"]] if "const" in leaf else leaf.get("enum")) is None:
                return False
            for value in values:  # 1 equals 1.0, and not true.
                key = json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
                if owners.setdefault(key, number) != number:
                    return False
    return True
