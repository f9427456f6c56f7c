"""The registry: its size, its tests and the pages that are made from it."""

import runpy
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from catalogue import CATALOGUE
from encoder_models import ENCODERS
from families import FAMILIES, VARIANTS
from tokenmill import _core
from tower_models import TOWERS

TYPES = [model_type for model_type, _, _ in _core.FAMILIES]


def test_no_type_has_two_rows():
    assert sorted(TYPES) == sorted(set(TYPES))


def test_at_least_90_of_transformers_causal_types_are_known():
    assert len(set(TYPES) & set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)) >= 90


def test_every_row_has_a_config_that_is_compared_with_transformers():
    configs = [*FAMILIES.values(), *VARIANTS.values(), *CATALOGUE.values(), *ENCODERS.values()]
    configs += TOWERS.values()
    configs += [config["text_config"] for config in configs if "text_config" in config]
    assert set(TYPES) - {config.get("model_type") for config in configs} == set()


def test_the_table_of_models_and_the_options_of_spec_files_are_current():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts/models.py")
    for page, text in script["pages"]().items():
        assert page.read_text() == text, "run scripts/models.py"
