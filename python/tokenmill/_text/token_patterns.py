"""Regular expressions that find any of many tokens in a text.

They are nested by common prefix. A flat list of a thousand reserved tokens would be tried one by
one at every "<".
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator

_STRETCH = 2**16  # characters that are searched at once, holding the GIL
_REACH = 1024  # how far a pattern may look beyond the start of its match


def any_of(tokens: Collection[str], not_before: str = "(?!)") -> re.Pattern[str]:
    """Matches the longest token, as group 1, unless the pattern `not_before` follows it."""
    return re.compile(f"({_nested(tokens) if tokens else '(?!)'})(?!{not_before})")


def starts_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches a token's first character, also where the text ends before the token does."""
    cut_off = r"\s*\Z"
    starts = [f"{first}(?={_nested(rests, cut_off)})" for first, rests in _branches(tokens)]
    return re.compile("|".join(starts) or "(?!)")


def find_all(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """As `finditer`, but other threads get their turn in a long text."""
    at = 0
    for end in range(_STRETCH, len(text) + _STRETCH, _STRETCH):
        for found in pattern.finditer(text, at, end + _REACH):
            if found.start() >= end:
                break
            yield found
            at = found.end()
        at = max(at, end)


def replace_all(pattern: re.Pattern[str], text: str, replace: Callable[[str], str]) -> str:
    pieces: list[str] = []
    at = 0
    for found in find_all(pattern, text):
        pieces += text[at : found.start()], replace(found[0])
        at = found.end()
    return "".join([*pieces, text[at:]])


def _nested(tokens: Collection[str], or_else: str | None = None) -> str:
    choices = [first + _nested(rests, or_else) for first, rests in _branches(tokens)]
    if "" in tokens:
        choices.append("")
    elif or_else:
        choices.append(or_else)
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


def _branches(tokens: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    for first, group in itertools.groupby(sorted(filter(None, tokens)), lambda token: token[0]):
        yield re.escape(first), [token[1:] for token in group]
