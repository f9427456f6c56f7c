"""An encoder's inputs as token ids: framed, and cut or refused if they are too long."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tokenmill._encoders.conventions import Conventions, Messages
from tokenmill._encoders.words import encoder_of
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.tokenizer import Tokenizer
from tokenmill._text.vocabulary import HuggingFaceVocabulary

Pair: TypeAlias = tuple[str, str]
Input: TypeAlias = str | Pair | list[int]

# Of a long text only a piece is tokenised. A cut changes the tokens near it, as many as a word has.
_MARGIN = 128
_CHARACTERS_PER_TOKEN = 8  # a first guess, which is raised until the piece is long enough
_A, _B = -1, -2  # stand for the texts of a pair


class InputTooLongError(ValueError):
    def __init__(self, tokens: int, limit: int, is_exact: bool) -> None:
        super().__init__(
            f"it has {'' if is_exact else 'at least '}{tokens} tokens, and the limit is {limit}: "
            "split it, or have it cut with truncate_prompt_tokens=-1 or auto_truncate"
        )


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int] | None = None
    instructed: bool = False  # They start with the call's instruction.


class _Piece(NamedTuple):
    ids: list[int]
    is_whole: bool = True
    text: str = ""


@dataclass
class Framer:
    """For the inputs of one call. Token ids need no tokenizer."""

    tokenizer: Tokenizer | None
    conventions: Conventions
    limit: int
    truncates: bool
    instruction: str = ""
    add_special_tokens: bool = True
    text_template: str | None = None  # a chat template that texts go through
    pair_template: str | None = None  # the same for pairs

    def __post_init__(self) -> None:
        if len(self.instruction) > (self.limit + _MARGIN) * _CHARACTERS_PER_TOKEN:
            raise ValueError(f"the instruction is too long for the limit of {self.limit} tokens")
        self._template_ends: dict[bool, tuple[list[int], list[int]]] = {}  # by "is a pair"

    def __call__(self, inputs: list[Input]) -> Iterable[Tokens]:
        """Tokenises them together. An input's fault is raised in its turn."""
        prepare = functools.cache(self._prepare)  # Pairs share their query.
        texts = [self._texts_of(one, prepare) for one in inputs]
        pieces = self._tokenise(itertools.chain.from_iterable(texts))
        for one, own in zip(inputs, texts, strict=True):
            parts = [pieces[text] for text in own]
            if isinstance(one, list):
                yield Tokens(self._fit_ids(one))
            elif isinstance(one, ChatPrompt):
                yield Tokens(self._fit_ids(self._tokenizer.encode(one, add_special_tokens=False)))
            elif self._template_of(one):
                yield Tokens(self._frame_by_template(parts))
            elif isinstance(one, str):
                before, after = self._framing
                yield Tokens(self._frame(before, parts[0], after), instructed=True)
            else:
                yield self._frame_pair(*parts)

    @functools.cached_property
    def instruction_length(self) -> int:
        """The leading tokens that a model may leave out of its pooling, [CLS] among them."""
        if not self.instruction:
            return 0
        own = self._tokenizer.encode(self._prepare(self.instruction, ""), add_special_tokens=False)
        return len(self._framing[0]) + len(own)

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self.tokenizer is not None
        return self.tokenizer

    @property
    def _framing(self) -> tuple[list[int], list[int]]:
        return self._tokenizer._framing if self.add_special_tokens else ([], [])

    def _template_of(self, one: Input) -> str | None:
        return self.text_template if isinstance(one, str) else self.pair_template

    def _prepare(self, instruction: str, text: str) -> str:
        return (instruction + text).lower() if self.conventions.lower_case else instruction + text

    def _texts_of(self, one: Input, prepare: Callable[[str, str], str]) -> list[str]:
        if isinstance(one, list | ChatPrompt):
            return []
        first, *rest = [one] if isinstance(one, str) else one
        instruction = "" if self._template_of(one) else self.instruction
        return [prepare(instruction, first), *(prepare("", text) for text in rest)]

    def _tokenise(self, texts: Iterable[str]) -> dict[str, _Piece]:
        """Each text once, and no more of it than shows that it is too long."""
        enough = self.limit + _MARGIN
        size = enough * _CHARACTERS_PER_TOKEN
        pieces: dict[str, _Piece] = {}
        pending = list(dict.fromkeys(texts))
        while pending:
            left = self.conventions.truncates_left
            parts = [text[-size:] if left else text[:size] for text in pending]
            encoded = encoder_of(self._tokenizer)(parts)
            for text, part, ids in zip(pending, parts, encoded, strict=True):
                if len(text) <= size or len(ids) > enough:
                    pieces[text] = _Piece(ids, len(text) <= size, part)
            pending, size = [text for text in pending if text not in pieces], 4 * size
        return pieces

    def _room(self, added: int, *pieces: _Piece) -> int | None:
        """What is left for the texts beside `added` tokens. None if they fit as they are."""
        length = added + sum(len(piece.ids) for piece in pieces)
        if length <= self.limit:
            return None
        if not self.truncates:
            cuts = sum(not piece.is_whole for piece in pieces)
            raise InputTooLongError(length - cuts * _MARGIN, self.limit, is_exact=not cuts)
        if (room := self.limit - added) < len(pieces):
            raise ValueError(f"{self.limit} tokens leave no room beside the model's own {added}")
        return room

    def _cut(self, ids: list[int], length: int | None) -> list[int]:
        if length is None or len(ids) <= length:
            return ids
        return ids[len(ids) - length :] if self.conventions.truncates_left else ids[:length]

    def _frame(self, before: list[int], piece: _Piece, after: list[int]) -> list[int]:
        return before + self._cut(piece.ids, self._room(len(before) + len(after), piece)) + after

    def _fit_ids(self, ids: list[int]) -> list[int]:
        """Nothing is added, and a cut spares the special tokens at their ends."""
        if len(ids) <= self.limit:
            return ids
        before, after = self.tokenizer._framing if self.tokenizer else ([], [])
        start = len(before) if ids[: len(before)] == before else 0
        end = len(ids) - len(after) if ids[len(ids) - len(after) :] == after else len(ids)
        return self._frame(ids[:start], _Piece(ids[start:end]), ids[end:])

    @functools.cached_property
    def _pair_layout(self) -> list[tuple[int, int]]:
        layout = _pair_layout(self._tokenizer)
        return [step for step in layout if self.add_special_tokens or step[0] in (_A, _B)]

    def _frame_pair(self, first: _Piece, second: _Piece) -> Tokens:
        texts = {_A: first.ids, _B: second.ids}
        if (room := self._room(len(self._pair_layout) - 2, first, second)) is not None:
            # transformers' "longest_first": the shorter keeps up to half, and the other the rest.
            short, long = sorted(texts, key=lambda text: len(texts[text]))
            texts[short] = self._cut(texts[short], room // 2)
            texts[long] = self._cut(texts[long], room - len(texts[short]))
        ids: list[int] = []
        types: list[int] = []
        for token, kind in self._pair_layout:
            ids += texts.get(token, [token])
            types += [kind] * (len(ids) - len(types))
        has_types = self.conventions.has_token_types and any(types)
        return Tokens(ids, types if has_types else None, instructed=True)

    def _frame_by_template(self, parts: list[_Piece]) -> list[int]:
        """The model answers after the template's closing words, so a cut spares them."""
        before, after = self._ends_of_template(is_pair=len(parts) == 2)
        ids = self._render([part.text for part in parts])
        if len(ids) <= self.limit:
            return ids
        is_cut_pair = self.truncates and len(parts) == 2
        if is_cut_pair and len(self._render([parts[0].text, ""])) >= self.limit:
            raise ValueError(f"the query leaves no room for a document in {self.limit} tokens")
        start = len(_shared_start(before, ids))
        body = _Piece(ids[start : len(ids) - len(after)], all(part.is_whole for part in parts))
        return self._frame(ids[:start], body, after)

    def _ends_of_template(self, is_pair: bool) -> tuple[list[int], list[int]]:
        if is_pair not in self._template_ends:
            a, b = (self._render([filler] * (1 + is_pair)) for filler in "ab")
            if a == b or (is_pair and a == self._render(["a", "b"])):
                roles = "the roles query and document" if is_pair else "the role user"
                raise ValueError(f"the chat template does not show messages with {roles}")
            self._template_ends[is_pair] = (
                _shared_start(a, b),
                _shared_start(a[::-1], b[::-1])[::-1],
            )
        return self._template_ends[is_pair]

    def _render(self, texts: list[str]) -> list[int]:
        form = self.conventions.messages or Messages(in_parts=False, variables={})
        roles = ["user"] if len(texts) == 1 else ["query", "document"]
        said = {"system": self.instruction} if self.instruction else {}
        messages: list[Mapping[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if form.in_parts else text}
            for role, text in (said | dict(zip(roles, texts, strict=True))).items()
        ]
        template = self.text_template if len(texts) == 1 else self.pair_template
        ids: list[int] = self._tokenizer.apply_chat_template(
            messages, chat_template=template, **form.variables
        )
        return ids


def _shared_start(a: list[int], b: list[int]) -> list[int]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))
    return [token for token, _ in pairs]


def _pair_layout(tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """Each token around a pair's texts, or `_A` or `_B` for a text, with its token type."""
    if not isinstance(vocabulary := tokenizer._vocabulary, HuggingFaceVocabulary):
        before, after = tokenizer._framing
        return [(token, 0) for token in (*before, _A, *after, *before, _B, *after)]
    import tokenizers

    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    probe.post_processor = vocabulary._backend.post_processor
    pair = probe.encode("a", "a")
    texts = {0: _A, 1: _B}
    steps = zip(pair.ids, pair.sequence_ids, pair.type_ids, strict=True)
    return [(texts.get(text, token), kind) for token, text, kind in steps]
