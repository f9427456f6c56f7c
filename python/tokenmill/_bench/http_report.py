"""The figures of a run over HTTP, under the keys that the other reports use."""

import collections
from collections.abc import Sequence

from tokenmill._bench.http_client import Outcome
from tokenmill._bench.report import Report, format_figures, percentiles, speeds


def summarise(outcomes: Sequence[Outcome]) -> Report:
    """Failed requests count towards the time, and add no tokens."""
    seconds = max(one.ended for one in outcomes) - min(one.sent for one in outcomes)
    done = [(one, one.usage) for one in outcomes if one.usage and not one.error]
    inputs = [usage["prompt_tokens"] for _, usage in done]
    outputs = [usage["completion_tokens"] for _, usage in done]
    latencies = [1000 * (one.ended - one.sent) for one, _ in done]
    first_tokens = [1000 * (one.first_token - one.sent) for one, _ in done]
    per_token = [
        1000 * (one.ended - one.first_token) / later
        for one, usage in done
        if (later := usage["completion_tokens"] / one.choices - 1) > 0
    ]
    return {
        "request_info": {
            "num_requests": len(done),
            "num_failed": len(outcomes) - len(done),
            "cached_tokens": sum(usage["cached_tokens"] for _, usage in done),
            "errors": dict(collections.Counter(one.error for one in outcomes if one.error)),
        },
        "dataset": {"isl_stats": percentiles(inputs), "osl_stats": percentiles(outputs)},
        "performance": speeds(seconds, inputs, outputs, latencies),
        "streaming_metrics": {
            "ttft_percentiles": percentiles(first_tokens),
            "tpot_percentiles": percentiles(per_token),
        },
    }


def format_run(report: Report) -> str:
    """For a run in which some request succeeded."""
    requests = report["request_info"]
    inputs, outputs = (report["dataset"][name]["average"] for name in ("isl_stats", "osl_stats"))
    return (
        f"{report['endpoint']['model']} at {report['endpoint']['url']}\n"
        f"{requests['num_requests']:,} requests of {inputs:,.0f} tokens in and {outputs:,.0f} "
        f"out; {requests['cached_tokens']:,} cached tokens; {requests['num_failed']:,} failed\n\n"
        f"{format_figures(report)}"
    )
