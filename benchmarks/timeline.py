"""Where a step's time goes, kernel by kernel, from a CUPTI trace of steps as they really run.

    python benchmarks/timeline.py MODEL_FOLDER [--batch 1] [--context 256] [--prompts]

Kernels overlap, so each is charged the time from the end of the one before it to its own end.
The weights are random. torch only records the trace.
"""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch.profiler import ProfilerActivity, profile

from tokenmill import LLM, SamplingParams

STEPS = 20


@dataclass(frozen=True)
class Kernel:
    start: float  # microseconds
    end: float
    name: str


def trace_steps(llm: LLM, prompts: list[list[int]], tokens: int) -> list[list[Kernel]]:
    """The kernels of each step that it takes to give every prompt this many tokens."""
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, end_id=0, detokenize=False)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        llm.generate(prompts, params, use_tqdm=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    steps: list[list[Kernel]] = []
    for event in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"]):
        name = re.sub(r"void |\(anonymous namespace\)::|\w+::|__nv_|\(.*", "", event["name"])
        if "prepare_step" in name:
            steps.append([])
        label = f"{name[:56]} {event['args']['grid']}"
        steps[-1].append(Kernel(event["ts"], event["ts"] + event["dur"], label))
    return steps


def print_timeline(steps: list[list[Kernel]]) -> None:
    """A kernel's runs are kept apart by the kernel that they follow."""
    charged: dict[tuple[str, str], list[float]] = defaultdict(list)
    for step in steps:
        previous, busy_until = "", step[0].start
        for kernel in step:
            charged[kernel.name, previous].append(max(kernel.end - busy_until, 0))
            previous, busy_until = kernel.name, max(busy_until, kernel.end)
    total = sum(map(sum, charged.values()))
    print(f"{total / len(steps):.0f} us a step\n runs  us each  share")
    for (name, _), times in charged.items():
        if (share := sum(times) / total) >= 0.003:
            print(f"{len(times) / len(steps):5.1f} {np.mean(times):8.1f} {share:6.1%}  {name}")


def profile_steps(llm: LLM, batch: int, context: int, of_prompts: bool) -> None:
    prompts = np.random.default_rng(0).integers(10, 1000, size=(batch, context)).tolist()
    if of_prompts:
        print_timeline(trace_steps(llm, prompts, 1))
        return
    # The first sequences end early by as many steps as the prompts took.
    steps = trace_steps(llm, prompts, STEPS + 4 + batch * context // 2048)
    shapes = [tuple(kernel.name for kernel in step) for step in steps]
    commonest = max(shapes, key=shapes.count)
    print_timeline([step for step, shape in zip(steps, shapes, strict=True) if shape == commonest])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--prompts", action="store_true", help="their steps, and not decoding's")
    options = parser.parse_args()
    with LLM(options.model, load_format="dummy", device="cuda", skip_tokenizer_init=True) as llm:
        profile_steps(llm, options.batch, options.context, options.prompts)


if __name__ == "__main__":
    main()
