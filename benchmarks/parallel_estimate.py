"""Estimates tensor parallelism from one rank's step time on ONE GPU, plus its collectives' bytes.

    python benchmarks/parallel_estimate.py [--model llama-3.1-70b-fp8] [--sizes 2 4 8]

The rank is a dense model with its share of the heads, the MLP and the vocabulary, on random
weights. No collective runs: their time comes from the link's figures, which are assumptions.
"""

import argparse
import statistics
from typing import Any

from steps import Prompts, milliseconds, open_preset, random_prompts, steps_of

from tokenmill import LLM
from tokenmill._bench.presets import CONFIGS

BATCHES = (1, 64, 256)
CONTEXT = 1024
PROMPT = 4096
STEPS = 24


def share_of(config: dict[str, Any], ranks: int) -> dict[str, int]:
    heads = config["num_attention_heads"]
    return {
        "head_dim": config.get("head_dim", config["hidden_size"] // heads),
        "num_attention_heads": heads // ranks,
        "num_key_value_heads": max(config["num_key_value_heads"] // ranks, 1),
        "intermediate_size": config["intermediate_size"] // ranks,
        "vocab_size": config["vocab_size"] // ranks,
    }


def step_milliseconds(llm: LLM, prompts: Prompts, tokens: int) -> float:
    """The median of the steps that run all the prompts, or that decode for all of them."""
    key, count = ("numCtxTokens", PROMPT) if tokens == 1 else ("numGenRequests", len(prompts))
    steps = steps_of(llm, prompts, tokens)
    whole = [step for step in steps if step["inflightBatchingStats"][key] == count]
    return statistics.median(milliseconds(whole))


def measure(
    options: argparse.Namespace, share: dict[str, int]
) -> list[tuple[str, int, int, float]]:
    """For each kind of step: its name, its rows, those with logits, and its time."""
    settings = {"max_batch_size": max(BATCHES), "max_num_tokens": PROMPT, "max_seq_len": PROMPT + 1}
    settings |= {"model_kwargs": share, "enable_iter_perf_stats": True}
    settings |= {"scheduler_config": {"enable_pacing": False}}  # A prompt takes one step.
    with open_preset(options.model, options.device, **settings) as llm:
        results = []
        # Every sequence has a context of its own to read. Smaller batches find theirs cached.
        contexts = random_prompts(llm, max(BATCHES), CONTEXT)
        step_milliseconds(llm, contexts, 1)
        for batch in BATCHES:
            time = step_milliseconds(llm, contexts[:batch], STEPS)
            results.append((f"Decode, batch {batch}", batch, batch, time))
        time = step_milliseconds(llm, random_prompts(llm, 3, PROMPT), 1)
        return [*results, (f"Prompt of {PROMPT:,}", PROMPT, 1, time)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama-3.1-70b-fp8", help="a shape of tokenmill bench")
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--link-gb-s", type=float, default=360, help="that a GPU sends at")
    parser.add_argument("--latency-us", type=float, default=20, help="of each collective")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    config = CONFIGS[options.model.removesuffix("-fp8")]
    # Two in each layer and one for the embedding; the logits take an all-gather.
    reductions = 2 * config["num_hidden_layers"] + 1
    print(
        f"{options.model}, context {CONTEXT:,}. A step has {reductions} all-reduces of 16-bit rows "
        f"and one all-gather of FP32 logits.\nAssumed: rings at {options.link_gb_s:g} GB/s, "
        f"{options.latency_us:g} us for each collective, and no overlap with kernels.\n\n"
        "| GPUs | Step | One rank, measured (ms) | Sent per GPU (MB) | Collectives, assumed (ms) "
        "| Step, estimated (ms) | Tokens/s, estimated |\n|---|---|---|---|---|---|---|"
    )
    for ranks in options.sizes:
        for name, rows, logit_rows, measured in measure(options, share_of(config, ranks)):
            reduced = reductions * rows * config["hidden_size"] * 2
            sent = (ranks - 1) / ranks * (2 * reduced + logit_rows * config["vocab_size"] * 4)
            assumed = (reductions + 1) * options.latency_us / 1e3 + sent / options.link_gb_s / 1e6
            total = measured + assumed
            print(
                f"| {ranks} | {name} | {measured:.2f} | {sent / 1e6:,.1f} | {assumed:.2f} "
                f"| {total:.1f} | {rows / total * 1e3:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
