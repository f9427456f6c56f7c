"""The core's packed log-probabilities, as entries of `CompletionOutput.logprobs`."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tokenmill import _core
from tokenmill.executor.result import Logprob

_TOKEN = struct.Struct("ifi")  # id, log-probability, rank


def chosen_logprob(position: _core.Position) -> float:
    logprob: float = _TOKEN.unpack_from(position, -_TOKEN.size)[1]
    return logprob


def logprob_entry(
    position: _core.Position, count: int, simple: bool, by_rank: bool = False
) -> dict[int, Logprob] | float:
    """The chosen token comes first, where trainers read it, or under `by_rank` the likeliest."""
    if simple:
        return chosen_logprob(position)
    *top, chosen = _TOKEN.iter_unpack(position)
    del top[count:]
    listed = (*top, chosen) if by_rank else (chosen, *top, chosen)
    return {token: Logprob(logprob, rank) for token, logprob, rank in listed}


class PackedEntries:
    """Stands in for a list of entries, which would take ten times the memory.

    An entry is made each time that it is read, so this suits a reader who passes each on once.
    """

    def __init__(self, positions: list[_core.Position], count: int) -> None:
        self.positions = positions
        self._count = count

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[dict[int, Logprob] | float]:
        return map(self._entry, self.positions)

    def __getitem__(self, part: int | slice) -> PackedEntries | dict[int, Logprob] | float:
        if isinstance(part, slice):
            return PackedEntries(self.positions[part], self._count)
        return self._entry(self.positions[part])

    def _entry(self, position: _core.Position) -> dict[int, Logprob] | float:
        return logprob_entry(position, self._count, simple=False, by_rank=True)
