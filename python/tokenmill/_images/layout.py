"""What an image or a video becomes in a prompt, and how that takes its placeholder's place."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.tokenizer import Tokenizer

Grid: TypeAlias = tuple[int, int, int]  # frames, rows, columns
Segment: TypeAlias = dict[str, Any]  # the core's InputSegment


class Run(NamedTuple):
    """Consecutive tokens whose rows come from one call of the tower."""

    token: int
    length: int
    grid: Grid  # in patches
    frame_step: float = 1


Layout: TypeAlias = list[int | str | Run]  # tokens, text and runs


class Placeholder(NamedTuple):
    """The token that stands for one image or video, and what a chat puts around it."""

    token: int
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    takes_frame: bool = False  # The layout replaces those around it too, where they are there.

    @property
    def framed(self) -> list[int]:
        return [*self.before, self.token, *self.after]


class Item:
    """An image or a video, ready for the engine. Requests and the cache share it."""

    def __init__(self, layout: Layout, contents: list[Any], size: int) -> None:
        self.layout = layout
        self.runs = [one for one in layout if isinstance(one, Run)]
        self.contents = contents  # one for each run
        self.size = size  # bytes
        self.tokens = sum(run.length for run in self.runs)


class Expanded(NamedTuple):
    ids: list[int]
    segments: list[Segment]
    items: Sequence[Item] = ()  # Their memory is accounted for as long as they are held.

    def refuse_cut(self, keep: int | None) -> None:
        if keep and len(self.ids) > keep:
            raise ValueError("truncate_prompt_tokens cannot cut a prompt with images or embeddings")


class TooManyTokensError(ValueError):
    def __init__(self, tokens: int, most: int) -> None:
        super().__init__(f"the images take {tokens} tokens or more, and a prompt may have {most}")
        self.tokens = tokens


def spell(tokenizer: Tokenizer, layout: Sequence[int | str | Run]) -> str:
    """With one token for each run."""
    names = {token: name for name, token in tokenizer._vocabulary.added.items()}
    pieces = [one.token if isinstance(one, Run) else one for one in layout]
    if lacking := [one for one in pieces if isinstance(one, int) and one not in names]:
        raise ValueError(
            f"the tokenizer lacks token {lacking[0]}, which config.json has for images"
        )
    return "".join(one if isinstance(one, str) else names[one] for one in pieces)


def expand_text(
    text: str,
    groups: Mapping[Placeholder, Sequence[Item]],
    tokenizer: Tokenizer,
    add_special_tokens: bool,
) -> Expanded:
    """The layouts go in as text, since their line ends can merge with those beside them."""
    pieces = text.pieces if isinstance(text, ChatPrompt) else [text]
    for placeholder, items in groups.items():
        name = spell(tokenizer, [placeholder.token])
        _check_count(sum(piece.count(name) for piece in pieces), items, name)
        forms = [spell(tokenizer, placeholder.framed)] * placeholder.takes_frame + [name]
        texts = iter([spell(tokenizer, item.layout) for item in items])
        pattern = re.compile("|".join(map(re.escape, forms)))
        pieces = [pattern.sub(lambda _: next(texts), piece) for piece in pieces]  # noqa: B023
    text = text.with_pieces(pieces) if isinstance(text, ChatPrompt) else pieces[0]
    [ids] = tokenizer._encode_all([text], add_special_tokens)
    return _place(ids, groups, is_whole=False)


def expand_ids(
    ids: list[int], groups: Mapping[Placeholder, Sequence[Item]], encode: Callable[[str], list[int]]
) -> Expanded:
    """They may have been expanded already, as an output's `prompt_token_ids` are."""
    if all(
        ids.count(items[0].runs[0].token) == sum(item.tokens for item in items) > len(items)
        for items in groups.values()
    ):
        return _place(ids, groups, is_whole=True)
    for placeholder, items in groups.items():
        _check_count(ids.count(placeholder.token), items, f"token {placeholder.token}")
        places = [at for at, token in enumerate(ids) if token == placeholder.token]
        ids = ids.copy()
        for at, item in reversed(list(zip(places, items, strict=True))):
            begin, end = at - len(placeholder.before), at + 1 + len(placeholder.after)
            if not (placeholder.takes_frame and ids[begin:end] == placeholder.framed):
                begin, end = at, at + 1
            ids[begin:end] = itertools.chain.from_iterable(
                encode(one)
                if isinstance(one, str)
                else [one.token if isinstance(one, Run) else one]
                for one in item.layout
            )
    return _place(ids, groups, is_whole=False)


def _check_count(found: int, items: Sequence[Item], name: str) -> None:
    if found != len(items):
        raise ValueError(
            f"the prompt needs one {name} for each image or video: it has {found} for {len(items)}"
        )


def _place(
    ids: list[int], groups: Mapping[Placeholder, Sequence[Item]], is_whole: bool
) -> Expanded:
    """`ids` have a token for each run, or all its tokens if they are whole."""
    items = [item for group in groups.values() for item in group]
    waiting: dict[int, list[tuple[Run, Any]]] = {}  # by token, the next one last
    for item in reversed(items):
        for run, content in reversed(list(zip(item.runs, item.contents, strict=True))):
            waiting.setdefault(run.token, []).append((run, content))
    expanded: list[int] = []
    segments, tokens = [], iter(ids)
    for token in tokens:
        if token not in waiting:
            expanded.append(token)
            continue
        if not waiting[token]:
            raise ValueError(f"the prompt has token {token} where there is no image or video")
        run, content = waiting[token].pop()
        rest = [token] * (run.length - 1)
        if is_whole and list(itertools.islice(tokens, len(rest))) != rest:
            raise ValueError(f"an image needs token {token} {run.length} times in a row")
        begin = len(expanded)
        expanded += [token, *rest]
        segments.append({"begin": begin, "end": len(expanded), "content": content})
    if any(waiting.values()):
        raise ValueError("the tokenizer does not read the image's placeholder as one token")
    return Expanded(expanded, segments, items)
