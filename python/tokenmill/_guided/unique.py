"""Where in a reply items or keys must differ, for the core to enforce beside the grammar."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tokenmill import _core
from tokenmill._guided.subschemas import Schema, applying, tuple_of

_MOST_PLACES = 10_000


def take_places(schema: Schema) -> list[_core.Place]:
    """Removes `uniqueItems` from a rewritten schema. The list is empty if nothing must differ.

    A place stands for all the subschemas that may apply at a path. So where one branch of a union
    wants unique items, the other branches' arrays at that path get them too.
    """
    everything = applying([schema], schema["$defs"], deep=True)
    if not (marked := [node for node in everything if any(_demands(node))]):
        return []
    groups: list[list[Schema]] = []
    numbers: dict[frozenset[int], int] = {}

    def place_of(nodes: Iterable[Any]) -> int:
        if not (group := applying(nodes, schema["$defs"])):
            return -1
        if (key := frozenset(map(id, group))) not in numbers:
            numbers[key] = len(groups)
            groups.append(group)
        if len(groups) > _MOST_PLACES:
            raise ValueError("the schema's uniqueItems cannot be enforced: it has too many unions")
        return numbers[key]

    place_of([schema])
    places: list[_core.Place] = []
    for group in groups:  # It grows.
        items, keys = map(any, zip(*map(_demands, group), strict=True))
        names = dict.fromkeys(name for node in group for name in node.get("properties", ()))
        longest = max(len(tuple_of(node)[0]) for node in group)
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


def _members(group: list[Schema], name: str | None) -> Iterable[Any]:
    for node in group:
        yield node.get("properties", {}).get(name, node.get("additionalProperties"))
        yield from node.get("patternProperties", {}).values()


def _items(group: list[Schema], index: int) -> Iterable[Any]:
    for listed, rest in map(tuple_of, group):
        yield listed[index] if index < len(listed) else rest
