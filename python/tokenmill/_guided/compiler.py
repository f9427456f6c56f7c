"""Compiles grammars for one model, on the thread that asks."""

import collections
import functools
import threading
import weakref
from collections.abc import Sequence

from tokenmill import _core
from tokenmill._guided import library
from tokenmill._guided.grammars import Grammars, to_source
from tokenmill._guided.trial import Trials
from tokenmill._text.tokenizer import Tokenizer

_KEPT = 32  # compiled grammars


class Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._declared_ends = end_tokens
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: int | None = None
        self._trials: Trials | None = None
        self._vocabulary_lock = threading.Lock()
        self._recent: collections.OrderedDict[str, _core.Grammar] = collections.OrderedDict()
        self._recent_lock = threading.Lock()

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """What may follow a complete reply."""
        tokenizer, template = self._tokenizer, self._tokenizer.chat_template
        of_turns = tokenizer._end_tokens(
            template.get("default") if isinstance(template, dict) else template
        )
        ends = dict.fromkeys([*self._declared_ends, tokenizer.eos_token_id, *of_turns])
        return [token for token in ends if token is not None and token < self._vocab_size]

    def prepare(self) -> int:
        """Indexes the vocabulary, which the first grammar would otherwise wait for."""
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = library.new_vocabulary(self._tokens, self.end_tokens)
                free = weakref.finalize(self, library.load().llg_free_tokenizer, self._vocabulary)
                free.atexit = False  # Another thread may still be compiling.
                self._trials = Trials(self._tokens, self.end_tokens)
                weakref.finalize(self, self._trials.close)
            return self._vocabulary

    def close(self) -> None:
        """Ends the process in which grammars are tried."""
        if self._trials:
            self._trials.close()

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
        assert self._trials
        translated, places = self._trials.run(source)
        grammar = library.new_grammar(vocabulary, translated)
        if places:
            grammar.keep_unique(places, self._spellings)
        return grammar

    @functools.cached_property
    def _spellings(self) -> _core.Spellings:
        return _core.Spellings([b"" if one[:1] == library.SPECIAL else one for one in self._tokens])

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
