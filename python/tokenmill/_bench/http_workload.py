"""The prompts that `tokenmill bench serve` sends."""

import random
from pathlib import Path
from typing import NamedTuple

from tokenmill._bench.dataset import json_lines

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
    prompts = []
    for where, entry in json_lines(path):
        for name in ("lora_request", "media_paths"):
            if entry.get(name):
                raise ValueError(f'{where}: bench serve cannot send "{name}"')
        given = entry.get("input_ids") or entry.get("logits") or entry.get("prompt")
        outputs = entry.get("output_tokens")
        if not given or not isinstance(given, str | list):
            raise ValueError(f'{where}: it needs "input_ids", or text in "prompt"')
        if not isinstance(outputs, int | float) or outputs < 1 or outputs % 1 != 0:
            raise ValueError(f'{where}: "output_tokens" must be a whole number above 0')
        prompts.append(Prompt(given, int(outputs)))
    if len(prompts) < (limit or 1):
        raise ValueError(f"{path} holds {len(prompts)} requests, and {limit or 1} are needed")
    return prompts[:limit]
