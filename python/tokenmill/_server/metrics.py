"""What Prometheus is shown. It is used only on the event loop."""

import bisect
import collections
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from starlette.datastructures import Headers

from tokenmill import LLM
from tokenmill._requests.submitted import Submitted
from tokenmill._server import metric_names as names
from tokenmill._server.job import Job

MEDIA_TYPE = "text/plain; version=0.0.4"
_MILLISECONDS = (1, 2.5, 5, 7.5, 10, 15, 25, 50, 75, 100, 150, 250, 500)
_SECONDS = (*(bound / 1000 for bound in _MILLISECONDS), 1, 2.5, 5, 10, 30, 60, 120, 300, 1200)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_UNANSWERED = {"abandoned": "abort", "failed": "error"}


def asks_for_text(headers: Headers) -> bool:
    """Whether Accept prefers Prometheus's format to JSON. A wildcard names neither."""
    weights: dict[str, float] = collections.defaultdict(float)
    for entry in ",".join(headers.getlist("accept")).lower().replace(" ", "").split(","):
        kind, *parameters = entry.split(";")
        try:
            weight = next((float(one[2:]) for one in parameters if one.startswith("q=")), 1)
        except ValueError:
            continue
        weights[kind] = max(weights[kind], weight)
    text = max(weights["text/plain"], weights["application/openmetrics-text"])
    return text > weights["application/json"]


def error_counter(registry: prometheus.CollectorRegistry) -> prometheus.Counter:
    meaning = "Answers with an error status."
    return prometheus.Counter("tokenmill_http_errors", meaning, ["status"], registry=registry)


class _Histogram:
    """The library's cannot take many equal values at once.

    It also needs milliseconds to write all these buckets, which a gateway reads very often.
    """

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._labels = [*(str(float(bound)) for bound in bounds), "+Inf"]
        self._counts = [0] * len(self._labels)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def text(self, name: str, meaning: str, labels: dict[str, str]) -> str:
        pairs = "".join(f',{key}="{value.translate(_ESCAPES)}"' for key, value in labels.items())
        plain = f"{{{pairs[1:]}}}" if pairs else ""
        buckets = zip(self._labels, itertools.accumulate(self._counts), strict=True)
        lines = [f"# HELP {name} {meaning}", f"# TYPE {name} histogram"]
        lines += [f'{name}_bucket{{le="{bound}"{pairs}}} {count}.0' for bound, count in buckets]
        lines += [f"{name}_count{plain} {sum(self._counts)}.0", f"{name}_sum{plain} {self._sum}\n"]
        return "\n".join(lines)


