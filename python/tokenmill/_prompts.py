"""The forms of a prompt, turned into token ids."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenmill._settings import refuse


def split_inputs(inputs: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether a list of them was given."""
    if hasattr(inputs, "tolist"):  # numpy, torch or pandas
        inputs = inputs.tolist()
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs], False
    items = list(inputs)
    if items and isinstance(items[0], numbers.Number):
        return [items], False
    return items, True


def read_prompt(prompt: Any) -> tuple[str | None, list[int] | None]:
    """A prompt's text and a copy of its ids; at least one is there."""
    if type(prompt) is list:
        return None, prompt.copy()
    if isinstance(prompt, str):
        return prompt, None
    if not isinstance(prompt, Mapping):
        return None, _token_ids(prompt)
    for key, value in prompt.items():
        if key in ("prompt", "prompt_token_ids") or value is None:
            continue
        if str(key).startswith(("multi_modal", "mm_", "query", "encoder")):
            refuse(f"the prompt's {key}")
        hint = "; use chat() for messages" if key in ("role", "content") else ""
        raise ValueError(f"a prompt dict has 'prompt' or 'prompt_token_ids', not {key!r}{hint}")
    text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if text is None and ids is None:
        raise ValueError("a prompt dict needs 'prompt' or 'prompt_token_ids'")
    return text, None if ids is None else _token_ids(ids)


def _token_ids(value: Any) -> list[int]:
    ids = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
        raise TypeError(
            f"a prompt is text, a list of token ids or a dict, not {type(value).__name__}"
        )
    return list(ids)


def per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    """An option that is either one for all prompts or a list with one for each."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries for {count} prompts")
    return value
