"""What a model's files say about its inputs and scores, as sentence-transformers reads them.

The core reads the rest: modules.json, with its pooling, dense layers and normalising.
"""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill._encoders.scores import ACTIVATIONS, SIMILARITIES
from tokenmill._files import read_model_json
from tokenmill.errors import CheckpointError

_KINDS = {bool: "true or false", str: "text", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class Messages:
    """How the model takes its inputs through its chat template."""

    in_parts: bool  # A message's content is a list of typed parts.
    variables: Mapping[str, Any]


@dataclass(frozen=True)
class Conventions:
    instructions: Mapping[str, str]  # sentence-transformers' prompts, by name
    default_instruction: str
    max_length: int | None  # tokens
    truncates_left: bool
    lower_case: bool
    has_token_types: bool
    messages: Messages | None
    dimensions: int | None
    similarity: str
    score_activation: str  # of a single logit
    problem_type: str | None  # of a classifier, as in transformers


class _Section:
    """A JSON object whose faults name their file and key. Null is a key's default."""

    def __init__(self, path: Path, values: Mapping[str, Any] | None = None) -> None:
        self.path = path
        self.values = read_model_json(path) if values is None else values

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise self.fault(key, _KINDS[kind])
        return value

    def section(self, key: str) -> _Section:
        return _Section(self.path, self.get(key, dict, {}))

    def count(self, key: str) -> int | None:
        """transformers writes 1e30 for no limit."""
        if (value := self.values.get(key)) is None:
            return None
        if type(value) not in (int, float) or not value >= 1 or (value < 2**31 and value % 1):
            raise self.fault(key, "a whole number above 0")
        return int(value) if value < 2**31 else None

    def choice(self, key: str, names: Collection[str]) -> str | None:
        name: str | None = self.get(key, str)
        if name is not None and name not in names:
            raise self.fault(key, f"one of {', '.join(names)}" if names else "null")
        return name

    def fault(self, key: str, wanted: str) -> CheckpointError:
        found = reprlib.repr(self.values[key])
        return CheckpointError(f"{self.path}: {key} must be {wanted}, not {found}")


def read_conventions(folder: Path, model_config: Mapping[str, Any]) -> Conventions:
    """`model_config` is config.json with the user's changes."""
    config = _Section(folder / "config.json", model_config)
    model = _Section(folder / "config_sentence_transformers.json")
    tokenizer = _Section(folder / "tokenizer_config.json")
    # Early releases named this file after the family, as in sentence_roberta_config.json.
    files = [*folder.glob("sentence_bert_config.json"), *folder.glob("sentence_*_config.json")]
    transformer = _Section(files[0]) if files else _Section(folder, {})
    processing = transformer.section("processing_kwargs")
    for name in ("config_args", "config_kwargs"):
        changes = transformer.section(name)
        for key, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
            if changes.get(key, bool, causal) != causal:
                raise changes.fault(key, f"{str(causal).lower()}, since decoders are causal here")

    prompts = model.section("prompts")
    instructions = {name: prompts.get(name, str, "") for name in prompts.values}
    default_name = model.choice("default_prompt_name", instructions)
    lengths = [
        processing.section("text").count("max_length"),
        transformer.section("processor_kwargs").count("model_max_length"),
        transformer.section("tokenizer_args").count("model_max_length"),
        transformer.count("max_seq_length"),
        tokenizer.count("model_max_length"),
    ]
    messages = None
    if "message" in (modalities := transformer.section("modality_config")).values:
        in_parts = modalities.section("message").get("format", str) == "structured"
        messages = Messages(in_parts, processing.get("chat_template", dict, {}))
    inputs = tokenizer.get("model_input_names", list)
    return Conventions(
        instructions=instructions,
        default_instruction="" if default_name is None else instructions[default_name],
        max_length=next(filter(None, lengths), None),
        truncates_left=tokenizer.choice("truncation_side", ("left", "right")) == "left",
        lower_case=transformer.get("do_lower_case", bool, False),
        has_token_types=inputs is None or "token_type_ids" in inputs,
        messages=messages,
        dimensions=model.count("truncate_dim"),
        similarity=model.choice("similarity_fn_name", SIMILARITIES) or "cosine",
        score_activation=_score_activation(model, config),
        problem_type=config.get("problem_type", str),
    )


def _score_activation(model: _Section, config: _Section) -> str:
    """Each release has saved it in another place, as the path of a class of torch."""
    places = [
        (model, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    for section, key in places:
        if path := section.get(key, str):
            name: str = path.rpartition(".")[2]
            if not path.startswith("torch.") or name not in ACTIVATIONS:
                raise section.fault(key, f"torch's {', '.join(ACTIVATIONS)}")
            return name
    return "Sigmoid"
