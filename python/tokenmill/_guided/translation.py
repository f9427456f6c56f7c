"""Guides as users write them, in the forms that llguidance takes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenmill import _core
from tokenmill._guided import lookaround, schemas, structural_tags, unique

_MAX_EBNF_RULES = 1000  # Converting them takes quadratic time.
# The start of a schema in Lark, or what could hide one: a string, a comment or a pattern.
_LARK_PIECE = re.compile(r'(%json\s*)(?=\{)|"(?:\\.|[^"\\\n])*"|(?:#|//).*|/(?:\\.|[^/\\\n])+/')


def translate(source: str, special: Mapping[str, int]) -> tuple[str, list[_core.Place]]:
    """From `grammars.to_source`: llguidance's source, and where items or keys must differ.

    `special` has the ids of the special tokens.
    """
    grammars = json.loads(source)["grammars"]
    for grammar in [one for one in grammars if "structural_tag" in one]:
        whole, *inner = structural_tags.expand(grammar.pop("structural_tag"), special, _terminal)
        grammar |= whole
        grammars += inner
    places: list[_core.Place] = []
    for grammar in grammars:
        if "regex" in grammar:
            grammar["lark_grammar"] = f"start: TEXT\nTEXT: {_terminal(grammar.pop('regex'))}"
        elif "ebnf" in grammar:
            grammar["lark_grammar"] = _from_ebnf(grammar.pop("ebnf"))
        elif "lark_grammar" in grammar:
            grammar["lark_grammar"] = _with_rewritten_schemas(grammar["lark_grammar"])
        else:
            is_reply = grammar.pop("is_reply", False)
            grammar["json_schema"] = schemas.rewrite(grammar["json_schema"], keeps_unique=is_reply)
            places = unique.take_places(grammar["json_schema"]) if is_reply else places
    return json.dumps({"grammars": grammars}, ensure_ascii=False), places


def _terminal(pattern: str) -> str:
    import llguidance

    if not lookaround.looks_around(pattern):
        # \d and \w are ASCII, as in JSON Schema.
        return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'
    try:
        return " & ".join(f"/(?:{one})/" for one in lookaround.conditions(pattern, whole=True))
    except ValueError as error:
        raise ValueError(f"the regex cannot be enforced: {error}") from None


def _from_ebnf(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if (rules := text.count("::=")) > _MAX_EBNF_RULES:
        raise ValueError(f"the grammar has {rules} rules, and EBNF's limit is {_MAX_EBNF_RULES}")
    try:
        return gbnf_to_lark(text)
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # The converter raises plain Exception.
        raise ValueError(f"the grammar is not valid EBNF: {str(error)[:500]}") from None


def _with_rewritten_schemas(lark: str) -> str:
    pieces, copied, position = [], 0, 0
    while found := _LARK_PIECE.search(lark, position):
        position = found.end()
        if not found[1]:
            continue
        pieces.append(lark[copied:position])
        schema: dict[str, Any]
        try:
            schema, position = json.JSONDecoder().raw_decode(lark, position)
        except ValueError as error:
            raise ValueError(f"the grammar's %json is not valid JSON: {error}") from None
        pieces.append(json.dumps(schemas.rewrite(schema, keeps_unique=False), ensure_ascii=False))
        copied = position
    return "".join(pieces) + lark[copied:]
