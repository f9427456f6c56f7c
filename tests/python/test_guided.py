"""Guided decoding in `LLM`. Random weights at temperature 1 try whatever a mask lets through."""

import dataclasses
import json
import re
import sys
from typing import Literal

import jsonschema
import psutil
import pydantic
import pytest

import tiny
from schemas import SCHEMAS
from tiny import END_OF_TURN, EOS, exactly
from tokenmill import SamplingParams
from tokenmill._guided import library
from tokenmill.llmapi import GuidedDecodingParams, RequestError


def guided(n=1, seed=0, **guide):
    guide = GuidedDecodingParams(**guide)
    return SamplingParams(max_tokens=600, temperature=1, seed=seed, n=n, guided_decoding=guide)


def chain_of_references(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return {"$defs": links | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"}


def texts(llm, params):
    outputs = llm.generate("red", params).outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


def test_two_hundred_sampled_replies_match_their_schemas(llm):
    params = [guided(20, seed, json=schema) for seed, schema in enumerate(SCHEMAS)]
    for schema, result in zip(SCHEMAS, llm.generate(["red"] * len(params), params), strict=True):
        assert len({output.text for output in result.outputs}) > 3
        for output in result.outputs:
            jsonschema.validate(json.loads(output.text), schema)


def test_a_schema_can_be_text_or_a_pydantic_model(cpu_llm):
    class Pet(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat", "dog"]

    replies = texts(cpu_llm, guided(4, json=Pet))
    assert all(Pet.model_validate_json(reply) for reply in replies)
    as_saved = "\ufeff" + json.dumps(Pet.model_json_schema(), indent=1).replace("\n", "\r\n")
    assert texts(cpu_llm, guided(4, json=as_saved)) == replies


def test_one_process_tries_every_grammar_until_one_ends_it(make_llm):
    def helpers():
        return set(psutil.Process().children()) - others

    others, llm = set(psutil.Process().children()), make_llm()
    assert texts(llm, guided(regex="a")) == ["a"]
    [first] = helpers()
    assert texts(llm, guided(json=chain_of_references(2))) == ["null"]
    assert helpers() == {first}
    with pytest.raises(ValueError, match="nests too deeply"):
        llm.generate("red", guided(json=chain_of_references(7000)))
    assert not first.is_running()
    assert texts(llm, guided(regex="b")) == ["b"]
    llm.shutdown()
    assert helpers() == set()


def test_any_json_object(cpu_llm):
    bias = [0.0] * tiny.VOCAB
    for mark in '"}':
        bias[cpu_llm.tokenizer.encode(mark, False)[0]] = 3
    params = dataclasses.replace(guided(8, json_object=True), embedding_bias=bias)
    assert {type(json.loads(text)) for text in texts(cpu_llm, params)} == {dict}


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"regex": r"\d{2}/(é|🫠)\w"}, "[0-9]{2}/(é|🫠)[a-zA-Z0-9_]"),
        ({"regex": ""}, ""),
        ({"grammar": '\ufeffroot ::= x "!"\r\n\r\nx ::= [a-c] | "(" x ")"\r\n'}, r"\(*[a-c]\)*!"),
        ({"grammar": 'start: WORD "=" WORD\nWORD: /[xy]{1,3}/'}, "[xy]{1,3}=[xy]{1,3}"),
    ],
)
@pytest.mark.parametrize("kind", [tiny.byte_level_tokenizer, tiny.byte_fallback_tokenizer])
def test_patterns_and_grammars(make_llm, tmp_path, kind, guide, pattern):
    llm = make_llm(folder=tiny.write_model(tmp_path, kind()))
    assert all(re.fullmatch(pattern, text) for text in texts(llm, guided(8, **guide)))


def test_every_end_token_can_end_a_reply_and_none_is_text(make_llm, tmp_path):
    folder = tiny.write_model(tmp_path, generation_config={"eos_token_id": [EOS, END_OF_TURN]})
    outputs = make_llm(folder=folder).generate("red", guided(16, regex="</s>")).outputs
    assert {output.text for output in outputs} == {"</s>"}
    assert {output.token_ids[-1] for output in outputs} == {EOS, END_OF_TURN}


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "must be an object"),
        ({"json": {"type": "strin"}}, "strin"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "(?i)unsatisfiable"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"const": "x" * 300_000}}, "the limit is 262144"),
        ({"regex": "(a"}, "unclosed group"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'root ::= "a"\n' * 1001}, "limit is 1000"),
        ({"regex": "a", "json_object": True}, "one guide, not regex and json_object"),
    ],
)
def test_a_bad_guide_is_refused_with_the_reason(cpu_llm, guide, message):
    with pytest.raises(ValueError, match=message):
        cpu_llm.generate("red", guided(**guide))


def test_a_grammar_that_grows_too_costly_fails_only_its_request(cpu_llm):
    beside = cpu_llm.generate_async("red", exactly(50))
    with pytest.raises(RequestError, match="the constraint failed"):
        cpu_llm.generate("red", guided(regex="[xy]{3}" + "a?" * 1900))
    assert beside.result().outputs == cpu_llm.generate("red", exactly(50)).outputs


@pytest.mark.parametrize("setting", [{"ignore_eos": True}, {"min_tokens": 3}])
def test_settings_that_would_overrule_the_end_are_refused(cpu_llm, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} cannot go with guided"):
        cpu_llm.generate("red", dataclasses.replace(guided(regex="a"), **setting))


def test_what_is_missing_is_named(make_llm, monkeypatch):
    with pytest.raises(ValueError, match="guided decoding needs a tokenizer"):
        make_llm(skip_tokenizer_init=True).generate([7], guided(regex="a"))
    library.load.cache_clear()
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match=r"tokenmill\[guided\]"):
        make_llm(guided_decoding_backend="xgrammar")
