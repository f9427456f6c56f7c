"""Ways through a rewritten schema, whose references all lead into its `$defs`."""

from collections.abc import Iterable
from typing import Any

Schema = dict[str, Any]


def target(node: Schema, definitions: Schema) -> Any:
    return definitions[node["$ref"].removeprefix("#/$defs/")]


def tuple_of(node: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the others."""
    if isinstance(items := node.get("items"), list):
        return items, node.get("additionalItems")
    return node.get("prefixItems", []), items


def applying(nodes: Iterable[Any], definitions: Schema, *, deep: bool = False) -> list[Schema]:
    """The nodes, and the schemas that they apply to their value or, if `deep`, to its members."""
    found: dict[int, Schema] = {}
    waiting = list(nodes)
    while waiting:
        if not isinstance(node := waiting.pop(), dict) or id(node) in found:
            continue
        found[id(node)] = node
        waiting += [*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())]
        if "$ref" in node:
            waiting.append(target(node, definitions))
        if deep:
            listed, rest = tuple_of(node)
            waiting += [*listed, rest, node.get("additionalProperties")]
            waiting += [*node.get("properties", {}).values()]
            waiting += [*node.get("patternProperties", {}).values()]
    return list(found.values())
