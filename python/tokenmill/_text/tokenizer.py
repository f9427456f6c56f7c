"""A model's vocabulary, named tokens and chat templates."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill._options.settings import refuse
from tokenmill._text.chat_template import check_is_template, mistral_template, render, variables_of
from tokenmill._text.control_tokens import ChatPrompt, ControlTokens, without_marks
from tokenmill._text.end_tokens import end_tokens
from tokenmill._text.long_text import WINDOW, encode_in_windows
from tokenmill._text.tokenizer_batches import BatchEncoding, as_tensor, padded
from tokenmill._text.vocabulary import Vocabulary

Conversation = Sequence[Mapping[str, Any]]
Templates = str | dict[str, str] | None  # one, or several by name
_BATCH = 8 * WINDOW  # characters that are encoded at once


class Framing(NamedTuple):
    """What `add_special_tokens` puts around a text."""

    before: list[int]
    after: list[int]


class Tokenizer:
    """`LLM.tokenizer`: the part of a transformers tokenizer that generation and training use."""

    padding_side = "right"
    truncation_side = "right"

    def __init__(
        self,
        vocabulary: Vocabulary,
        framing: Framing,
        named_tokens: dict[str, str],
        chat_template: Templates,
        mistral_file: Path | None = None,
    ) -> None:
        """Mistral's own tokenizer files imply a template, for a model that comes without one."""
        self._vocabulary = vocabulary
        self._framing = framing
        self._named_tokens = named_tokens
        self._mistral_file = mistral_file
        self._special_ids = vocabulary.special_ids
        self.bos_token = named_tokens.get("bos_token")
        self.eos_token = named_tokens.get("eos_token")
        self.pad_token = named_tokens.get("pad_token")
        self.unk_token = named_tokens.get("unk_token")
        self.bos_token_id = self._id_of(self.bos_token)
        self.eos_token_id = self._id_of(self.eos_token)
        self.unk_token_id = self._id_of(self.unk_token)
        self.vocab_size = vocabulary.base_size
        self.chat_template = chat_template
        self._controls: dict[str, ControlTokens] = {}  # by template
        self._ends: dict[str | None, list[int]] = {}  # likewise

    @property
    def pad_token_id(self) -> int | None:
        """It follows `pad_token`, which programs set for a model that has none."""
        return self._id_of(self.pad_token)

    @pad_token_id.setter
    def pad_token_id(self, token: int | None) -> None:
        self.pad_token = None if token is None else self.convert_ids_to_tokens(token)

    @property
    def special_tokens_map(self) -> dict[str, str]:
        return dict(self._named_tokens)

    @property
    def all_special_ids(self) -> list[int]:
        """Those that `skip_special_tokens` skips."""
        return sorted(self._special_ids)

    @property
    def all_special_tokens(self) -> list[str]:
        return [self._names_by_id[token] for token in self.all_special_ids]

    def __len__(self) -> int:
        return len(self._ids_by_name)

    def __bool__(self) -> bool:
        return True  # Without listing the vocabulary for its length.

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids_by_name)

    def get_added_vocab(self) -> dict[str, int]:
        return dict(self._vocabulary.added)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """A name that the vocabulary lacks gives `unk_token_id`."""
        if isinstance(tokens, str):
            return self._ids_by_name.get(tokens, self.unk_token_id)
        return [self.convert_tokens_to_ids(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        """An id that the vocabulary lacks gives None."""
        if isinstance(ids := _plain(ids), int):
            return self._names_by_id.get(ids)
        skipped = self._special_ids if skip_special_tokens else ()
        return [self._names_by_id.get(token) for token in map(int, ids) if token not in skipped]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode([self._ids_by_name[token] for token in tokens])

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return [self._names_by_id[token] for token in self.encode(text, add_special_tokens)]

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool = True,
    ) -> BatchEncoding:
        """The `input_ids` and the `attention_mask` of a text, or of each of a list."""
        texts: list[Any] = list(text) if isinstance(text, list | tuple) else [text]
        if padding not in (False, True, "do_not_pad", "longest", "max_length"):
            raise ValueError(f"padding must be a bool, 'longest' or 'max_length', not {padding!r}")
        if max_length is None and padding == "max_length":
            raise ValueError("padding='max_length' needs max_length")
        for one in texts:
            check_text(one)
        ids = self._encode_all(texts, add_special_tokens=False)
        if max_length is not None and (truncation or not padding):
            added = sum(map(len, self._framing)) if add_special_tokens else 0
            room, left = max(max_length - added, 0), self.truncation_side == "left"
            ids = [row[max(len(row) - room, 0) :] if left else row[:room] for row in ids]
        if add_special_tokens:
            ids = list(map(self._frame, ids))
        masks = [[1] * len(row) for row in ids]
        if padding not in (False, "do_not_pad"):
            if (filler := self.pad_token_id) is None:
                raise ValueError("there is no padding token: set pad_token, for one to eos_token")
            longest = max(map(len, ids), default=0)
            width = max_length or 0 if padding == "max_length" else longest
            side = padding_side or self.padding_side
            ids, masks = padded(ids, width, filler, side), padded(masks, width, 0, side)
        columns = {"input_ids": ids} | ({"attention_mask": masks} if return_attention_mask else {})
        if return_tensors is not None:
            return BatchEncoding({n: as_tensor(it, return_tensors) for n, it in columns.items()})
        return BatchEncoding(
            {n: it[0] if isinstance(text, str) else it for n, it in columns.items()}
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_text(text)
        if isinstance(text, ChatPrompt):
            ids = self._control_tokens(text.template).encode(text)
        else:
            ids = encode_in_windows(self._vocabulary.encode, text)
        return self._frame(ids) if add_special_tokens else ids

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> str:
        """Of one id, or of a list, an array or a tensor of them."""
        if clean_up_tokenization_spaces:
            refuse("clean_up_tokenization_spaces")
        ids = _plain(token_ids)
        return self._vocabulary.decode([ids] if isinstance(ids, int) else ids, skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Any], *args: Any, **kwargs: Any) -> list[str]:
        return [self.decode(ids, *args, **kwargs) for ids in sequences]

    def apply_chat_template(
        self,
        conversation: Conversation,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        return_tensors: str | None = None,
        **variables: Any,
    ) -> Any:
        """The conversation's token ids, or its text under `tokenize=False`.

        Special tokens that a user's or a tool's message spells are encoded as plain text.
        """
        check_conversation(conversation)
        source = self._choose_template(chat_template, has_tools=tools is not None)
        controls = self._control_tokens(source)
        messages = controls.mark_messages(conversation, continue_final_message)
        given = controls.mark({"tools": tools, "documents": variables.get("documents")})
        # A reply is continued by marking its end and cutting the rendered text there. The space
        # shows whether the template trims messages.
        end = "END_OF_THE_CONTINUED_MESSAGE "
        if continue_final_message:
            if add_generation_prompt or not isinstance(messages[-1].get("content"), str):
                raise ValueError(
                    "continue_final_message needs add_generation_prompt=False and a last message "
                    "whose content is text"
                )
            messages[-1] = {**messages[-1], "content": messages[-1]["content"] + end}
        given |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            text = render(source, {**self._named_tokens, **variables, **given})
        except ValueError as error:
            error.args = (without_marks(str(error)),)
            raise
        if continue_final_message:
            text, found, rest = text.rpartition(end.strip())
            if not found:
                raise ValueError("the chat template drops the message that is to be continued")
            text = text if rest.startswith(" ") else text.rstrip()
        prompt = ChatPrompt.of(text, source, opens_reply=not continue_final_message)
        if not tokenize:
            return prompt
        encoded = self(prompt, add_special_tokens=False, return_tensors=return_tensors)
        return encoded if return_dict else encoded.input_ids

    @functools.cached_property
    def _ids_by_name(self) -> dict[str, int]:
        return self._vocabulary.names()

    @functools.cached_property
    def _names_by_id(self) -> dict[int, str]:
        return {token: name for name, token in self._ids_by_name.items()}

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        return self._vocabulary.token_bytes()

    @functools.cached_property
    def _tokens_by_bytes(self) -> list[int]:
        return sorted(range(len(self._token_bytes)), key=self._token_bytes.__getitem__)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._token_bytes))

    @functools.cached_property
    def _lead_in(self) -> list[int]:
        """Tokens to decode before a text's own, if the decoder drops a space that comes first."""
        letter = self._vocabulary.encode("a")
        rest = self._vocabulary.encode("a a")[len(letter) :]
        is_needed = self.decode(letter) + self.decode(rest) != self.decode(letter + rest)
        return letter if is_needed else []

    def _control_tokens(self, template: str) -> ControlTokens:
        if (controls := self._controls.get(template)) is None:
            if len(self._controls) >= 16:
                self._controls.clear()
            controls = ControlTokens(self._vocabulary, template, self.unk_token_id)
            self._controls[template] = controls
        return controls

    def _end_tokens(self, template: str | None) -> list[int]:
        """What ends the reply to a prompt from this template, or from none."""
        if (ends := self._ends.get(template)) is None:
            if len(self._ends) >= 16:
                self._ends.clear()
            ends = self._ends[template] = end_tokens(self._vocabulary, template, self._named_tokens)
        return ends

    @functools.cached_property
    def _mistral_template(self) -> str:
        assert self._mistral_file
        return mistral_template(self._mistral_file)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_controls": {}}

    def _choose_template(self, given: str | None, has_tools: bool) -> str:
        own = self.chat_template
        if given is not None:
            names = own if isinstance(own, dict) else {"default": own}
            if isinstance(given, str) and (source := names.get(given)):
                return source
            check_is_template(given, "chat_template")
            return given
        if isinstance(own, dict):
            if source := own.get("tool_use" if has_tools and "tool_use" in own else "default"):
                return source
            raise ValueError(f"the model has no default chat template: choose {' or '.join(own)}")
        if own and has_tools and self._mistral_file and "tools" not in variables_of(own):
            with contextlib.suppress(ValueError):  # Mistral Small 3.1's own template has none.
                return self._mistral_template
        if own:
            return own
        if self._mistral_file is not None:
            self.chat_template = self._mistral_template
            return self.chat_template
        raise ValueError(
            "the model has no chat template: use an instruction-tuned model, pass chat_template, "
            "or generate from plain text"
        )

    def _id_of(self, token: str | None) -> int | None:
        return None if token is None else self._vocabulary.id_of(token)

    def _special_id_of(self, text: str) -> int | None:
        check_text(text)
        token = self._id_of(text)
        return token if token in self._special_ids else None

    def _frame(self, ids: list[int]) -> list[int]:
        ids[:0] = self._framing.before
        ids += self._framing.after
        return ids

    def _encode_all(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """Short texts go in batches, which the library spreads over its threads."""
        encoded: dict[int, list[int]] = {}
        batch: dict[int, str] = {}
        size = 0
        for index, text in enumerate(texts):
            if len(texts) == 1 or len(text) > WINDOW or isinstance(text, ChatPrompt):
                encoded[index] = self.encode(text, add_special_tokens=False)
            else:
                batch[index], size = text, size + len(text)
            if batch and (size > _BATCH or index == len(texts) - 1):
                encoded |= zip(batch, self._vocabulary.encode_batch([*batch.values()]), strict=True)
                batch, size = {}, 0
        before = list(self._framing.before)
        for index, text in enumerate(texts):
            # A chat template may have written the BOS already.
            framed = isinstance(text, ChatPrompt) and encoded[index][: len(before)] == before
            if add_special_tokens and not framed:
                self._frame(encoded[index])
        return [encoded[index] for index in range(len(texts))]

    def _is_silent(self, token: int, skip_special_tokens: bool) -> bool:
        """Whether decoding passes over the token. A model can have more ids than its tokenizer."""
        if skip_special_tokens and token in self._special_ids:
            return True
        return not self._vocabulary.has(token)


def _plain(ids: Any) -> Any:
    """An array, a tensor or one of their scalars, as Python's own."""
    return ids.tolist() if hasattr(ids, "tolist") else ids


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None


def check_conversation(conversation: Conversation) -> None:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise ValueError('a conversation is a list of {"role": ..., "content": ...} messages')
    for index, message in enumerate(conversation):
        if not isinstance(message, Mapping) or "role" not in message:
            raise ValueError(f'message {index} must be a dict with a "role" and a "content"')
        may_be_empty = message["role"] in ("assistant", "tool") or "tool_calls" in message
        if message.get("content") is None and not may_be_empty:
            raise ValueError(f'message {index} has no "content"')
