"""`thinking_token_budget` for a block whose tags are several tokens, and so are found in text."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenmill._text.detokenizer import Detokenizer, partial_match
from tokenmill._text.reasoning import MISTRAL, THINK, Thinking, choose_thinking
from tokenmill._text.tokenizer import Tokenizer

_PROMPT_END = 64  # tokens that are searched for an opening tag


def choose_block(tokenizer: Tokenizer, template: str | None) -> Thinking:
    """By the prompt's template, the model's own template, or its tokens."""
    if suggested := choose_thinking("auto", template or str(tokenizer.chat_template)):
        return suggested
    for block in (THINK, MISTRAL):
        if all(len(tokenizer.encode(tag, False)) == 1 for tag in block.tags):
            return block
    raise ValueError(
        "thinking_token_budget needs a model whose chat template or tokens mark reasoning, as "
        "<think> and </think> do"
    )


class TextBudget(NamedTuple):
    """Shared by requests. Each choice has a `BudgetLeft` of its own."""

    tokenizer: Tokenizer
    block: Thinking
    tokens: int
    may_end: Callable[[int, list[int]], bool] | None  # as `Extras.may_end_thinking`


class BudgetLeft:
    """One choice's logits processor. The budget is for all the blocks of a reply together."""

    def __init__(self, budget: TextBudget, choice: int, prompt: list[int]) -> None:
        self._budget = budget
        self._choice = choice
        self._detokenizer = Detokenizer(budget.tokenizer, skip_special_tokens=False)
        self._read = self._told = len(prompt)
        self._left = budget.tokens
        self._text = ""  # the end of the output, since the latest tag
        self._forced: list[int] = []
        self._has_closed = False
        end = budget.tokenizer.decode(prompt[-_PROMPT_END:]).rstrip()
        self._is_open = budget.block.has_begun or end.endswith(budget.block.open)

    def __call__(self, tokens: list[int], logits: Any) -> None:
        """`tokens` are the prompt and the output so far."""
        for token in tokens[self._read :]:
            self._take(token)
        self._read = len(tokens)
        if not self._forced and self._is_open and self._left <= 0 and self._may_end(tokens):
            block = self._budget.block
            begun = len(self._text) - partial_match(self._text, block.close)
            closing = block.close[begun:] + block.to_answer * self._has_closed
            self._forced = self._budget.tokenizer.encode(closing, add_special_tokens=False)
            self._has_closed = True
        if self._forced:
            logits[...] = float("-inf")
            logits[..., self._forced[0]] = 0

    def _take(self, token: int) -> None:
        block = self._budget.block
        del self._forced[:1]
        self._left -= self._is_open
        text = self._text + self._detokenizer.add(token)
        tag = block.close if self._is_open else block.open
        if tag in text:
            self._is_open, text = not self._is_open, text.partition(tag)[2]
        self._text = text[-max(len(block.open), len(block.close)) :]

    def _may_end(self, tokens: list[int]) -> bool:
        news, self._told = tokens[self._told :], len(tokens)
        return self._budget.may_end is None or self._budget.may_end(self._choice, news)
