"""Tokenising through a cache of words, which takes a fraction of the library's CPU time."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, cast

from tokenmill import _core
from tokenmill._text.tokenizer import Tokenizer
from tokenmill._text.vocabulary import HuggingFaceVocabulary

EncodeAll: TypeAlias = Callable[[list[str]], list[list[int]]]  # without special tokens

_MOST_BYTES = 2**25
_BYTES_PER_WORD, _BYTES_PER_CHARACTER = 160, 16  # roughly, with its ids
_CACHES: weakref.WeakKeyDictionary[Tokenizer, _Words | None] = weakref.WeakKeyDictionary()


def encoder_of(tokenizer: Tokenizer) -> EncodeAll:
    """It gives the tokenizer's own ids."""
    encode = functools.partial(tokenizer._encode_all, add_special_tokens=False)
    if tokenizer not in _CACHES:
        _CACHES[tokenizer] = _Words() if _splits_at_spaces(tokenizer) else None
    words = _CACHES[tokenizer]
    return functools.partial(words.encode_all, encode) if words else encode


def _splits_at_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a word's tokens depend on nothing beyond the spaces around it: BERT and XLM-R."""
    from tokenizers import normalizers, pre_tokenizers

    vocabulary = tokenizer._vocabulary
    if not isinstance(vocabulary, HuggingFaceVocabulary):
        return False
    if any(text.split() != [text] for text in vocabulary.added):
        return False
    normalizer, splitter = vocabulary._backend.normalizer, vocabulary._backend.pre_tokenizer
    if not isinstance(normalizer, normalizers.BertNormalizer | normalizers.Precompiled | None):
        return False
    steps: list[Any] = list(splitter) if isinstance(splitter, pre_tokenizers.Sequence) else []
    is_xlm_roberta = (
        list(map(type, steps)) == [pre_tokenizers.WhitespaceSplit, pre_tokenizers.Metaspace]
        and steps[1].prepend_scheme == "always"
    )
    return is_xlm_roberta or isinstance(splitter, pre_tokenizers.BertPreTokenizer)


class _Words:
    """Any thread may use it: a full cache is replaced, and never emptied under a reader."""

    def __init__(self) -> None:
        self._known = _core.WordCache()
        self._bytes = 0

    def encode_all(self, encode: EncodeAll, texts: list[str]) -> list[list[int]]:
        if self._bytes > _MOST_BYTES:
            self._known, self._bytes = _core.WordCache(), 0
        known = self._known
        unknown: set[str] = set()
        rows = known.look_up(texts, unknown)
        if new := list(unknown):
            in_place = [word[1:] if word.startswith(" ") else f" {word}" for word in new]
            known.add(new, encode(in_place))
            self._bytes += _BYTES_PER_WORD * len(new) + _BYTES_PER_CHARACTER * sum(map(len, new))
            rows = known.look_up(texts, unknown)
        return cast("list[list[int]]", rows)
