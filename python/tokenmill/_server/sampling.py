"""A body's settings as the engine's, with OpenAI's meanings."""

from typing import Any

import numpy as np

from tokenmill._guided import grammars
from tokenmill._options.settings import INT32_MAX
from tokenmill._requests.options import ModelFacts
from tokenmill._server.bodies import SAMPLING_FIELDS, GenerationBody, ResponseFormat
from tokenmill._server.errors import invalid
from tokenmill.sampling_params import GuidedDecodingParams, SamplingParams


class _ServedParams(SamplingParams):
    def _allows_equal_choices(self) -> bool:
        return True


def sampling_params(body: GenerationBody, model: ModelFacts, **others: Any) -> SamplingParams:
    settings = {name: getattr(body, name) for name in SAMPLING_FIELDS}
    if settings["temperature"] is None:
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


def format_grammar(wanted: ResponseFormat | None) -> grammars.Grammars | None:
    if wanted is None:
        return None
    fields = {
        "json_schema": wanted.json_schema and wanted.json_schema.schema_,
        "schema": wanted.schema_,
        "regex": wanted.regex,
        "ebnf": wanted.ebnf,
    }
    needed = "schema" if wanted.type == "json" else wanted.type
    for name, value in fields.items():
        if (value is None) == (name == needed):
            problem = "is required with" if value is None else "does not go with"
            raise invalid(f"response_format.{name}", f"{problem} type {wanted.type!r}")
    guide = GuidedDecodingParams(
        json=fields[needed] if needed.endswith("schema") else None,
        regex=wanted.regex,
        grammar=wanted.ebnf,
        json_object=wanted.type == "json_object",
    )
    return grammars.from_params(guide)
