"""Keeps what a message says from being read as the tokens that structure a conversation.

Before the template runs, a mark is put inside each control token that a message spells. The
rendered text is shown without the marks, and only its unmarked control tokens are encoded as such.
"""

from __future__ import annotations

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill._text.chat_template import JsonObject
from tokenmill._text.long_text import encode_in_windows
from tokenmill._text.token_patterns import any_of, find_all, replace_all, starts_of
from tokenmill._text.vocabulary import Encoder, Vocabulary

# Digits pass unchanged through a template's filters, such as tojson and upper.
_MARK = f"9{secrets.randbelow(8**16):016o}"
_ALIAS = f"\x00{secrets.token_hex(8)}"  # never shown, so no message can spell it
_AUTHOR_ROLES = ("system", "developer")


class ChatPrompt(str):
    """A rendered conversation. `Tokenizer.encode` keeps its messages' text apart from the rest."""

    template: str
    pieces: list[str]  # the text, cut at the marks
    opens_reply: bool  # False if it ends inside a message
    media: Mapping[str, Sequence[Any]] | None = None  # by modality, in their placeholders' order

    @classmethod
    def of(cls, marked: str, template: str, opens_reply: bool) -> ChatPrompt:
        prompt = cls(without_marks(marked))
        prompt.template, prompt.opens_reply = template, opens_reply
        prompt.pieces = marked.split(_MARK)
        return prompt

    def with_pieces(self, pieces: list[str]) -> ChatPrompt:
        return ChatPrompt.of(_MARK.join(pieces), self.template, self.opens_reply)


class Marked(str):
    """A message's text whose control tokens have their marks already, except those it means."""


def without_marks(text: str) -> str:
    return text.replace(_MARK, "")


class ControlTokens:
    """The special tokens, and the added ones that are a template's markup.

    DeepSeek's turns and Qwen's tool results begin with tokens that are not flagged as special.
    """

    def __init__(self, vocabulary: Vocabulary, template: str, unknown: int | None) -> None:
        self._vocabulary = vocabulary
        tokens = {
            text: token
            for text, token in vocabulary.added.items()
            if token in vocabulary.special_ids
            or re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", text)
            or (re.fullmatch(r"[<\[].+[>\]]", text) and text in template)
        }
        self._ids = set(tokens.values()) - {unknown}  # Plain text may well give the unknown token.
        self._tokens = tokens
        self._unmarked = any_of(tokens, not_before=_MARK)
        self._in_input = starts_of(tokens)
        # A reply holds the model's own tags, and it may repeat what a user has spelled.
        special = [text for text, token in tokens.items() if token in vocabulary.special_ids]
        self._in_reply = starts_of([text for text in special if "think" not in text.lower()])

    def mark(self, value: Any) -> Any:
        """A copy of text, or of nested lists and dicts, whose control tokens are marked."""
        return _mark_all(value, self._in_input)

    def mark_messages(self, messages: Sequence[Mapping[str, Any]], continued: bool) -> list[Any]:
        """System messages, and a reply that is to be continued, are the application's own."""
        own = len(messages) - 1 if continued and messages[-1]["role"] == "assistant" else None
        return [
            message
            if index == own or message["role"] in _AUTHOR_ROLES
            else _mark_all(
                message, self._in_reply if message["role"] == "assistant" else self._in_input
            )
            for index, message in enumerate(messages)
        ]

    def encode(self, prompt: ChatPrompt) -> list[int]:
        marked = _MARK.join(prompt.pieces)
        meant = self._found_in(marked)
        if len(prompt.pieces) == 1 or meant == self._found_in(prompt):
            ids = encode_in_windows(self._vocabulary.encode, prompt)
            # A normaliser can turn look-alike characters into a control token.
            if sum(1 for token in ids if token in self._ids) <= len(meant):
                return ids
        aliased = replace_all(self._unmarked, marked, self._alias)
        ids = []
        for token in encode_in_windows(self._encode_aliased, without_marks(aliased)):
            if token in self._ids:  # The vocabulary's own merges can build one.
                ids += self._spelled_out(token)
            else:
                ids.append(~token if token < 0 else token)
        return ids

    def _found_in(self, text: str) -> list[int]:
        return [self._tokens[found[0]] for found in find_all(self._unmarked, text)]

    def _alias(self, text: str) -> str:
        return f"{_ALIAS}{self._tokens[text]};"

    @functools.cached_property
    def _encode_aliased(self) -> Encoder:
        aliases = {self._alias(text): token for text, token in self._tokens.items()}
        return self._vocabulary.encoder_with(aliases)

    @functools.cached_property
    def _spellings(self) -> tuple[list[bytes], dict[int, int]]:
        """Each token's bytes, and the plain token for each byte."""
        spellings = self._vocabulary.token_bytes()
        plain = ((data, token) for token, data in enumerate(spellings) if token not in self._ids)
        return spellings, {data[0]: token for data, token in plain if len(data) == 1}

    def _spelled_out(self, token: int) -> list[int]:
        spellings, by_byte = self._spellings
        try:
            return [by_byte[byte] for byte in spellings[token]]
        except KeyError:
            text = spellings[token].decode()
            raise ValueError(
                f"a message holds {text}, which this model cannot read as text"
            ) from None


def _mark_all(value: Any, starts: re.Pattern[str]) -> Any:
    try:
        return _mark(value, starts)
    except RecursionError:
        raise ValueError("the conversation is nested too deeply") from None


def _mark(value: Any, starts: re.Pattern[str]) -> Any:
    if isinstance(value, Marked):
        return value
    if isinstance(value, str):
        return replace_all(starts, value, lambda first: first + _MARK)
    if isinstance(value, list | tuple):
        return [_mark(item, starts) for item in value]
    if isinstance(value, Mapping):
        marked = {_mark(key, starts): _mark(item, starts) for key, item in value.items()}
        return JsonObject(marked) if isinstance(value, JsonObject) else marked
    return value
