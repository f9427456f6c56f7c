"""Compiles grammars for one model, on the thread that asks."""

import collections
import functools
import threading
import weakref
from collections.abc import Sequence

from tokenmill import _core
from tokenmill._guided import library, trial
from tokenmill._guided.grammars import Grammars, to_source
from tokenmill._tokenizer import Tokenizer

_KEPT = 32  # compiled grammars
_TRUSTED_LENGTH = 4096  # too short to nest deeply or to compile for long


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        own = tokenizer.eos_token_id
        ends = [*end_tokens, *([own] if own is not None and own < vocab_size else [])]
        self.end_tokens = list(dict.fromkeys(ends))  # what may follow a complete reply
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: int | None = None
        self._vocabulary_lock = threading.Lock()
        self._recent: collections.OrderedDict[str, _core.Grammar] = collections.OrderedDict()
        self._recent_lock = threading.Lock()

    def prepare(self) -> int:
        """Indexes the vocabulary, which the first grammar would otherwise wait for."""
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = library.new_vocabulary(self._tokens, self.end_tokens)
                free = weakref.finalize(self, library.load().llg_free_tokenizer, self._vocabulary)
                free.atexit = False  # Another thread may still be compiling.
            return self._vocabulary

    def compile(self, grammars: Grammars) -> _core.Grammar:
        source = to_source(grammars)
        with self._recent_lock:
            grammar = self._recent.get(source)
        grammar = grammar or self._compile(source)
        with self._recent_lock:
            self._recent[source] = grammar
            self._recent.move_to_end(source)
            if len(self._recent) > _KEPT:
                self._recent.popitem(last=False)
        return grammar

    def _compile(self, source: str) -> _core.Grammar:
        vocabulary = self.prepare()
        if len(source) > _TRUSTED_LENGTH:
            trial.check(source, self._tokens, self.end_tokens)
        return library.new_grammar(vocabulary, source)

    @functools.cached_property
    def _tokens(self) -> list[bytes]:
        if not self.end_tokens:
            raise ValueError("guided decoding needs a model with an end token")
        tokens = self._tokenizer._token_bytes[: self._vocab_size]
        tokens += [b""] * (self._vocab_size - len(tokens))
        for token in {*self._tokenizer._special_ids, *self.end_tokens}:
            if token < self._vocab_size:
                tokens[token] = library.SPECIAL + tokens[token]
        return tokens
