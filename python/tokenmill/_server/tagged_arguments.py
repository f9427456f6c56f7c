"""Arguments that a model writes between tags, turned into a JSON object."""

import json
from collections.abc import Mapping
from typing import Any

from tokenmill._server.scanning import Parse, Scanner
from tokenmill._server.tool_formats import ArgumentTags

_KEY_WINDOW = 256
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them


def read_tagged(
    scanner: Scanner, tags: ArgumentTags, schema: Mapping[str, Any], into: list[str]
) -> Parse[None]:
    """Passes on each argument once it is whole. A call that is cut off leaves its object open."""
    properties = schema.get("properties")
    into.append("{")
    separator = ""
    while True:
        yield from scanner.space()
        if not (yield from scanner.starts_with(tags.open)):
            break
        key = yield from scanner.match(tags.key, _KEY_WINDOW)
        if key is None:
            break
        scanner.take(key.end())
        text = yield from scanner.through(tags.close)
        if text is None:
            return
        text = text.removeprefix(tags.margin).removesuffix(tags.margin)
        wanted = properties.get(key[1]) if isinstance(properties, dict) else None
        value = _as_json(text, _types_of(wanted, schema))
        into.append(f"{separator}{json.dumps(key[1], ensure_ascii=False)}: {value}")
        separator = ", "
    if (yield from scanner.starts_with(tags.end)):
        scanner.take(len(tags.end))
    elif len(scanner.text) < _KEY_WINDOW and any(
        tag.startswith(scanner.text[: len(tag)]) for tag in (tags.open, tags.end)
    ):  # The waits above leave so little only at the end of the text.
        scanner.text = ""
        return
    into.append("}")


def _as_json(text: str, types: list[Any]) -> str:
    """The tags do not tell 7 from "7", so the schema decides."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    if "string" not in types or (word == "null" and "null" in types):
        try:
            written = json.dumps(json.loads(word), ensure_ascii=False, allow_nan=False)
            return written.encode().decode()  # An escape can be half of a character.
        except (ValueError, RecursionError):
            pass
    return json.dumps(text, ensure_ascii=False)


def _types_of(schema: Any, root: Mapping[str, Any]) -> list[Any]:
    types, seen, pending = [], set(), [schema]
    while pending:
        one = pending.pop()
        if not isinstance(one, dict) or id(one) in seen:  # References can form a loop.
            continue
        seen.add(id(one))
        types += _listed(one.get("type"))
        if any(isinstance(value, str) for value in [*_listed(one.get("enum")), one.get("const")]):
            types.append("string")
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _listed(one.get(keyword))
        pending.append(_referred_to(one.get("$ref"), root))
    return types


def _referred_to(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
