"""How long the GPU runs no kernel while it decodes a large batch, from a CUPTI trace.

    python benchmarks/idle.py [--model llama-3.1-8b-fp8] [--batch 2048] [--context 256]

torch only records the trace.
"""

import argparse
import json
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from torch.profiler import ProfilerActivity, profile

from tokenmill import LLM, SamplingParams
from tokenmill._bench.presets import preset_folder

STEPS = 20


def trace_kernels(llm: LLM, prompts: list[list[int]]) -> list[tuple[float, float, str]]:
    """Each kernel's start and end in microseconds, and its name. The prompts are cached first."""
    llm.generate(prompts, SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
    params = SamplingParams(max_tokens=STEPS + 4, ignore_eos=True, detokenize=False)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        llm.generate(prompts, params, use_tqdm=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    kernels = (event for event in events if event.get("cat") == "kernel")
    return sorted((one["ts"], one["ts"] + one["dur"], one["name"]) for one in kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama-3.1-8b-fp8", help="a shape of tokenmill bench")
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--context", type=int, default=256)
    options = parser.parse_args()
    with (
        preset_folder(options.model) as folder,
        LLM(folder, load_format="dummy", device="cuda", max_batch_size=options.batch) as llm,
    ):
        shape = (options.batch, options.context + 1)
        prompts = np.random.default_rng(0).integers(llm.info["vocab_size"], size=shape).tolist()
        kernels = trace_kernels(llm, prompts)

    firsts = [i for i, kernel in enumerate(kernels) if "prepare_step" in kernel[2]]
    firsts = firsts[-STEPS - 2 : -1]
    between = inside = 0.0
    for first, following in pairwise(firsts):
        busy_until = kernels[first][0]
        for start, end, _ in kernels[first:following]:
            inside += max(start - busy_until, 0)
            busy_until = max(busy_until, end)
        between += kernels[following][0] - busy_until
    total = kernels[firsts[-1]][0] - kernels[firsts[0]][0]
    print(
        f"{options.model}, random weights, batch {options.batch}, context {options.context}: "
        f"{total / STEPS / 1000:.2f} ms a step; idle between steps {between / total:.2%}, "
        f"between a step's kernels {inside / total:.2%}"
    )


if __name__ == "__main__":
    main()
