"""How long the GPU runs no kernel while it decodes a large batch, from a CUPTI trace.

    python benchmarks/idle.py [--model llama-3.1-8b-fp8] [--batch 2048] [--context 256]

torch only records the trace.
"""

import argparse
from itertools import pairwise

from steps import open_preset, random_prompts
from timeline import STEPS, trace_steps

from tokenmill import SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama-3.1-8b-fp8", help="a shape of tokenmill bench")
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--context", type=int, default=256)
    options = parser.parse_args()
    with open_preset(options.model, "cuda", max_batch_size=options.batch) as llm:
        prompts = random_prompts(llm, options.batch, options.context + 1)
        llm.generate(prompts, SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
        steps = trace_steps(llm, prompts, STEPS + 4)[-STEPS - 2 : -1]  # The prompts are cached.

    between = inside = 0.0
    for step, following in pairwise(steps):
        busy_until = step[0].start
        for kernel in step:
            inside += max(kernel.start - busy_until, 0)
            busy_until = max(busy_until, kernel.end)
        between += following[0].start - busy_until
    total = steps[-1][0].start - steps[0][0].start
    print(
        f"{options.model}, random weights, batch {options.batch}, context {options.context}: "
        f"{total / STEPS / 1000:.2f} ms a step; idle between steps {between / total:.2%}, "
        f"between a step's kernels {inside / total:.2%}"
    )


if __name__ == "__main__":
    main()
