"""How one chat request's reply is laid out: the tokens, the parser and the grammar for it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenmill._guided.grammars import Grammars
from tokenmill._server.replies import harmony
from tokenmill._server.replies.calls import Calls
from tokenmill._server.replies.grammar import reply_grammar
from tokenmill._server.replies.parser import Parser, ReplyParser
from tokenmill._text import reasoning
from tokenmill._text.reasoning import Thinking
from tokenmill._text.tokenizer import Tokenizer
from tokenmill._text.tool_formats import HARMONY_CALLS


class Layout(NamedTuple):
    new_parser: Callable[[], Parser] | None  # None if the reply is all content
    grammar: Callable[[Grammars | None], Grammars | None]  # given that of the answer
    shown: frozenset[int]  # the special tokens that the parser must see
    signed: frozenset[int] = frozenset()  # as in `Detokenizer`
    starts_thinking: bool = False


def reply_layout(
    tokenizer: Tokenizer,
    usual: Thinking | None,
    calls: Calls | None,
    prompt: str,
    continued: str | None = None,
) -> Layout:
    """`continued` is the text of the message that the reply goes on with."""
    if usual is reasoning.HARMONY or (calls and calls.format is HARMONY_CALLS):
        return _harmony(tokenizer, calls, is_in_answer=continued is not None)
    if continued is None:
        thinking = usual and reasoning.thinking_after(prompt, usual)
    else:
        thinking = usual and reasoning.thinking_within(continued, usual)
    tags = [*(calls.format.tags if calls else ()), *(thinking.tags if thinking else ())]
    special = _special_tokens(tokenizer, tags)
    return Layout(
        functools.partial(ReplyParser, thinking, calls) if thinking or calls else None,
        lambda answer: reply_grammar(answer, calls, thinking, special),
        frozenset(special.values()),
        starts_thinking=bool(thinking and thinking.has_begun),
    )


def _harmony(tokenizer: Tokenizer, calls: Calls | None, is_in_answer: bool) -> Layout:
    special = _special_tokens(tokenizer, harmony.TAGS)
    if lacking := [tag for tag in harmony.TAGS if tag not in special]:
        raise ValueError(f"gpt-oss's format needs a tokenizer with the special token {lacking[0]}")
    tokens = frozenset(special.values())
    return Layout(
        functools.partial(harmony.HarmonyParser, calls, is_in_answer),
        lambda answer: harmony.harmony_grammar(answer, calls, special, is_in_answer),
        tokens,
        tokens,
    )


def _special_tokens(tokenizer: Tokenizer, tags: Sequence[str]) -> dict[str, int]:
    return {tag: token for tag in tags if (token := tokenizer._special_id_of(tag)) is not None}
