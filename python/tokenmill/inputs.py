"""The forms that a prompt can take."""

from collections.abc import Sequence
from typing import TypeAlias, TypedDict

__all__ = ["PromptInputs", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


PromptInputs: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt
