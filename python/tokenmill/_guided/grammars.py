"""A request's guide: a list of schemas, patterns and grammars whose first entry starts.

Entries are llguidance's, or one of the forms that `translation` turns into them.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenmill.sampling_params import GuidedDecodingParams

Grammars = list[dict[str, Any]]
MAX_BYTES = 256 * 1024
# A space, or a new line and its indentation. Given more freedom, a model that has nothing to say in
# JSON writes white space instead.
_JSON_DEFAULTS = {"whitespace_pattern": r" |\r?\n( {0,40}|\t{0,10})"}


def from_params(params: GuidedDecodingParams) -> Grammars | None:
    """None if nothing is asked for."""
    if params.json is not None or params.json_object:
        schema = {"type": "object"} if params.json is None else params.json
        return [{"json_schema": json_schema(schema), "is_reply": True}]
    if params.regex is not None:
        check_size(params.regex)
        return [{"regex": params.regex}]
    if params.structural_tag is not None:
        return [{"structural_tag": _structural_tag(params.structural_tag)}]
    return None if params.grammar is None else [from_text(params.grammar)]


def from_text(grammar: str) -> dict[str, str]:
    """EBNF or Lark."""
    check_size(grammar)
    text = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    is_ebnf = re.search(r"^[ \t]*[\w-]+[ \t]*::=", text, re.MULTILINE)
    return {"ebnf" if is_ebnf else "lark_grammar": text}


def _structural_tag(tag: Any) -> dict[str, Any]:
    """From JSON text, a mapping or one of xgrammar's objects."""
    if hasattr(tag, "model_dump"):
        tag = tag.model_dump(by_alias=True)
    elif isinstance(tag, str):
        tag = _parsed(tag, "structural tag")
    if not isinstance(tag, Mapping):
        raise ValueError(f"a structural tag must be an object, not {type(tag).__name__}")
    return dict(tag)


def is_tagged(guide: Grammars | None) -> bool:
    return guide is not None and "structural_tag" in guide[0]


def has_tag(guide: Grammars | None, tag: str) -> bool:
    """Whether it is a structural tag that has this in its fixed text."""
    fixed = rf'"(begin|end|token|value)": \[?"[^"]*{re.escape(tag)}'
    return bool(guide and is_tagged(guide) and re.search(fixed, to_source(guide)))


def _parsed(text: str, what: str) -> Any:
    check_size(text)
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {what} is not valid JSON: {error}") from None


def json_schema(schema: Any, **options: Any) -> dict[str, Any]:
    """From JSON text, a mapping or a pydantic model. `options` are llguidance's."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        schema = _parsed(schema, "schema")
    if schema is True:
        schema = {}
    if not isinstance(schema, Mapping):
        raise ValueError(f"a JSON schema must be an object, not {type(schema).__name__}")
    if not isinstance(own := schema.get("x-guidance", {}), Mapping):
        raise ValueError("the schema's x-guidance must be an object")
    defaults = {} if "whitespace_flexible" in own else _JSON_DEFAULTS
    return {**schema, "x-guidance": {**defaults, **options, **own}}


def to_source(grammars: Grammars) -> str:
    try:
        source = json.dumps({"grammars": grammars}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None
    check_size(source)
    return source


def check_size(text: str) -> None:
    if (size := len(text.encode())) > MAX_BYTES:
        raise ValueError(f"the grammar or schema has {size} bytes, and the limit is {MAX_BYTES}")
