"""The trade between total throughput and one user's speed, over levels of concurrency."""

import importlib.util
from pathlib import Path

from tokenmill._bench.report import Report, figure, format_engine, table
from tokenmill._bench.writing import replacing


def format_sweep(report: Report) -> str:
    rows = [
        ("Concurrency", "Output tok/s", "One stream tok/s", "TTFT p50 ms", "p99", "TPOT p50 ms")
    ]
    for level in report["levels"]:
        stream = level["streaming_metrics"]
        rows.append(
            (
                str(level["request_info"]["concurrency"]),
                figure(level["performance"]["system_output_throughput_tok_s"]),
                figure(stream["token_output_speed_tok_s"]),
                figure(stream["ttft_percentiles"]["p50"]),
                figure(stream["ttft_percentiles"]["p99"]),
                figure((stream["tpot_percentiles"] or {}).get("p50"), 2),
            )
        )
    return f"{format_engine(report)}\n\n{table(rows)}"


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot takes a .png, .svg or .pdf file, not {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install 'tokenmill[plot]'")


def plot_sweep(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    speeds = [level["performance"] for level in report["levels"]]
    per_user = [speed["output_throughput_per_user_tok_s"] for speed in speeds]
    in_all = [speed["system_output_throughput_tok_s"] for speed in speeds]
    picture = Figure(figsize=(8, 5), layout="constrained")
    axes = picture.subplots()
    axes.plot(per_user, in_all, marker="o")
    for level, point in zip(report["levels"], zip(per_user, in_all, strict=True), strict=True):
        label = str(level["request_info"]["concurrency"])
        axes.annotate(label, point, xytext=(6, 6), textcoords="offset points")
    axes.set_title(format_engine(report), fontsize=10, wrap=True, parse_math=False)
    axes.set_xlabel("Output tokens/s of one user (labels: concurrency)")
    axes.set_ylabel("Output tokens/s in all")
    axes.set_xlim(0, 1.1 * max(per_user))
    axes.set_ylim(0, 1.1 * max(in_all))
    axes.grid(alpha=0.3)
    with replacing(path) as file:
        picture.savefig(file, format=path.suffix[1:].lower(), dpi=150)
