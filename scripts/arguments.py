"""Rewrites docs/arguments.md from the installed tokenmill: `python scripts/arguments.py`."""

import dataclasses
import enum
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill import _core, llmapi
from tokenmill._options.settings import INT32_MAX, Use, fields_of
from tokenmill.llmapi import llm_args

PAGE = Path(__file__).parents[1] / "docs/arguments.md"
SECTIONS: dict[str, list[type]] = {
    "LLM": [llmapi.LlmArgs],
    "SamplingParams": [llmapi.SamplingParams, llmapi.GuidedDecodingParams],
    "KV cache": [
        llmapi.KvCacheConfig,
        llmapi.KvCacheRetentionConfig,
        llm_args.TokenRangeRetentionConfig,
    ],
    "Scheduler and graphs": [llmapi.SchedulerConfig, llmapi.CudaGraphConfig],
    "LoRA": [llmapi.LoraConfig, llmapi.PeftCacheConfig],
    "Training": [llmapi.SleepConfig, llmapi.RayPlacementConfig],
    "Speculative decoding": [
        llm_args.DecodingBaseConfig,
        *llm_args.DecodingBaseConfig.__subclasses__(),
    ],
}
CLASSES = [kind for kinds in SECTIONS.values() for kind in kinds]


def fields(kind: type, mark: str | None) -> list[dataclasses.Field[Any]]:
    """Those that the class adds: "no_effect", "not_built", or with None those that work."""
    return [
        field
        for field in dataclasses.fields(kind)
        if field.name in kind.__annotations__
        and mark == next((one for one in ("no_effect", "not_built") if one in field.metadata), None)
    ]


def type_name(kind: Any) -> str:
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(type_name(part) for part in parts if part is not type(None))
    if origin is typing.Literal or isinstance(origin, enum.EnumMeta):
        return ", ".join(f"`{name}`" for name in parts or [member.value for member in kind])
    return f"list[{type_name(parts[0])}]" if origin is list else origin.__name__


def default(field: dataclasses.Field[Any]) -> str:
    value, about = getattr(field.default, "value", field.default), field.metadata
    if value is dataclasses.MISSING:
        made = field.default_factory
        return "required" if made is dataclasses.MISSING else f"`{made.__name__}()`"
    is_unset = value is None or value == about.get("unset") == 0
    if is_unset and "path" in about and Use.FILTER not in about["use"]:
        value = _core.ROWS[".".join(about["path"])][2]
    return "" if value in (None, "none") else f"`{value}`"


def limits(field: dataclasses.Field[Any]) -> str:
    least, most, *above = field.metadata.get("range") or (-1, INT32_MAX)
    top = f"{most}]" if most < 2**28 else "∞)"
    return "" if least < 0 else f"{'(' if any(above) else '['}{least}, {top}"


def lines() -> Iterator[str]:
    for title, kinds in SECTIONS.items():
        yield f"## {title}\n\n| Name | Type | Range | Default | Meaning |\n|---|---|---|---|---|"
        for kind in kinds:
            if kind.__name__ not in ("LlmArgs", title):
                yield f"| **`{kind.__name__}`** | | | | {kind.__doc__} |"
            for field in fields(kind, None):
                unset, meaning = field.metadata.get("unset"), field.metadata["meaning"]
                meaning += (
                    "" if unset is None or f"{unset} is" in meaning else f". {unset} is unset"
                )
                cells = type_name(fields_of(kind)[field.name][1]), limits(field), default(field)
                yield f"| `{field.name}` | {' | '.join(cells)} | {meaning} |"
        yield ""
    for mark in ("no_effect", "not_built"):
        yield f"## {mark.replace('_', ' ').capitalize()}\n"
        for kind in CLASSES:
            names = [f"`{one.name}` ({one.metadata['meaning']})" for one in fields(kind, mark)]
            if names:
                yield f"- `{kind.__name__}`: {', '.join(names).replace(' ()', '')}"
        yield ""


def page() -> str:
    """What stands before the first section is kept."""
    return PAGE.read_text().split("## ")[0] + re.sub(" +", " ", "\n".join(lines()))


if __name__ == "__main__":
    PAGE.write_text(page())
