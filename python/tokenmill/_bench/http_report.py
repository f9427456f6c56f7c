"""The figures of a run over HTTP, under the keys that the other reports use."""

import collections
from collections.abc import Sequence

from tokenmill._bench.http_client import Outcome
from tokenmill._bench.report import Report, figure, format_times, percentiles, table


def summarise(outcomes: Sequence[Outcome]) -> Report:
    """Failed requests count towards the time, and add no tokens."""
    seconds = max(one.ended for one in outcomes) - min(one.sent for one in outcomes)
    done = [(one, one.usage) for one in outcomes if one.usage and not one.error]
    inputs = [usage["prompt_tokens"] for _, usage in done]
    outputs = [usage["completion_tokens"] for _, usage in done]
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
        "performance": {
            "total_latency_ms": 1000 * seconds,
            "request_throughput_req_s": len(done) / seconds,
            "system_output_throughput_tok_s": sum(outputs) / seconds,
            "system_total_throughput_tok_s": (sum(inputs) + sum(outputs)) / seconds,
            "request_latency_percentiles_ms": percentiles(
                [1000 * (one.ended - one.sent) for one, _ in done]
            ),
        },
        "streaming_metrics": {
            "ttft_percentiles": percentiles(
                [1000 * (one.first_token - one.sent) for one, _ in done]
            ),
            "tpot_percentiles": percentiles(per_token),
        },
    }


def format_run(report: Report) -> str:
    """For a run in which some request succeeded."""
    requests, speed = report["request_info"], report["performance"]
    inputs, outputs = (report["dataset"][name]["average"] for name in ("isl_stats", "osl_stats"))
    figures = [
        ("Output tokens/s", figure(speed["system_output_throughput_tok_s"])),
        ("Input and output tokens/s", figure(speed["system_total_throughput_tok_s"])),
        ("Requests/s", figure(speed["request_throughput_req_s"], 2)),
        ("Total time, s", figure(speed["total_latency_ms"] / 1000, 2)),
    ]
    return "\n".join(
        [
            f"{report['endpoint']['model']} at {report['endpoint']['url']}",
            f"{requests['num_requests']:,} requests of {inputs:,.0f} tokens in and {outputs:,.0f} "
            f"out; {requests['cached_tokens']:,} cached tokens; {requests['num_failed']:,} failed",
            "",
            table(figures),
            "",
            format_times(report),
        ]
    )
