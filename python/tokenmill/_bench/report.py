"""A run's figures, in the layout of trtllm-bench's JSON report, and as text."""

import dataclasses
import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

import tokenmill
from tokenmill import LLM
from tokenmill._bench.driver import Run
from tokenmill._requests.records import acceptance_length
from tokenmill.llmapi import SchedulerConfig

Report = dict[str, Any]


def percentiles(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    ranks = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "minimum": 0, "maximum": 100}
    figures = dict(zip(ranks, np.percentile(values, list(ranks.values())).tolist(), strict=True))
    return figures | {"average": fmean(values)}


def describe_engine(llm: LLM, model: str) -> Report:
    info, args = llm.info, llm.args
    scheduler = args.scheduler_config or SchedulerConfig()
    settled = ["device", "device_name", "dtype", "kv_cache_dtype", "max_seq_len"]
    settled += ["steps_in_flight", "graphs", "weight_bytes", "kv_cache_tokens"]
    return {
        "engine": {
            "model": model,
            "backend": "tokenmill",
            "version": tokenmill.__version__,
            "random_weights": args.load_format == "dummy",
            "quantization": info["quantization"] or None,
            "speculation": args.speculative_config and args.speculative_config.decoding_type,
            **{name: info[name] for name in settled},
        },
        "world_info": {
            "tp_size": info["tensor_parallel"],
            "pp_size": info["pipeline_parallel"],
            "ep_size": info["expert_parallel"] if info["expert_layers"] else None,
            "world_size": len(info["ranks"]),
            "max_batch_size": args.max_batch_size,
            "max_num_tokens": info["max_num_tokens"],
            "scheduling_policy": scheduler.capacity_scheduler_policy.value,
            "kv_cache_percentage": args.kv_cache_config
            and args.kv_cache_config.free_gpu_memory_fraction,
        },
    }


def speeds(seconds: float, inputs: list[int], outputs: list[int], latencies: list[float]) -> Report:
    """From each request's tokens in and out, and its milliseconds."""
    return {
        "total_latency_ms": 1000 * seconds,
        "request_throughput_req_s": len(outputs) / seconds,
        "system_output_throughput_tok_s": sum(outputs) / seconds,
        "system_total_throughput_tok_s": (sum(inputs) + sum(outputs)) / seconds,
        "request_latency_percentiles_ms": percentiles(latencies),
    }


def summarise(run: Run, dataset: str, ranks: int) -> Report:
    timings = run.timings
    seconds = max(one.ended for one in timings) - min(one.sent for one in timings)
    inputs = [len(one.task.input_ids) for one in timings]
    outputs = [one.output_tokens for one in timings]
    latencies = [1000 * (one.ended - one.sent) for one in timings]
    first_tokens = [1000 * (one.first_token - one.sent) for one in timings]
    per_token = [1000 * each for one in timings if (each := one.seconds_per_token)]
    per_user = [1000 * count / latency for count, latency in zip(outputs, latencies, strict=True)]
    counters = ("steps", "graph_steps", "prompt_tokens", "cached_tokens", "preemptions")
    return {
        "request_info": {
            "num_requests": len(timings),
            "avg_num_concurrent_requests": sum(latencies) / 1000 / seconds,
            "avg_input_length": fmean(inputs),
            "avg_output_length": fmean(outputs),
            **dataclasses.asdict(run.load),
        },
        "dataset": {
            "dataset_path": dataset,
            "num_requests": len(timings),
            "isl_stats": percentiles(inputs),
            "osl_stats": percentiles(outputs),
        },
        "performance": {
            **speeds(seconds, inputs, outputs, latencies),
            "avg_request_latency_ms": fmean(latencies),
            "output_throughput_per_user_tok_s": fmean(per_user),
            "output_throughput_per_gpu_tok_s": sum(outputs) / seconds / ranks,
        },
        "streaming_metrics": {
            "token_output_speed_tok_s": 1000 / fmean(per_token) if per_token else None,
            "avg_ttft_ms": fmean(first_tokens),
            "avg_tpot_ms": fmean(per_token) if per_token else None,
            "ttft_percentiles": percentiles(first_tokens),
            "tpot_percentiles": percentiles(per_token),
        },
        "decoding_stats": {name: run.totals[name] for name in counters} | _drafts(run.totals),
    }


