"""Each keyword of a schema is enforced, or refused by name."""

import dataclasses
import datetime
import enum
import fractions
import ipaddress
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from schemas import closed
from serving import Served
from tiny import EOS, VOCAB
from tokenmill import SamplingParams
from tokenmill._guided import lookaround
from tokenmill.llmapi import GuidedDecodingParams, NGramDecodingConfig, RequestError


def can_write(llm, text, **guide):
    """Whether a model that wants this text, and then its end, gets it."""
    wanted = [*llm.tokenizer.encode(text, False), EOS]

    def prefer(request, logits, token_ids, *unused):
        logits[..., wanted[len(token_ids[0]) - 1]] += 1000

    params = SamplingParams(
        max_tokens=len(wanted),
        logits_processor=prefer,
        guided_decoding=GuidedDecodingParams(**guide),
    )
    return llm.generate([7], params).outputs[0].token_ids == wanted


def sample(llm, schema, n=12):
    """Random weights, with a push towards the marks that end things."""
    bias = np.zeros(VOCAB, np.float32)
    bias[[llm.tokenizer.encode(mark, False)[0] for mark in '"]}@.>']] = 2
    guide = GuidedDecodingParams(json=schema | {"x-guidance": {"whitespace_pattern": " "}})
    params = SamplingParams(max_tokens=400, temperature=1, seed=0, n=n, guided_decoding=guide)
    outputs = llm.generate([7], dataclasses.replace(params, embedding_bias=bias)).outputs
    texts = [output.text for output in outputs if output.finish_reason == "stop"]
    assert texts
    return texts


class Colour(enum.Enum):
    RED = "red"
    ROSE = "rose"


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch", "twig"]
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


Digit = Annotated[int, pydantic.Field(ge=0, le=9)]
TYPES = [
    (Path, "a/b.txt"),
    (bytes, "abc"),
    (pydantic.SecretStr, "abc"),
    (pydantic.Base64Bytes, "YWJjZA=="),
    (pydantic.UUID4, "9f1c2d3e-4a5b-4c6d-8e7f-0a1b2c3d4e5f"),
    (datetime.date, "2024-02-29"),
    (datetime.datetime, "2000-02-29T23:59:59+01:00"),
    (datetime.timedelta, "P1DT86400S"),
    (pydantic.IPvAnyAddress, "fe80::1"),
    (pydantic.IPvAnyNetwork, "10.128.0.0/9"),
    (ipaddress.IPv6Interface, "2001:db8::1/64"),
    (fractions.Fraction, "-2/3"),
    (re.Pattern, r"^(a|b)+\d{2}$"),
    (set[str], ["x", "xy", ""]),
    (frozenset[Colour], ["rose", "red"]),
    (dict[Colour, Digit], {"rose": 1, "red": 2}),
    (dict[uuid.UUID, None], {str(uuid.UUID(int=5)): None}),
    (dict[Annotated[str, pydantic.Field(max_length=2)], None], {"ab": None}),
    (Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)], 2**62),
    (Branch, {"kind": "twig", "child": {"kind": "branch", "child": {"kind": "leaf"}}}),
]


@pytest.mark.parametrize(("kind", "value"), TYPES, ids=[str(kind)[:40] for kind, _ in TYPES])
@pytest.mark.filterwarnings("ignore:Possible")  # Python's, about sets in a sampled regex
def test_pydantic_accepts_what_its_schema_lets_through(cpu_llm, kind, value):
    adapter = pydantic.TypeAdapter(kind)
    assert can_write(cpu_llm, json.dumps(value), json=adapter.json_schema())
    for text in sample(cpu_llm, adapter.json_schema(), n=6):
        adapter.validate_json(text)


