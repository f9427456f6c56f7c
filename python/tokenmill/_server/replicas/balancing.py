"""Which replica gets a request.

The front has no tokenizer. It remembers the text that it sent to each replica, as hashes of its
prefixes, and takes that for what the replica has cached. A wrong guess costs only time.
"""

import hashlib
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from tokenmill._server.agents.store import replica_of

_BYTES_PER_TOKEN = 4
_BLOCK = 64  # bytes between two marks, or a 32nd of the prefix if that is more
_MOST_BYTES = 2**22  # of a prompt that are marked
_MOST_VALUES = 2**15
_MOST_REMEMBERED = 2**24  # bytes, for each replica
_MOST_SEQUENCES = 128
# In the order in which templates show them.
_PROMPT_FIELDS = ("tools", "instructions", "instruction", "system", "messages", "input", "prompt")
_QUERY_FIELDS = ("query", "queries", "text_1")  # which a causal reranker computes once
# These do not reach the model, and clients change them from turn to turn.
_UNSEEN_KEYS = {"cache_control", "id", "signature", "status", "type"}
_BILLING = "x-anthropic-billing-header:"


class Demand(NamedTuple):
    sequences: int  # 0 if the model does not run
    marks: Sequence[tuple[bytes, int]] = ()  # Each is a prefix's hash, and its length.
    replica: int | None = None  # the only one that can answer


def demand_of(sent: dict[str, Any], identity: bytes) -> Demand:
    """For a body that nobody has checked."""
    shown = [sent.get(name) for name in (*_PROMPT_FIELDS, *_QUERY_FIELDS)]
    pieces = itertools.islice(_pieces(shown), _MOST_VALUES)
    text = memoryview(b"".join(pieces))[:_MOST_BYTES]
    scope = to_json([identity.hex(), sent.get("model"), sent.get("cache_salt")])
    hashed, marks, start = hashlib.sha256(scope), [], 0
    while (end := start + max(_BLOCK, start // 32)) <= len(text):
        hashed.update(text[start:end])
        marks.append((hashed.digest()[:12], end))
        start = end
    count = choices if isinstance(choices := sent.get("n"), int) else 1
    count *= _prompts_in(sent)
    return Demand(min(max(count, 1), _MOST_SEQUENCES), marks, replica_of(sent))


def _prompts_in(sent: dict[str, Any]) -> int:
    """Objects in `input` are the items of one conversation."""
    for name in ("prompt", "input", "documents", "text_2"):
        if isinstance(value := sent.get(name), list) and value:
            is_batch = name == "documents" or isinstance(value[0], str | list)
            return len(value) if is_batch else 1
    return 1


def _are_ids(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], int)


def _pieces(value: Any) -> Iterator[bytes]:
    """A text gives the same bytes whether it comes as a string or in a list of parts."""
    if isinstance(value, dict):
        yield b""
        for key, member in value.items():
            yield from _pieces(None if key in _UNSEEN_KEYS else member)
    elif isinstance(value, list) and _are_ids(value):
        yield to_json(value[: _MOST_BYTES // 32])
    elif isinstance(value, list):
        yield b""
        for member in value:
            yield from _pieces(member)
    else:
        yield value.encode() if isinstance(value, str) and not value.startswith(_BILLING) else b""


class Load:
    """What one replica has been sent."""

    _turns = itertools.count(1)

    def __init__(self, cache_tokens: int, max_batch_size: int) -> None:
        self.sequences = 0  # that are open
        self.last_turn = 0
        self.max_batch_size = max_batch_size
        self._room = min(cache_tokens * _BYTES_PER_TOKEN, _MOST_REMEMBERED)
        self._held = 0
        self._blocks: OrderedDict[bytes, int] = OrderedDict()  # their bytes, the oldest first

    def known_bytes(self, demand: Demand) -> int:
        known = 0
        for mark, length in demand.marks:
            if mark not in self._blocks:
                break
            known = length
        return known

    def begin(self, demand: Demand) -> None:
        self.sequences += demand.sequences
        if demand.sequences:
            self.last_turn = next(self._turns)
        # Backwards, so that a prefix is forgotten from its end, as a cache evicts it.
        pairs = list(itertools.pairwise([(b"", 0), *demand.marks]))
        for (_, start), (mark, end) in reversed(pairs):
            self._held += end - start - self._blocks.pop(mark, 0)
            self._blocks[mark] = end - start
        while self._held > self._room:
            self._held -= self._blocks.popitem(last=False)[1]

    def end(self, demand: Demand) -> None:
        self.sequences -= demand.sequences

    def forget(self) -> None:
        self._blocks.clear()
        self._held = 0


def choose(loads: Sequence[Load], demand: Demand) -> int:
    """The replica that knows the most of the prompt, among those that are not too busy for it.

    Each doubling of what it saves lets a replica be one sequence busier. So a long conversation
    stays where it is, and a system prompt that all share soon spreads.
    """
    known = [load.known_bytes(demand) for load in loads]
    idlest = min(range(len(loads)), key=lambda at: (loads[at].sequences, -known[at]))
    least = loads[idlest].sequences

    def is_free_enough(at: int) -> bool:
        load, saved = loads[at], known[at] - known[idlest]
        if saved <= 0 or least < load.max_batch_size <= load.sequences:
            return load.sequences == least
        return load.sequences <= 1.25 * least + math.log2(max(saved / _BLOCK, 1))

    candidates = filter(is_free_enough, range(len(loads)))
    return min(candidates, key=lambda at: (-known[at], loads[at].sequences, loads[at].last_turn))
