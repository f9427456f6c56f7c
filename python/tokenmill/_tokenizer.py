"""A model's tokenizer.json and chat template."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenmill._files import find_model, read_model_json, read_text
from tokenmill._token_bytes import token_bytes
from tokenmill.errors import CheckpointError

Conversation = Sequence[Mapping[str, Any]]
_SPECIAL_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class Tokenizer:
    """`LLM.tokenizer`: the part of a transformers tokenizer that generation uses."""

    def __init__(self, definition: str, config: Mapping[str, Any]) -> None:
        """Takes the text of tokenizer.json and the contents of tokenizer_config.json."""
        import tokenizers

        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, Mapping) else token
            for name in _SPECIAL_TOKENS
            if (token := config.get(name))
        }
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = {token for token, entry in added.items() if entry.special}
        self.bos_token = self._named_tokens.get("bos_token")
        self.eos_token = self._named_tokens.get("eos_token")
        self.pad_token = self._named_tokens.get("pad_token")
        self.bos_token_id = self._id_of(self.bos_token)
        self.eos_token_id = self._id_of(self.eos_token)
        self.pad_token_id = self._id_of(self.pad_token)
        template = config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        self.chat_template: str | dict[str, str] | None = template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_text(text)
        ids: list[int] = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    def apply_chat_template(
        self,
        conversation: Conversation,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """The conversation's token ids, or its text under `tokenize=False`."""
        from tokenmill._chat_template import render

        _check_conversation(conversation)
        source = self._choose_template(chat_template, has_tools=tools is not None)
        messages = list(conversation)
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
        given = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        text = render(source, {**self._named_tokens, "documents": None, **variables, **given})
        if continue_final_message:
            text, found, rest = text.rpartition(end.strip())
            if not found:
                raise ValueError("the chat template drops the message that is to be continued")
            text = text if rest.startswith(" ") else text.rstrip()
        return self.encode(text, add_special_tokens=False) if tokenize else text

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        return token_bytes(self._backend)

    def _choose_template(self, given: str | None, has_tools: bool) -> str:
        own = self.chat_template
        if given is not None:
            source = own.get(given, given) if isinstance(own, dict) else given
            if not (isinstance(source, str) and "{" in source):  # It would be the whole prompt.
                raise ValueError(f"chat_template takes a template's Jinja text, not {given!r}")
            return source
        if isinstance(own, dict):
            own = own.get("tool_use" if has_tools and "tool_use" in own else "default")
        if own:
            return own
        raise ValueError(
            "the model has no chat template: use an instruction-tuned model, pass chat_template, "
            "or generate from plain text"
        )

    def _id_of(self, token: str | None) -> int | None:
        return None if token is None else self._backend.token_to_id(token)

    def _special_id_of(self, text: str) -> int | None:
        check_text(text)
        token = self._id_of(text)
        return token if token in self._special_ids else None

    def _encode_all(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if len(texts) == 1:  # Leaves the library's thread pool unstarted.
            return [self.encode(texts[0], add_special_tokens)]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def _is_silent(self, token: int, skip_special_tokens: bool) -> bool:
        """Whether decoding passes over the token. A model can have more ids than its tokenizer."""
        if skip_special_tokens and token in self._special_ids:
            return True
        return self._backend.id_to_token(token) is None


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode at character {error.start}") from None


def _check_conversation(conversation: Conversation) -> None:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise ValueError('a conversation is a list of {"role": ..., "content": ...} messages')
    for index, message in enumerate(conversation):
        if not isinstance(message, Mapping) or "role" not in message:
            raise ValueError(f'message {index} must be a dict with a "role" and a "content"')
        if message.get("content") is None and "tool_calls" not in message:
            raise ValueError(f'message {index} has no "content"')


def with_plain_text(conversation: Conversation) -> Conversation:
    """Most templates would print a list of parts as Python does."""
    _check_conversation(conversation)
    return [
        {**message, "content": join_parts(parts)}
        if isinstance(parts := message.get("content"), list)
        else message
        for message in conversation
    ]


def join_parts(parts: Sequence[Any]) -> str:
    """A message's content from its parts, in OpenAI's form."""
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'a part needs type "text" and a text, and one has type {kind!r}')
    return "\n".join(part["text"] for part in parts)


def load_tokenizer(source: Any, revision: str | None) -> Tokenizer:
    """From a folder, a Hub id, or a tokenizer of transformers, tokenizers or another LLM."""
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_folder(find_model(source, revision, weights=False))
    backend = getattr(source, "backend_tokenizer", source)
    if not hasattr(backend, "to_str"):
        raise ValueError(
            "tokenizer must be a folder, a Hub id or a fast Hugging Face tokenizer, not "
            f"{type(source).__name__}"
        )
    names = [*_SPECIAL_TOKENS, "chat_template"]
    return Tokenizer(backend.to_str(), {name: getattr(source, name, None) for name in names})


def _from_folder(folder: Path) -> Tokenizer:
    config = read_model_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Older checkpoints name their tokens separately.
        config |= read_model_json(folder / "special_tokens_map.json")
    try:
        if (template := folder / "chat_template.jinja").exists():
            config["chat_template"] = read_text(template)
        return Tokenizer(read_text(folder / "tokenizer.json"), config)
    except Exception as error:  # tokenizers raises plain Exception.
        raise CheckpointError(f"the tokenizer in {folder} cannot be read: {error}") from None
