"""Draws docs/throughput.svg from the FP8 rows of the first table in docs/performance.md."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    table = (DOCS / "performance.md").read_text().split("## One stream")[0].splitlines()
    rows = [line.replace(",", "").split(" | ") for line in table if line.startswith("| FP8 |")]
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    for name, column, shift, colour in [
        ("tokenmill, measured", 3, -0.2, "#1f6feb"),
        ("TensorRT-LLM, published", 4, 0.2, "#9aa4af"),
    ]:
        places = [index + shift for index in range(len(rows))]
        bars = axes.bar(places, [int(row[column]) for row in rows], 0.4, label=name, color=colour)
        axes.bar_label(bars, fmt="{:,.0f}", fontsize=8)
    axes.set_xticks(range(len(rows)), [row[1] for row in rows])
    axes.set(xlabel="Tokens in/out", ylabel="Output tokens/s", title="Llama-3.1-8B FP8, one H100")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "throughput.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