def _drafts(totals: dict[str, int]) -> Report:
    drafted, accepted = totals["drafted_tokens"], totals["accepted_drafts"]
    return {
        "drafted_tokens": drafted,
        "accepted_drafts": accepted,
        "acceptance_rate": accepted / drafted if drafted else None,
        "acceptance_length": acceptance_length(totals) or None,
    }


def request_records(run: Run) -> list[Report]:
    start = min(one.sent for one in run.timings)
    return [
        {
            "task_id": one.task.task_id,
            "input_tokens": len(one.task.input_ids),
            "output_tokens": one.output_tokens,
            "sent_ms": 1000 * (one.sent - start),
            "ttft_ms": 1000 * (one.first_token - one.sent),
            "latency_ms": 1000 * (one.ended - one.sent),
        }
        for one in run.timings
    ]


def output_records(run: Run) -> list[Report]:
    return [{"task_id": one.task.task_id, "output_ids": one.choices} for one in run.timings]


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left and the others to the right; never cut to a terminal's width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def figure(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"


def format_engine(report: Report) -> str:
    engine = report["engine"]
    traits = [engine["dtype"], engine["quantization"], f"{engine['kv_cache_dtype']} KV cache"]
    traits.append(engine["speculation"] and f"{engine['speculation']} drafts")
    traits.append("random weights" if engine["random_weights"] else None)
    return f"{engine['model']} ({', '.join(filter(None, traits))}) on {engine['device_name']}"


def format_figures(report: Report, *more: tuple[str, str]) -> str:
    """The speeds with `more` rows, and then the spread of the times."""
    speed, stream = report["performance"], report["streaming_metrics"]
    figures = [
        ("Output tokens/s", figure(speed["system_output_throughput_tok_s"])),
        ("Input and output tokens/s", figure(speed["system_total_throughput_tok_s"])),
        ("Requests/s", figure(speed["request_throughput_req_s"], 2)),
        ("Total time, s", figure(speed["total_latency_ms"] / 1000, 2)),
    ]
    columns = ("average", "p50", "p90", "p99", "maximum")
    spreads = {
        "Time to first token": stream["ttft_percentiles"],
        "Time per output token": stream["tpot_percentiles"],
        "Request latency": speed["request_latency_percentiles_ms"],
    }
    rows = [
        (name, *(figure(spread[column], 2) for column in columns))
        for name, spread in spreads.items()
        if spread
    ]
    return table([*figures, *more]) + "\n\n" + table([("ms", *columns), *rows])


def format_run(report: Report) -> str:
    requests, stream = report["request_info"], report["streaming_metrics"]
    steps, startup = report["decoding_stats"], report["startup"]
    phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in startup["phases_s"].items())
    figures = [
        ("Tokens/s of one stream, after its first", figure(stream["token_output_speed_tok_s"])),
        ("Start-up to first token, s", figure(startup["first_token_s"], 2)),
    ]
    if report["engine"]["speculation"]:
        figures += [
            ("Draft tokens", f"{steps['drafted_tokens']:,}"),
            ("Acceptance rate", figure(steps["acceptance_rate"], 2)),
            ("Acceptance length", figure(steps["acceptance_length"], 2)),
        ]
    return (
        f"{format_engine(report)}\n"
        f"{requests['num_requests']:,} requests of {requests['avg_input_length']:,.0f} tokens "
        f"in and {requests['avg_output_length']:,.0f} out; {steps['steps']:,} steps, "
        f"{steps['graph_steps']:,} as graphs; {steps['preemptions']:,} preemptions\n"
        f"Loaded in {startup['load_s']:.2f} s: {phases}\n\n{format_figures(report, *figures)}"
    )
