"""The variables by which chat templates control reasoning. Each family has its own names."""

import functools
from typing import Literal, get_args

from tokenmill._text import template_probes as probes
from tokenmill._text.chat_template import variables_of
from tokenmill._text.reasoning import HARMONY, HARMONY_EFFORTS, choose_thinking

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORTS: tuple[str, ...] = get_args(Effort)
_THINKING = ("enable_thinking", "thinking")  # Qwen's and GLM's; DeepSeek's, Kimi's and Granite's
_KEEPS_REASONING = {
    "clear_thinking": False,  # GLM
    "drop_thinking": False,  # DeepSeek
    "keep_past_thinking": True,  # LFM
    "preserve_thinking": True,  # Qwen, Kimi
    "truncate_history_thinking": False,  # Nemotron
}


def for_thinking(template: str, is_on: bool | None) -> dict[str, bool]:
    """Empty if the template has no such switch."""
    return {} if is_on is None else dict.fromkeys(_thinking_switches(template), is_on)


@functools.lru_cache(maxsize=64)
def _thinking_switches(template: str) -> list[str]:
    show = functools.partial(probes.with_variables, template)
    return [name for name in _THINKING if show(**{name: True}) != show(**{name: False})]


def for_earlier_reasoning(template: str) -> dict[str, bool]:
    """Those that keep it after the user's next message, so that the prompt only ever grows."""
    known = variables_of(template)
    return {name: value for name, value in _KEEPS_REASONING.items() if name in known}


@functools.lru_cache(maxsize=64)
def nearest_effort(template: str, wanted: str) -> str:
    """Of those that the template takes. Some refuse all but two or three."""
    known = HARMONY_EFFORTS if choose_thinking(None, template) is HARMONY else _EFFORTS
    allowed = [one for one in known if one != "none" or wanted == "none"]
    allowed.sort(key=lambda one: abs(_EFFORTS.index(one) - _EFFORTS.index(wanted)))
    taken = (one for one in allowed if probes.with_variables(template, reasoning_effort=one))
    return next(taken, wanted)
