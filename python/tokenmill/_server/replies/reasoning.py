"""How each family of models marks its reasoning."""

from typing import NamedTuple


class Thinking(NamedTuple):
    """How a reply can begin with reasoning."""

    open: str
    close: str
    has_begun: bool  # Otherwise the reply reasons only if it opens the block itself.


REASONING_PARSERS = {
    "deepseek-r1": Thinking("<think>", "</think>", has_begun=True),
    "mistral": Thinking("[THINK]", "[/THINK]", has_begun=False),
    "qwen3": Thinking("<think>", "</think>", has_begun=False),
}


def thinking_after(prompt: str, usual: Thinking) -> Thinking | None:
    """A template can open the block itself, or close it to turn thinking off."""
    end = prompt.rstrip()
    if end.endswith(usual.close):
        return None
    return usual._replace(has_begun=True) if end.endswith(usual.open) else usual


def thinking_within(continued: str, usual: Thinking) -> Thinking | None:
    """For a reply that goes on from the text `continued`."""
    is_open = usual.open in continued and usual.close not in continued
    return usual._replace(has_begun=True) if is_open else None
