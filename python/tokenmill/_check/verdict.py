"""Whether a part of the model differs from transformers by more than rounding explains."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# A token is off if its error is this many times transformers' own.
MARGIN = 3


@dataclass
class Errors:
    """Of one part, for each of the last tokens: distances from the exact result, over its size."""

    name: str
    ours: Any
    rounding: Any  # transformers', in the same precision


@dataclass
class Verdict:
    name: str
    error: float  # the median: of the first stretch's tokens that are off, or else of all
    rounding: float
    differs_in: list[str]


def stretches(prompt_length: int, total: int, window: int) -> dict[str, range]:
    """The positions that take different paths, by name. One fault may show in only one."""
    cut = window if 0 < window < prompt_length else prompt_length
    named = {
        "the prompt" if cut == prompt_length else "the prompt within the window": range(cut),
        "the prompt beyond the window": range(cut, prompt_length),
        "decode": range(prompt_length, total),
    }
    return {name: positions for name, positions in named.items() if positions}


def judge(errors: Errors, paths: dict[str, range]) -> Verdict:
    """Rounding decides near-ties between experts, and a token that changes its expert is far off.

    So a stretch may have twice the share of such tokens that transformers has against itself, plus
    what chance adds.
    """
    usual = float(np.median(errors.rounding))
    is_off = ~(errors.ours <= MARGIN * np.maximum(errors.rounding, usual))  # also for NaN
    share = 2 * float(np.mean(errors.rounding > MARGIN * usual)) + 0.01
    first = max(positions.stop for positions in paths.values()) - len(is_off)
    differing = {}
    for name, positions in paths.items():
        rows = slice(max(positions.start - first, 0), max(positions.stop - first, 0))
        count = len(is_off[rows])
        allowed = min(share * count + 4 * math.sqrt(share * count), 0.75 * count)
        if is_off[rows].sum() > max(allowed, 1):
            differing[name] = float(np.median(errors.ours[rows][is_off[rows]]))
    error = next(iter(differing.values()), float(np.median(errors.ours)))
    return Verdict(errors.name, error, usual, list(differing))
