"""A body's settings as the engine's, with OpenAI's meanings."""

import re
from typing import Any

import numpy as np

from tokenmill._guided import grammars
from tokenmill._options.settings import INT32_MAX
from tokenmill._requests.options import ModelFacts
from tokenmill._server.bodies import SAMPLING_FIELDS, GenerationBody, ResponseFormat
from tokenmill._server.errors import invalid
from tokenmill.sampling_params import GuidedDecodingParams, SamplingParams

_GUIDED = ("json", "regex", "choice", "grammar")
_SPECIAL = re.compile(r"[][\\.^$|?*+(){}]")


class _ServedParams(SamplingParams):
    def _allows_equal_choices(self) -> bool:
        return True


def sampling_params(body: GenerationBody, model: ModelFacts, **others: Any) -> SamplingParams:
    settings = {name: getattr(body, name) for name in SAMPLING_FIELDS}
    if not body.use_beam_search:  # Some clients always send transformers' defaults.
        for name, usual in (("length_penalty", 1), ("early_stopping", False)):
            settings[name] = None if settings[name] == usual else settings[name]
    if settings["temperature"] is None and not body.use_beam_search:
        settings["temperature"] = model.sampling_defaults.get("temperature", 1.0)
    if settings["top_k"] == -1:
        settings["top_k"] = 0
    return _ServedParams(
        **settings,
        prompt_ignore_length=INT32_MAX,
        embedding_bias=_bias(body.logit_bias, model.vocab_size) if body.logit_bias else None,
        **others,
    )


def _bias(by_token: dict[str, Any], vocab_size: int) -> Any:
    bias = np.zeros(vocab_size, np.float32)
    for key, value in by_token.items():
        if not (key.isdecimal() and len(key) < 12 and int(key) < vocab_size):
            raise invalid("logit_bias", f"has {key[:20]!r}: ids go from 0 to {vocab_size - 1}")
        if type(value) not in (int, float) or not -100 <= value <= 100:
            raise invalid(f"logit_bias.{key}", "must be a number from -100 to 100")
        bias[int(key)] = value
    return bias


def answer_grammar(body: GenerationBody) -> grammars.Grammars | None:
    """From the one field that guides the answer: OpenAI's, vLLM's, or one of vLLM's older ones."""
    guides = {"response_format": _format_guide(body.response_format)}
    kinds = {f"guided_{kind}": getattr(body, f"guided_{kind}") for kind in _GUIDED}
    if structured := body.structured_outputs:
        given = structured.model_dump(by_alias=True, exclude_defaults=True)
        kinds |= {f"structured_outputs.{kind}": value for kind, value in given.items()}
    for name, value in kinds.items():
        if value is not None:
            kind = name.removeprefix("guided_").removeprefix("structured_outputs.")
            guides[name] = {"regex": _any_of(value)} if kind == "choice" else {kind: value}
    first, *others = [name for name, guide in guides.items() if guide] or ["response_format"]
    if others:
        raise invalid(others[0], f"does not go with {first}: a reply follows one guide")
    return grammars.from_params(GuidedDecodingParams(**guides[first]))


def _any_of(choices: list[str]) -> str:
    """A pattern for exactly these texts."""
    grammars.check_size("|".join(choices))
    return "|".join(_SPECIAL.sub(lambda found: f"\\x{ord(found[0]):02x}", one) for one in choices)


def _format_guide(wanted: ResponseFormat | None) -> dict[str, Any]:
    """The arguments of `GuidedDecodingParams`; none for plain text."""
    if wanted is None:
        return {}
    fields = {
        "json_schema": wanted.json_schema and wanted.json_schema.schema_,
        "schema": wanted.schema_,
        "regex": wanted.regex,
        "ebnf": wanted.ebnf,
    }
    tag = {name: getattr(wanted, name) for name in ("format", "structures", "triggers")}
    is_tagged = wanted.type == "structural_tag"
    needed = "schema" if wanted.type == "json" else wanted.type
    for name, value in (fields if is_tagged else fields | tag).items():
        if (value is None) == (name == needed):
            problem = "is required with" if value is None else "does not go with"
            raise invalid(f"response_format.{name}", f"{problem} type {wanted.type!r}")
    guide = {
        "json": fields[needed] if needed.endswith("schema") else None,
        "regex": wanted.regex,
        "grammar": wanted.ebnf,
        "structural_tag": tag if is_tagged else None,
        "json_object": wanted.type == "json_object" or None,
    }
    return {kind: value for kind, value in guide.items() if value is not None}
