"""Carries a conversation's images through code that knows only text.

Each becomes a stand-in within its message's text, which no message can spell. Just before the
template runs, the stand-ins become parts again.
"""

from __future__ import annotations

import functools
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.template_probes import Message, probe

# By a part's type: its modality, and the keys that may hold it.
_KINDS = {
    "image_url": ("image", ("image_url",)),
    "image": ("image", ("image", "url", "path")),
    "image_pil": ("image", ("image_pil",)),
    "video": ("video", ("video",)),
}


class Url(str):
    """One that a message holds, which is followed only as far as the operator allows."""


def is_media(part: Any) -> bool:
    return (
        isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in _KINDS
    )


class Attachments:
    """One conversation's. `placeholder` spells a modality's, or raises if the model has none."""

    def __init__(self, placeholder: Callable[[str], str]) -> None:
        self._placeholder = functools.cache(placeholder)
        self._taken: list[tuple[str, Any]] = []
        # Digits pass unchanged through a template's filters.
        self._edge = f"8{secrets.randbelow(8**16):016o}"
        self._stand_in = re.compile(rf"{self._edge}(\d{{7}})")

    def take(self, role: str, part: Mapping[str, Any]) -> str:
        """The part's stand-in."""
        modality, keys = _KINDS[part["type"]]
        self._placeholder(modality)
        if role not in ("user", "tool"):
            raise ValueError(f"only a user's message or a tool's result may hold {modality}s")
        source = next((part[key] for key in keys if part.get(key) is not None), None)
        if modality == "video" and isinstance(source, list):
            source = list(map(_held, source))
        else:
            source = _held(source.get("url") if isinstance(source, Mapping) else source)
        self._taken.append((modality, source))
        return f"{self._edge}{len(self._taken) - 1:07}"

    def render(
        self, messages: list[Message], template: str, render: Callable[[list[Message]], ChatPrompt]
    ) -> ChatPrompt:
        """The template places a user's images if it can, and the others stay where they are."""
        if not self._taken:
            return render(messages)
        prompt = render([self._in_parts(message, template) for message in messages])
        prompt = prompt.with_pieces(
            [self._stand_in.sub(lambda found: self._text(found[1]), one) for one in prompt.pieces]
        )
        media: dict[str, list[Any]] = {}
        for message in messages:
            for index in self._stand_in.findall(str(message.get("content"))):
                modality, source = self._taken[int(index)]
                media.setdefault(modality, []).append(source)
        prompt.media = media
        return prompt

    def _text(self, index: str) -> str:
        return self._placeholder(self._taken[int(index)][0])

    def _in_parts(self, message: Message, template: str) -> Message:
        if message["role"] != "user" or not isinstance(content := message.get("content"), str):
            return message
        pieces = self._stand_in.split(content)  # text, index, text and so on
        kinds = [self._taken[int(index)][0] for index in pieces[1::2]]
        if not kinds or not all(_shows(template, one, self._placeholder(one)) for one in kinds):
            return message
        parts = [
            {"type": kinds[at // 2]} if at % 2 else {"type": "text", "text": piece}
            for at, piece in enumerate(pieces)
            if piece
        ]
        return message | {"content": parts}


def _held(source: Any) -> Any:
    if source is None or isinstance(source, Mapping | list | int | float):
        raise ValueError('an image\'s part needs its URL, as in "image_url": {"url": ...}')
    return Url(source) if isinstance(source, str) else source


@functools.lru_cache(maxsize=64)
def _shows(template: str, modality: str, placeholder: str) -> bool:
    parts = [{"type": modality}, {"type": "text", "text": "Probed text."}]
    text = probe(template, [{"role": "user", "content": parts}])
    return "Probed text." in text and text.count(placeholder) == 1
