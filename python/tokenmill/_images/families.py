"""Which processor a checkpoint has, and with what settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill._files import read_model_json
from tokenmill._images.gemma4 import Gemma4
from tokenmill._images.layout import Placeholder
from tokenmill._images.processor import Processor, Source
from tokenmill._images.qwen import Qwen2, Qwen3
from tokenmill._images.radio import RadioWhole, radio_processor
from tokenmill._images.squares import Gemma3, Llava, SmolVlm

_PROCESSORS: dict[str, type[Processor]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "llava": Llava,
    "nemotron_h_omni": RadioWhole,
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlm),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Qwen2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3),
}


def read_source(folder: Path, tower: Mapping[str, int]) -> Source:
    """transformers 5 nests the settings in one file, and earlier versions wrote one for each."""
    nested = read_model_json(folder / "processor_config.json")
    image = nested.get("image_processor") or read_model_json(folder / "preprocessor_config.json")
    if not image:
        raise ValueError(
            "the model lacks preprocessor_config.json, which says how to scale images: copy it "
            "from its base model"
        )
    video = nested.get("video_processor")
    video = video or read_model_json(folder / "video_preprocessor_config.json")
    return Source(read_model_json(folder / "config.json"), image, video, tower)


def make_processor(source: Source, adjusted: Mapping[str, Any]) -> Processor:
    family = _family(source.config)
    return (radio_processor(source) if family is RadioWhole else family)(source, adjusted)


def placeholders_of(config: Mapping[str, Any]) -> dict[str, Placeholder]:
    family = _family(config)
    return family.placeholders_of(family.ids_in(config))


def _family(config: Mapping[str, Any]) -> type[Processor]:
    if str(kind := config.get("model_type")).startswith("NemotronH_"):  # as NVIDIA publishes it
        kind = "nemotron_h_omni"
    if kind not in _PROCESSORS:
        raise ValueError(f"images are not built for the model type {kind!r}")
    return _PROCESSORS[kind]
