"""The model as each adapter's requests see it: with the adapter's vocabulary and tokenizer."""

import dataclasses
import hashlib
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenmill import _core, _log
from tokenmill._files import find_tokenizer_files
from tokenmill._guided.compiler import Compiler
from tokenmill._options.lora import adapter_ref
from tokenmill._requests.options import ModelFacts
from tokenmill._text.tokenizer import Tokenizer
from tokenmill._text.tokenizer_files import load_tokenizer
from tokenmill.errors import CheckpointError
from tokenmill.executor.request import LoRARequest

_Stamp = dict[Path, tuple[int, int, int]]  # of a tokenizer's files


class _Known(NamedTuple):
    path: bytes
    stamp: _Stamp
    facts: ModelFacts


class AdapterFacts:
    """Any thread may use it. Adapters whose tokenizer files are equal share one tokenizer."""

    def __init__(
        self, model: ModelFacts, folder: Path, engine: _core.Engine, end_tokens: Sequence[int]
    ) -> None:
        self._model = model
        self._folder = folder
        self._engine = engine
        self._end_tokens = end_tokens
        self._by_id: dict[int, _Known] = {}
        self._by_content: weakref.WeakValueDictionary[tuple[bytes, int], ModelFacts]
        self._by_content = weakref.WeakValueDictionary()
        self._loading = threading.Lock()

    def of(self, request: LoRARequest | None) -> ModelFacts:
        if request is None:
            return self._model
        path, vocab_size = self._engine.inspect_adapter(adapter_ref(request))
        folder = Path(os.fsdecode(path))
        known = self._by_id.get(request.lora_int_id)
        if known and (known.path, known.facts.vocab_size) != (path, vocab_size):
            known = None
        # As in the core, an id alone keeps what it had, and files that are gone are not missed.
        if known and not (request.lora_path and folder.is_dir()):
            return known.facts
        stamp = _stamp(folder) if path and self._model.tokenizer else {}
        if known and known.stamp == stamp:
            return known.facts
        content = b"".join(hashlib.sha256(file.read_bytes()).digest() for file in stamp)
        if not path and vocab_size == self._model.vocab_size:
            self.forget(request.lora_int_id)
            return self._model
        with self._loading:
            facts = self._by_content.get((content, vocab_size))
            facts = facts or self._make(request, folder if stamp else None, vocab_size)
            self._by_content[content, vocab_size] = facts
        self._by_id[request.lora_int_id] = _Known(path, stamp, facts)
        return facts

    def forget(self, lora_int_id: int) -> None:
        self._by_id.pop(lora_int_id, None)

    def close(self) -> None:
        """Ends the processes in which grammars are tried, the model's too."""
        with self._loading:
            for facts in (self._model, *self._by_content.values()):
                if facts.compiler:
                    facts.compiler.close()

    def _make(self, request: LoRARequest, folder: Path | None, vocab_size: int) -> ModelFacts:
        model = self._model
        own = folder and self._own_tokenizer(folder, vocab_size != model.vocab_size)
        if own is None and vocab_size == model.vocab_size:
            return model
        tokenizer = own or model.tokenizer
        if tokenizer and not own and vocab_size > len(tokenizer._token_bytes) >= model.vocab_size:
            _log.warning(
                f"adapter {request.lora_int_id} adds tokens and has no tokenizer, so they have no "
                "text; save the tokenizer in the adapter's folder"
            )
        ends = [token for token in self._end_tokens if token < vocab_size]
        return dataclasses.replace(
            model,
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            banned_sequences=[word for word in model.banned_sequences if max(word) < vocab_size],
            compiler=Compiler(tokenizer, vocab_size, ends) if tokenizer else None,
        )

    def _own_tokenizer(self, folder: Path, is_resized: bool) -> Tokenizer | None:
        """None if it is a copy of the model's, which trainers save beside every adapter."""
        model = self._model.need_tokenizer("an adapter's text")
        try:
            own = load_tokenizer(folder, None, self._folder)
        except CheckpointError as error:
            if is_resized:
                raise
            _log.warning(f"{error}; the adapter uses the model's")
            return None
        added = own._vocabulary.added.items()
        if not is_resized and all(model._id_of(text) == token for text, token in added):
            return None
        own.chat_template = own.chat_template or model.chat_template
        return own


def _stamp(folder: Path) -> _Stamp:
    found = {file: file.stat() for file in find_tokenizer_files(folder)}
    return {file: (one.st_ino, one.st_size, one.st_mtime_ns) for file, one in found.items()}
