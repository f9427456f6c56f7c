"""What /prometheus/metrics shows."""

from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenmill._server.job import Job

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# By the engine's name for each.
_GAUGES = {
    "queued_requests": "Prompts that wait to start.",
    "active_requests": "Prompts that have started and not ended.",
    "max_blocks": "Blocks in the KV cache.",
    "used_blocks": "Blocks that running requests hold.",
    "cached_blocks": "Blocks that are kept for reuse.",
}
_COUNTERS = {
    "finished_requests": "Prompts that have ended, in any way.",
    "steps": "Steps of the engine.",
    "prompt_tokens": "Prompt tokens computed.",
    "cached_tokens": "Prompt tokens that the cache supplied.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Draft tokens checked.",
    "accepted_drafts": "Draft tokens accepted.",
    "draft_checks": "Times that a sequence had drafts in a step.",
    "preemptions": "Sequences paused for lack of blocks.",
    "evicted_blocks": "Cached blocks dropped.",
}


class _EngineCollector(Collector):
    def __init__(self, statistics: Callable[[], dict[str, int]]) -> None:
        self._statistics = statistics

    def collect(self) -> Iterator[Metric]:
        values = self._statistics()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"tokenmill_{name}", meaning, values[name])
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"tokenmill_{name}", meaning, values[name])


class Metrics:
    def __init__(self, statistics: Callable[[], dict[str, int]]) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(_EngineCollector(statistics))
        prometheus.ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, meaning, buckets=_SECONDS, registry=registry)

        self.accepted = prometheus.Counter(
            "tokenmill_http_accepted", "Requests that reached the engine.", registry=registry
        )
        self.refused = prometheus.Counter(
            "tokenmill_http_errors", "Answers with an error status.", ["status"], registry=registry
        )
        self._ended = prometheus.Counter(
            "tokenmill_http_ended", "Accepted requests that ended.", ["outcome"], registry=registry
        )
        for outcome in ("answered", "failed", "abandoned"):
            self._ended.labels(outcome)
        self._first_token = histogram(
            "tokenmill_time_to_first_token_seconds", "From a prompt's arrival in the engine."
        )
        self._latency = histogram(
            "tokenmill_request_seconds", "From a prompt's arrival in the engine to its last token."
        )

    def record_end(self, job: Job, outcome: str) -> None:
        self._ended.labels(outcome).inc()
        for request in job.requests if outcome == "answered" else ():
            if request._metrics:
                arrived, _, first, last, *_ = request._metrics
                self._first_token.observe((first or arrived) - arrived)
                self._latency.observe((last or arrived) - arrived)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
