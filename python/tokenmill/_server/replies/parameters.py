"""What a function's schema says of values that are written between tags, where 7 looks like "7"."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill._guided import formats
from tokenmill._server.replies.loose_json import PYTHON_WORDS, quoted, read_whole

Schema = Mapping[str, Any]

ANNOTATIONS = {"description", "title", "default", "examples"}
_MOST_BRANCHES = 64  # References can form a loop, and unions multiply.
_IMPLIED_TYPES = {"properties": "object", "items": "array", "pattern": "string"}
_JSON_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number"}
_NOT_ON_TEXT = ("format", "allOf", "anyOf", "oneOf", "not", "if", "$ref", "$dynamicRef")


class Parameters:
    def __init__(self, schema: Schema) -> None:
        self.root = schema
        branches = list(_branches(schema, schema))
        self.schema = branches[0] if len(branches) == 1 else schema
        self.required = [
            key for key in _listed(self.schema.get("required")) if isinstance(key, str)
        ]
        self.schemas: dict[str, Any] = {}
        for branch in branches:
            if isinstance(properties := branch.get("properties"), dict):
                self.schemas |= properties
        self.schemas |= {key: {} for key in self.required if key not in self.schemas}
        self._parameters: dict[str, Parameter] = {}

    def __getitem__(self, key: str) -> "Parameter":
        if key not in self._parameters:
            schema = self.schemas.get(key, self.schema.get("additionalProperties"))
            self._parameters[key] = Parameter(schema if isinstance(schema, dict) else {}, self.root)
        return self._parameters[key]


class Parameter:
    """The branches of one value's schema, by how they are written."""

    def __init__(self, schema: Schema, root: Schema) -> None:
        self.schema = schema
        self.words: list[str] = []  # the strings of enums
        self.strings: list[Schema] = []
        self.others: list[Schema] = []  # These are written as JSON.
        self.takes_anything = False
        for branch in _branches(schema, root):
            if "enum" in branch or "const" in branch:
                values = [branch["const"]] if "const" in branch else _listed(branch["enum"])
                self.words += [value for value in values if isinstance(value, str)]
                self.others += [
                    {"type": _type_of(value), "const": value}
                    for value in values
                    if not isinstance(value, str)
                ]
            elif "type" not in branch:
                self.takes_anything = True
            else:
                (self.strings if branch["type"] == "string" else self.others).append(branch)

    @property
    def is_text(self) -> bool:
        return bool(self.strings or self.words) and not (self.others or self.takes_anything)

    @functools.cached_property
    def texts(self) -> list[Schema]:
        """`strings`, with a pattern in place of each format that has one."""
        texts: list[Schema] = []
        for branch in self.strings:
            text = dict(branch)
            if isinstance(name := text.get("format"), str):
                own = formats.keywords_for(name)
                if not ("pattern" in own and "pattern" in text):
                    del text["format"]
                    text |= own
            texts.append(text)
        return texts

    @property
    def takes_any_text(self) -> bool:
        limits = {"minLength", "maxLength", "pattern"}
        return any(not limits & branch.keys() for branch in self.texts)

    @functools.cached_property
    def needs_quotes(self) -> bool:
        """Whether a grammar can enforce the schema only on JSON."""
        if self.takes_anything:
            return bool(self.schema.keys() - ANNOTATIONS)
        return any(
            branch.keys() & _NOT_ON_TEXT or whole_pattern(branch) is None for branch in self.texts
        )

    def as_json(self, text: str, is_forced: bool) -> str:
        """A grammar has checked a forced value as text, if it can be text."""
        if text in self.words:
            return quoted(text)
        types = [branch["type"] for branch in self.others]
        try:
            value = _read(text.strip(), "object" in types or "array" in types)
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            written.encode()  # An escape can be half of a character.
        except (ValueError, RecursionError):
            return quoted(text)
        kind = _type_of(value)
        if not (self.strings or self.words):
            return written
        if kind not in types and not (kind == "integer" and "number" in types):
            return quoted(text)
        is_clear = value is None or (kind in ("object", "array") and not is_forced)
        return written if is_clear or not self.takes_any_text else quoted(text)


def whole_pattern(branch: Schema) -> str | None:
    """The string's pattern as a regular expression for all of it, if that is plain to see."""
    pattern = branch.get("pattern", "")
    if not isinstance(pattern, str) or len(pattern) > 1024:
        return None
    if re.search(r"\(\?<?[=!]|\\[1-9bBkAzZ]", pattern):
        return None
    bare = re.sub(r"\\.|\[\^?(?:\\.|[^\]\\])*\]", "x", pattern)
    begins, ends = bare.startswith("^"), bare.endswith("$")
    depth = 0
    for character in bare[begins : len(bare) - ends]:
        depth += (character == "(") - (character == ")")
        if character in "^$" or (character == "|" and depth == 0 and (begins or ends)):
            return None
    before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (begins, ends))
    return f"{before}(?:{pattern[begins : len(pattern) - ends]}){after}"


def _read(word: str, wants_container: bool) -> Any:
    try:
        return json.loads(PYTHON_WORDS.get(word, word))
    except ValueError:
        if wants_container and word[:1] in ("{", "[", "("):
            return read_whole(word)
        raise


def _type_of(value: Any) -> str:
    return "null" if value is None else _JSON_TYPES.get(type(value), "string")


def _branches(schema: Schema, root: Schema) -> Iterator[Schema]:
    """The alternatives of a schema, with references followed and one type at most."""
    pending = [dict(schema)]
    for one in pending:
        union = next((key for key in ("anyOf", "oneOf") if key in one), None)
        if len(pending) > _MOST_BRANCHES:
            yield one if isinstance(one.get("type"), str) else {}
        elif "$ref" in one:
            target = referred_to(one.pop("$ref"), root)
            pending.append((target if isinstance(target, dict) else {}) | one)
        elif union or len(_listed(one.get("allOf", []))) == 1:
            parts = _listed(one.pop(union or "allOf"))[:_MOST_BRANCHES]
            pending += [one | (part if isinstance(part, dict) else {}) for part in parts]
        elif isinstance(one.get("type"), list) and "enum" not in one:
            pending += [one | {"type": kind} for kind in one["type"][:8]]
        else:
            for part in (one, *_listed(one.get("allOf", []))):
                if isinstance(part, dict) and "type" not in one:
                    implied = (kind for key, kind in _IMPLIED_TYPES.items() if key in part)
                    if kind := part.get("type") or next(implied, None):
                        one["type"] = kind
            yield one


def referred_to(reference: Any, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
