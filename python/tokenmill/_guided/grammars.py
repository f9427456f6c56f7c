"""Schemas, patterns and grammars in llguidance's own form: a list whose first entry starts."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenmill._guided import library
from tokenmill.sampling_params import GuidedDecodingParams

Grammars = list[dict[str, Any]]
MAX_BYTES = 256 * 1024
MAX_EBNF_RULES = 1000  # Converting them takes quadratic time.
# Without a bound, a model can write white space until max_tokens.
_JSON_DEFAULTS = {"whitespace_pattern": r"[ \t\r\n]{1,32}"}


def from_params(params: GuidedDecodingParams) -> Grammars | None:
    """None if nothing is asked for."""
    if params.json is not None:
        return [{"json_schema": json_schema(params.json)}]
    if params.json_object:
        return [{"json_schema": json_schema({"type": "object"})}]
    if params.regex is None and params.grammar is None:
        return None
    library.load()
    import llguidance

    text = params.regex or params.grammar or ""
    check_size(text)
    if params.regex is not None:
        pattern = llguidance.regex_to_lark(text, "dw")  # \d and \w are ASCII, as in JSON Schema.
        return [{"lark_grammar": f"start: /{pattern}/" if text else 'start: ""'}]
    return [{"lark_grammar": _as_lark(text.removeprefix("\ufeff").replace("\r\n", "\n"))}]


def _as_lark(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if not re.search(r"^[ \t]*[\w-]+[ \t]*::=", text, re.MULTILINE):
        return text
    if (rules := text.count("::=")) > MAX_EBNF_RULES:
        raise ValueError(f"the grammar has {rules} rules, and EBNF's limit is {MAX_EBNF_RULES}")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter raises plain Exception.
        raise ValueError(f"the grammar is not valid EBNF: {str(error)[:500]}") from None


def json_schema(schema: Any, **options: Any) -> dict[str, Any]:
    """From JSON text, a mapping or a pydantic model. `options` are llguidance's."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        check_size(schema)
        try:
            schema = json.loads(schema.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the schema is not valid JSON: {error}") from None
    if schema is True:
        schema = {}
    if not isinstance(schema, Mapping):
        raise ValueError(f"a JSON schema must be an object, not {type(schema).__name__}")
    return {"x-guidance": _JSON_DEFAULTS | options, **schema}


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
