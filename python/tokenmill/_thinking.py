"""`thinking_token_budget`, as a logits processor."""

import math
from typing import Any

from tokenmill._tokenizer import Tokenizer


class ThinkingBudget:
    """Writes </think> once the open <think> block holds `budget` tokens."""

    def __init__(self, tokenizer: Tokenizer, budget: int) -> None:
        self._budget = budget
        marks = [tokenizer.encode(tag, add_special_tokens=False) for tag in ("<think>", "</think>")]
        if any(len(mark) != 1 for mark in marks):
            raise ValueError("thinking_token_budget needs a model with <think> and </think> tokens")
        [self._open], [self._close] = marks

    def __call__(self, req_id: int, logits: Any, token_ids: list[list[int]], *unused: Any) -> None:
        backwards = token_ids[0][::-1]
        if self._open not in backwards:
            return
        spent = backwards.index(self._open)
        if spent >= self._budget and self._close not in backwards[:spent]:
            logits[...] = -math.inf
            logits[..., self._close] = 0
