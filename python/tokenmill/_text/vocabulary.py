"""Text to token ids and back, through the library of each tokenizer format."""

from __future__ import annotations

import abc
import base64
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenmill._text.token_bytes import byte_level_name, token_bytes
from tokenmill._text.token_patterns import any_of

Encoder = Callable[[str], list[int]]
_BRIEF = 1024  # characters or tokens, which take under a millisecond and so may hold the GIL


class Vocabulary(abc.ABC):
    """Encoding adds no tokens around a text."""

    added: dict[str, int]  # tokens that are looked for in a text before the rest is split
    special_ids: set[int]
    base_size: int  # without the tokens that were added to the trained vocabulary

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    @abc.abstractmethod
    def encoder_with(self, aliases: Mapping[str, int]) -> Encoder:
        """An encoder that knows some added tokens only by their aliases, and gives ~id for them."""

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str: ...

    @abc.abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abc.abstractmethod
    def has(self, token: int) -> bool: ...

    @abc.abstractmethod
    def token_bytes(self) -> list[bytes]:
        """By id. An unused id has none."""

    @abc.abstractmethod
    def names(self) -> dict[str, int]:
        """Every token as the vocabulary writes it, such as "Ġred" or "▁red"."""


class HuggingFaceVocabulary(Vocabulary):
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._entries = backend.get_added_tokens_decoder()
        self.added = {entry.content: token for token, entry in self._entries.items()}
        self.special_ids = {token for token, entry in self._entries.items() if entry.special}
        self.base_size = backend.get_vocab_size(with_added_tokens=False)

    def encode(self, text: str) -> list[int]:
        return _encode(self._backend, text)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encoder_with(self, aliases: Mapping[str, int]) -> Encoder:
        import tokenizers

        twin = tokenizers.Tokenizer(self._backend.model)  # It shares the model's tables.
        twin.normalizer, twin.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        entries = dict(self._entries)
        for alias, token in aliases.items():
            strips = {"lstrip": entries[token].lstrip, "rstrip": entries[token].rstrip}
            entries[~token] = tokenizers.AddedToken(alias, normalized=False, **strips)
            del entries[token]
        twin.add_tokens(list(entries.values()))
        meant = {twin.token_to_id(entry.content): token for token, entry in entries.items()}
        return lambda text: [meant.get(token, token) for token in _encode(twin, text)]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        if len(tokens) <= _BRIEF:
            return str(self._backend.decode(tokens, skip_special_tokens))
        return str(self._backend.decode_batch([tokens], skip_special_tokens)[0])

    def id_of(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def has(self, token: int) -> bool:
        return self._backend.id_to_token(token) is not None

    def token_bytes(self) -> list[bytes]:
        return token_bytes(self._backend)

    def names(self) -> dict[str, int]:
        return dict(self._backend.get_vocab(with_added_tokens=True))


def _encode(backend: Any, text: str) -> list[int]:
    """Only the library's batch calls release the GIL, and they start its thread pool."""
    if len(text) <= _BRIEF:
        encoding = backend.encode(text, add_special_tokens=False)
    else:
        [encoding] = backend.encode_batch_fast([text], add_special_tokens=False)
    ids: list[int] = encoding.ids
    return ids


class _PlainTextVocabulary(Vocabulary):
    """For a library that encodes plain text alone, and knows nothing of added tokens."""

    def __init__(self, spellings: list[bytes], added: dict[str, int], special: set[int]) -> None:
        self.added, self.special_ids = added, special
        self.base_size = len(spellings)
        by_id = dict(enumerate(spellings)) | {token: text.encode() for text, token in added.items()}
        self._spellings = [by_id.get(token, b"") for token in range(max(by_id) + 1)]

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return self.encoder_with({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    @abc.abstractmethod
    def _encode_plain(self, text: str, is_first: bool) -> list[int]: ...

    def encode(self, text: str) -> list[int]:
        return self._encoder(text)

    def encoder_with(self, aliases: Mapping[str, int]) -> Encoder:
        hidden = set(aliases.values())
        known = {text: token for text, token in self.added.items() if token not in hidden}
        known |= {alias: ~token for alias, token in aliases.items()}
        pattern = any_of(known)

        def encode(text: str) -> list[int]:
            first, *rest = pattern.split(text)
            ids = self._encode_plain(first, is_first=True)
            for added, plain in zip(rest[::2], rest[1::2], strict=True):
                ids += [known[added], *self._encode_plain(plain, is_first=False)]
            return ids

        return encode

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        shown = [self._spellings[one] for one in tokens if self.has(one) and one not in skipped]
        return b"".join(shown).decode(errors="replace")

    def id_of(self, token: str) -> int | None:
        return self.added.get(token)

    def has(self, token: int) -> bool:
        return 0 <= token < len(self._spellings)

    def token_bytes(self) -> list[bytes]:
        return self._spellings


class SentencePieceVocabulary(_PlainTextVocabulary):
    """SentencePiece puts a space before a text. Under `legacy`, after added tokens too."""

    # normalizer_spec { add_dummy_prefix: false }. Appended to a protobuf, it overrides that field.
    _NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"

    def __init__(
        self,
        model: bytes,
        declared: Sequence[tuple[Any, int | None]],
        *,
        prefix: bool,
        legacy: bool,
    ) -> None:
        """`declared` has the `AddedToken`s of the configs, with their ids where stated."""
        import sentencepiece

        own, bare = (sentencepiece.SentencePieceProcessor() for _ in range(2))
        own.load_from_serialized_proto(model)
        bare.load_from_serialized_proto(model + self._NO_DUMMY_PREFIX)
        self.processor = own
        self._first = own if prefix else bare
        self._later = self._first if legacy else bare
        self._adds_space = self._first.encode("a") != bare.encode("a")

        pieces = own.id_to_piece(list(range(len(own))))
        ids = {piece: token for token, piece in enumerate(pieces)}
        special = {
            token for token in ids.values() if own.is_control(token) or own.is_unknown(token)
        }
        added = {pieces[token]: token for token in special}
        end = len(pieces)
        for entry, stated in declared:
            token = added[entry.content] = ids.setdefault(entry.content, stated or end)
            end = max(end, token + 1)
            if entry.special:
                special.add(token)
        spellings = [
            bytes.fromhex(piece[3:5]) if own.is_byte(token) else piece.replace("▁", " ").encode()
            for token, piece in enumerate(pieces)
        ]
        super().__init__(spellings, added, special)

    def _encode_plain(self, text: str, is_first: bool) -> list[int]:
        ids: list[int] = (self._first if is_first else self._later).encode(text)
        return ids

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        text = super().decode(tokens, skip_special_tokens)
        return text.removeprefix(" ") if self._adds_space else text

    def names(self) -> dict[str, int]:
        pieces = self.processor.id_to_piece(list(range(self.base_size)))
        return {piece: token for token, piece in enumerate(pieces)} | self.added


class _TiktokenVocabulary(_PlainTextVocabulary):
    """Byte-level BPE whose merges follow the order of the ids."""

    def __init__(
        self, ranks: dict[bytes, int], pattern: str, added: dict[str, int], special: set[int]
    ) -> None:
        import tiktoken

        if not all(bytes([byte]) in ranks for byte in range(256)):
            raise ValueError("the vocabulary lacks a token for each byte")
        by_id = {token: data for data, token in ranks.items()}
        if len(by_id) < len(ranks) or max(by_id) - min(by_id) >= len(ranks):
            raise ValueError("the vocabulary repeats or skips an id")
        self._encoding = tiktoken.Encoding(
            "tokenmill", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )
        super().__init__([by_id.get(one, b"") for one in range(max(by_id) + 1)], added, special)

    def _encode_plain(self, text: str, is_first: bool) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def names(self) -> dict[str, int]:
        added = set(self.added.values())
        plain = ((token, data) for token, data in enumerate(self._spellings) if token not in added)
        return {byte_level_name(data): token for token, data in plain if data} | self.added


class KimiVocabulary(_TiktokenVocabulary):
    """Moonshot's tiktoken.model. The rest of the definition is in code, which must not run."""

    _RESERVED = 256  # ids after the file's own
    # Words are split as for GPT-4o, except that runs of Chinese characters stand alone.
    _UPPER, _LOWER = (
        rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    _PATTERN = (
        rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )

    def __init__(self, text: str, declared: Sequence[tuple[Any, int | None]]) -> None:
        """`declared` has the `AddedToken`s of the configs, with their ids where stated."""
        lines = filter(None, map(str.split, text.splitlines()))
        ranks = {base64.b64decode(data): int(token) for data, token in lines}
        stated = {token: entry for entry, token in declared if token is not None}
        reserved = {*range(len(ranks), len(ranks) + self._RESERVED)} - stated.keys()
        added = {f"<|reserved_token_{token}|>": token for token in reserved}
        added |= {entry.content: token for token, entry in stated.items()}
        special = reserved | {token for token, entry in stated.items() if entry.special}
        super().__init__(ranks, self._PATTERN, added, special)


class TekkenVocabulary(_TiktokenVocabulary):
    """Mistral's tekken.json: a block of special tokens, and then a vocabulary for tiktoken."""

    # Files from before the list of special tokens all have these.
    _FIRST_SPECIALS = (
        *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
        *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
        *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
        "[TOOL_CONTENT]",
    )

    def __init__(self, tekken: Mapping[str, Any]) -> None:
        config = tekken["config"]
        specials = config["default_num_special_tokens"]
        names = {one["rank"]: one["token_str"] for one in tekken.get("special_tokens") or ()}
        names = names or dict(enumerate(self._FIRST_SPECIALS))
        added = {names.get(token, f"<SPECIAL_{token}>"): token for token in range(specials)}
        used = tekken["vocab"][: config["default_vocab_size"] - specials]
        spellings = (base64.b64decode(one["token_bytes"]) for one in used)
        ranks = {data: token for token, data in enumerate(spellings, specials)}
        super().__init__(ranks, config["pattern"], added, set(range(specials)))
