"""The replicas' metrics as those of one server.

A gateway scrapes many times a second, and the library's parser is too slow for that.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping

from tokenmill._server.metric_names import GAUGES

# By a family's lines of comment, and then by a sample's name with its labels.
_Samples = dict[tuple[str, str], dict[str, float]]
_MEANS = (*GAUGES["used_share"].foreign_names(), *GAUGES["tokens_per_block"].foreign_names())
_NOT_SUMS: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(_MEANS, statistics.fmean),
    **dict.fromkeys(("vllm:cache_config_info", "vllm:lora_requests_info"), max),
    **dict.fromkeys(("process_start_time_seconds", "process_max_fds"), min),
}


class Totals:
    """A counter never falls: what an ended replica last showed stays in it."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, _Samples] = {}
        self._ended: _Samples = {}

    def text(self, scraped: Mapping[Hashable, bytes], running: Collection[Hashable]) -> bytes:
        """A source that runs and was not scraped counts as it last did."""
        self._latest |= {source: _parse(text) for source, text in scraped.items()}
        for source in [source for source in self._latest if source not in running]:
            last = self._latest.pop(source)
            counted = {head: last[head] for head in last if not head[1].endswith(" gauge")}
            self._ended = _merge([self._ended, counted])
        lines: list[str] = []
        for head, samples in _merge([*self._latest.values(), self._ended]).items():
            lines += [*head, *(f"{name} {value}" for name, value in samples.items())]
        return "\n".join([*lines, ""]).encode()


def _parse(text: bytes) -> _Samples:
    families: _Samples = {}
    meaning = ""
    samples: dict[str, float] = {}
    for line in text.decode().split("\n")[:-1]:
        if line.startswith("# HELP"):
            meaning = line
        elif line.startswith("# TYPE"):
            samples = {}
            if not line.endswith("_created gauge"):
                families[meaning, line] = samples
        else:
            name, _, value = line.rpartition(" ")
            samples[name] = float(value)
    return families


def _merge(sources: list[_Samples]) -> _Samples:
    gathered: dict[tuple[str, str], dict[str, list[float]]] = {}
    for source in sources:
        for head, samples in source.items():
            values = gathered.setdefault(head, defaultdict(list))
            for name, value in samples.items():
                values[name].append(value)
    merged = {}
    for head, values in gathered.items():
        join = _NOT_SUMS.get(head[1].split()[2], sum)
        merged[head] = {name: join(each) for name, each in values.items()}
    return merged
