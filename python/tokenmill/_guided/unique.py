"""Where in a reply items or keys must differ, for the core to enforce beside the grammar."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenmill._core import Place

Schema = dict[str, Any]
_MOST_PLACES = 10_000


def take_places(schema: Schema) -> list[Place]:
    """Removes `uniqueItems` from a rewritten schema. The list is empty if nothing must differ.

    A place stands for all the subschemas that may apply at a path. So where one branch of a union
    wants unique items, the other branches' arrays at that path get them too.
    """
    if not (marked := [node for node in _all_subschemas(schema) if any(_demands(node))]):
        return []
    groups: list[list[Schema]] = []
    numbers: dict[frozenset[int], int] = {}

    def place_of(nodes: Iterable[Any]) -> int:
        if not (group := _applying(nodes, schema["$defs"])):
            return -1
        if (key := frozenset(map(id, group))) not in numbers:
            numbers[key] = len(groups)
            groups.append(group)
        if len(groups) > _MOST_PLACES:
            raise ValueError("the schema's uniqueItems cannot be enforced: it has too many unions")
        return numbers[key]

    place_of([schema])
    places: list[Place] = []
    for group in groups:  # It grows.
        items, keys = map(any, zip(*map(_demands, group), strict=True))
        names = dict.fromkeys(name for node in group for name in node.get("properties", ()))
        longest = max(len(_tuple_of(node)[0]) for node in group)
        by_key = {name: place_of(_members(group, name)) for name in names}
        by_index = [place_of(_items(group, index)) for index in range(longest)]
        other_key, later_index = place_of(_members(group, None)), place_of(_items(group, longest))
        places.append((items, keys, by_key, other_key, by_index, later_index))
    for node in marked:
        node.pop("uniqueItems", None)
    return places


def _demands(node: Schema) -> tuple[bool, bool]:
    """The grammar counts a key that comes twice as two properties."""
    least = node.get("minProperties")
    return "uniqueItems" in node, type(least) is int and least > 1


def _all_subschemas(schema: Schema) -> Iterable[Schema]:
    waiting: list[Any] = [schema, *schema["$defs"].values()]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            listed, rest = _tuple_of(node)
            waiting += [*node.get("properties", {}).values(), *_members([node], None)]
            waiting += [*listed, rest, *_branches(node)]


def _branches(node: Schema) -> list[Any]:
    return [*node.get("allOf", ()), *node.get("anyOf", ()), *node.get("oneOf", ())]


def _applying(nodes: Iterable[Any], definitions: Schema) -> list[Schema]:
    found: dict[int, Schema] = {}
    waiting = list(nodes)
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            waiting += _branches(node)
            if "$ref" in node:
                waiting.append(definitions[node["$ref"].removeprefix("#/$defs/")])
    return list(found.values())


def _members(group: list[Schema], name: str | None) -> Iterable[Any]:
    for node in group:
        yield node.get("properties", {}).get(name, node.get("additionalProperties"))
        yield from node.get("patternProperties", {}).values()


def _items(group: list[Schema], index: int) -> Iterable[Any]:
    for listed, rest in map(_tuple_of, group):
        yield listed[index] if index < len(listed) else rest


def _tuple_of(node: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the others."""
    if isinstance(items := node.get("items"), list):
        return items, node.get("additionalItems")
    return node.get("prefixItems", []), items