class Metrics(Collector):
    def __init__(self, llm: LLM, model_name: str, adapters: Callable[[], dict[str, bool]]) -> None:
        """`adapters` tells for each whether it has open requests."""
        self._llm = llm
        self._model_name = model_name
        self._has_cache = llm.info["kv_cache_bytes"] > 0
        self._adapters = adapters
        self._times = {key: _Histogram(_SECONDS) for key in names.TIMES}
        self._lengths = {key: _Histogram(_TOKENS) for key in names.LENGTHS}
        self._finished = dict.fromkeys(("stop", "length", *_UNANSWERED.values()), 0)
        self._prompts = {"all_prompt_tokens": 0, "reused_tokens": 0}
        # For each open request that has a token: the time and the number of its last known step.
        self._last_steps: dict[Submitted, tuple[float, int]] = {}

        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self.accepted = prometheus.Counter(
            "tokenmill_http_accepted", "Requests that reached the engine.", registry=registry
        )
        self.refused = error_counter(registry)
        self._ended = prometheus.Counter(
            "tokenmill_http_ended", "Accepted requests that ended.", ["outcome"], registry=registry
        )
        for outcome in ("answered", *_UNANSWERED):
            self._ended.labels(outcome)

    def record_progress(self, job: Job) -> None:
        """The steps since the last call get their mean. A stream calls this for each write."""
        for request in job.requests:
            if not request._metrics:
                continue
            arrived, _, first, last, _, generated, steps, *_ = request._metrics
            if first is None or last is None:
                continue
            if len(choices := job.choices(request)) > 1:  # They share their steps.
                steps = round(max(one.length for one in choices) * steps / max(generated, 1))
            if (known := self._last_steps.get(request)) is None:
                self._times["first_token"].observe(first - arrived)
                self._count_prompt(request)
                known = self._last_steps[request] = first, 1
            if (count := steps - known[1]) > 0:
                self._times["inter_token"].observe((last - known[0]) / count, count)
                self._last_steps[request] = last, steps

    def _count_prompt(self, request: Submitted) -> None:
        self._prompts["all_prompt_tokens"] += len(request.prompt_token_ids)
        self._prompts["reused_tokens"] += request._metrics[4] if request._metrics else 0

    def record_end(self, job: Job, outcome: str) -> None:
        self._ended.labels(outcome).inc()
        self.record_progress(job)
        for request in job.requests:
            if not self._last_steps.pop(request, None) and outcome == "answered":
                self._count_prompt(request)
            reasons = [one.finish_reason for one in job.choices(request)] or [None]
            for reason in reasons:
                # An answer can have cancelled choices after a pause, or none if it only encodes.
                usual = "abort" if reason == "cancelled" else "stop"
                is_whole = reason in ("stop", "length")
                self._finished[str(reason) if is_whole else _UNANSWERED.get(outcome, usual)] += 1
            if outcome == "answered":
                self._record_answer(request, [one.length for one in job.choices(request)])

    def _record_answer(self, request: Submitted, lengths: list[int]) -> None:
        self._lengths["prompt"].observe(len(request.prompt_token_ids))
        for length in lengths:
            self._lengths["choice"].observe(length)
        if lengths:
            self._lengths["longest_choice"].observe(max(lengths))
        if not request._metrics:
            return
        arrived, started, first, last, *_ = request._metrics
        started = started or arrived
        last = last or time.monotonic()  # It has no tokens if it only scores or encodes.
        first = first or last
        times = {"queue": started - arrived, "prefill": first - started, "decode": last - first}
        times |= {"inference": last - started, "whole": last - arrived}
        if (later_tokens := max(lengths, default=0) - 1) > 0:
            times["per_token"] = (last - first) / later_tokens
        for key, seconds in times.items():
            self._times[key].observe(seconds)

    def text(self) -> bytes:
        texts = [
            histograms[key].text(name, measure.meaning, labels)
            for table, histograms in ((names.TIMES, self._times), (names.LENGTHS, self._lengths))
            for key, measure in table.items()
            for name, labels in self._spellings(measure)
        ]
        return prometheus.generate_latest(self._registry) + "".join(texts).encode()

    def collect(self) -> Iterator[Metric]:
        values: dict[str, float] = {**self._llm._dispatcher.engine.statistics(), **self._prompts}
        if self._has_cache:
            values["used_share"] = values["used_blocks"] / max(values["max_blocks"], 1)
        else:  # A gateway wants the share of every server.
            values = {key: values[key] for key in values if "block" not in key} | {"used_share": 0}
        for kind, table in (GaugeMetricFamily, names.GAUGES), (CounterMetricFamily, names.COUNTERS):
            for key, measure in table.items():
                for name, labels in self._spellings(measure) if key in values else ():
                    family = kind(name, measure.meaning, labels=list(labels))
                    family.add_metric(list(labels.values()), values[key])
                    yield family
        for name, labels in self._spellings(names.FINISHED):
            family = CounterMetricFamily(name, names.FINISHED.meaning)
            for reason, count in self._finished.items():
                family.add_sample(f"{name}_total", labels | {"finished_reason": reason}, count)
            yield family
        yield from self._for_gateways(values)

    def _spellings(self, measure: names.Measure) -> Iterator[tuple[str, dict[str, str]]]:
        """Each name, with its labels."""
        if measure.own:
            yield f"tokenmill_{measure.own}", {}
        for name in measure.foreign_names():
            yield name, {"model_name": self._model_name}

    def _for_gateways(self, values: dict[str, float]) -> Iterator[Metric]:
        """vLLM states these facts in labels."""
        if self._has_cache:
            cache = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's shape.")
            shape = {
                "block_size": values["tokens_per_block"],
                "num_gpu_blocks": values["max_blocks"],
            }
            cache.add_sample(cache.name, {name: str(size) for name, size in shape.items()}, 1)
            yield cache
        if adapters := self._adapters():
            config = self._llm.args.lora_config
            labels = {
                "max_lora": str((config and config.max_loras) or len(adapters)),
                "running_lora_adapters": ",".join(name for name in adapters if adapters[name]),
                "waiting_lora_adapters": "",
            }
            lora = GaugeMetricFamily("vllm:lora_requests_info", "Adapters with open requests.")
            lora.add_sample(lora.name, labels, time.time())
            yield lora
