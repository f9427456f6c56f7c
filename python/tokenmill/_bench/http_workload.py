"""The prompts that `tokenmill bench serve` sends."""

import random
from pathlib import Path
from typing import NamedTuple

from tokenmill._bench.dataset import read_entries

# Each is one token after a space, in the usual vocabularies.
_WORDS = (
    "the of and to in is that it for on with as was at by an be this have from or one had not but "
    "what all were when we there can your which their said if do will each about how up out them"
)


class Prompt(NamedTuple):
    input: str | list[int]
    output_tokens: int


def random_prompts(
    count: int, lengths: tuple[int, int], vocab_size: int | None, draw: random.Random
) -> list[Prompt]:
    """Token ids below `vocab_size`, or else words."""
    inputs, outputs = lengths
    if vocab_size:
        return [Prompt(draw.choices(range(vocab_size), k=inputs), outputs) for _ in range(count)]
    words = _WORDS.split()
    return [Prompt(" ".join(draw.choices(words, k=inputs)), outputs) for _ in range(count)]


def read_prompts(path: Path, limit: int | None) -> list[Prompt]:
    """The endpoint tokenises the texts and checks the ids."""
    entries = read_entries(path, limit)
    for entry in entries:
        if entry.adapter:
            raise ValueError(f'{entry.source}: bench serve cannot send "lora_request"')
    return [Prompt(entry.prompt, entry.output_tokens) for entry in entries]