def unique(items, **others):
    return {"type": "array", "items": items, "uniqueItems": True} | others


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
NUMBER, TEXT = {"type": "number"}, {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "integer", "multipleOf": 1000}, "3000", "3001"),
        ({"type": "integer", "multipleOf": 10**8}, "300000000", "316968960"),
        ({"type": "integer", "multipleOf": 2**30, "minimum": 1, "maximum": 2**32}, 2**31, 2**29),
        ({"type": "integer", "maximum": 2**60 + 200}, 2**60, 2**60 + 256),
        (TEXT | {"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        (TEXT | {"format": "zoneinfo"}, '"UTC"', '"Mars"'),
        (TEXT | {"pattern": "^(?!0)[0-9]{3}$"}, '"407"', '"047"'),
        (TEXT | {"pattern": r"^(?=.*\d)(?=.*[A-Z])(?!.*\s).{8,64}$"}, '"abc1defG"', '"abc1defg"'),
        (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, '"-0.5"', '"-."'),
        (TEXT | {"pattern": '^[^-"]*$'}, r'"a\\"', r'"a\""'),
        ({"patternProperties": {"^(?!x)": NUMBER}}, '{"a": 1, "x": ""}', r'{"\u0061": ""}'),
        ({"propertyNames": {"pattern": "^a"}, "properties": {"b": {}}}, '{"a": 1}', '{"b": 1}'),
        ({"properties": {"a": {}}}, '{"a": 1}', '{"a": 1, "b": 1}'),
        ({"properties": {"a": {}}, "required": ["b"]}, '{"a": 1, "b": 1}', '{"a": 1}'),
        ({"allOf": [{"properties": {"a": {}}}, {"required": ["b"]}]}, '{"a": 1, "b": 1}', "{}"),
        ({"properties": {"a": {"not": {}}}}, "{}", '{"a": 1}'),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
        (DRAFT_4 | {"const": 1}, "1", "2"),
        ({"$ref": "#pet", "$defs": {"a": {"$anchor": "pet", "const": 1}}}, "1", "2"),
        (unique(NUMBER), "[1, 10, 1.5]", "[1, 10, 1.0]"),
        (unique(TEXT), r'["\n", "n", "\\n"]', r'["\n", "\u000a"]'),
        (unique({}), '[{"a": [1, 1]}, {"a": [1]}]', '[{"a": [1, 1]}, { "a":[1,1] }]'),
        (closed(a=unique({}), b={}), '{"a": [1], "b": [1, 1]}', '{"a": [1, 1], "b": [1]}'),
        ({"prefixItems": [{}, unique({})]}, "[[1, 1], [1], [1, 1]]", "[[1], [1, 1]]"),
        (unique({"$ref": "#"}), "[[], [[]]]", "[[[], []]]"),
    ],
)
def test_a_keyword_is_enforced(cpu_llm, schema, valid, invalid):
    assert can_write(cpu_llm, str(valid), json=schema)
    assert not can_write(cpu_llm, str(invalid), json=schema)


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        ({"type": "integer", "multipleOf": 2**30}, "multipleOf"),
        ({"type": "integer", "multipleOf": 10**9}, "multipleOf"),
        ({"allOf": [{"multipleOf": 65537}, {"multipleOf": 65539}]}, "multipleOf"),
        ({"const": 2**53 + 1}, "const"),
        ({"minimum": 1e30}, "minimum"),
        ({"items": {"not": TEXT}}, "not"),
        (DRAFT_4 | {"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"oneOf": [TEXT, TEXT | {"maxLength": 2}]}, "oneOf"),
        (TEXT | {"format": "isbn"}, "isbn"),
        (TEXT | {"pattern": r"(?=a)(.)\1"}, "pattern"),
        (TEXT | {"pattern": "^(?!.{30}a)"}, "pattern"),
        ({"properties": []}, "properties"),
    ],
)
def test_a_keyword_is_refused_by_name(cpu_llm, schema, name):
    for guide in ({"json": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}):
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            can_write(cpu_llm, "1", **guide)


@pytest.mark.parametrize(
    "items",
    [
        {"enum": ["red", "rose", "r", 1, 12, None]},
        {"type": "integer", "minimum": 0, "maximum": 4},
        {"type": "string", "pattern": "^[ab]{2}$"},
        closed(a={"type": "boolean"}, b={"enum": [1, 2]}),
    ],
)
def test_unique_items_lead_into_no_dead_end(make_llm, items):
    llm = make_llm(speculative_config=NGramDecodingConfig(max_draft_len=3))  # Its drafts repeat.
    schema = unique(items, minItems=4)
    texts = sample(llm, schema)
    assert len(texts) == 12
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    with pytest.raises(RequestError, match="allows no token"):
        sample(llm, unique(items, minItems=7))


def test_items_are_unique_after_reasoning_and_not_within_it(cpu_llm):
    wanted = {"type": "json", "schema": unique({"enum": [1, 2]}, minItems=2, maxItems=2)}
    reply = '[1, 1] or ["</think>[1, 1]'
    with Served(cpu_llm, reasoning_parser="deepseek-r1") as served, served.saying(reply):
        message = served.chat(response_format=wanted, max_tokens=99).choices[0].message
    assert (message.reasoning_content, json.loads(message.content)) == ('[1, 1] or ["', [1, 2])


def test_a_regex_may_look_around(cpu_llm):
    assert can_write(cpu_llm, "a-b", regex=r"(?!-)[a-z-]{1,9}(?<!-)")
    assert not can_write(cpu_llm, "ab-", regex=r"(?!-)[a-z-]{1,9}(?<!-)")


def random_pattern(draw, depth):
    if depth == 0:
        return draw.choice(["a", "b", ".", "[^a]", r"\W", "^", "$", r"\b", "(?<!a)", "(?<=[b ])"])
    left, right = (random_pattern(draw, draw.randrange(depth)) for _ in range(2))
    forms = ["{}{}", "{}{}", "(?:{}|{})", "(?={}){}", "(?!{}){}", "^(?!{}){}$", "(?:{})*{}"]
    return draw.choice([*forms, "(?:{}){{1,3}}{}"]).format(left, right)


def test_look_around_becomes_patterns_that_allow_the_same_texts():
    def for_python(plain):
        return re.compile(re.sub(r"\\x\{(\w+)\}", lambda found: rf"\U{found[1]:0>8}", plain))

    draw = random.Random(0)
    texts = ["".join(one) for size in range(5) for one in itertools.product("ab ", repeat=size)]
    for pattern in (random_pattern(draw, 4) for _ in range(200)):
        for whole, matches in ((False, re.search), (True, re.fullmatch)):
            plain = [for_python(one) for one in lookaround.conditions(pattern, whole=whole)]
            allowed = [text for text in texts if all(one.fullmatch(text) for one in plain)]
            assert allowed == [text for text in texts if matches(pattern, text)], pattern


def test_white_space_is_what_a_pretty_printer_writes(cpu_llm):
    value = {"a": [1, {"b": None}], "c": {}}
    for options in ({}, {"separators": ",:"}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}):
        assert can_write(cpu_llm, json.dumps(value, **options), json_object=True)
    assert can_write(cpu_llm, json.dumps(value, indent=2).replace("\n", "\r\n"), json_object=True)
    for text in ("{\n\n}", "{  }", "{ \n}", "{\n \t}"):
        assert not can_write(cpu_llm, text, json_object=True)
    free = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    assert can_write(cpu_llm, "{\n\n}", json=free)
