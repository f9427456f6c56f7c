"""What adapters cost, on random weights, with one rank on all seven projections of a dense model.

    python benchmarks/lora.py step|churn [--model llama-3.1-8b] [--rank 16]

step   a decoding step with adapters against one without: for one stream, and for a batch in which
       every two sequences share an adapter
churn  throughput at 128 tokens in and 32 out, over adapters drawn by Zipf's law: with room for a
       fifth of them on the device, against room for all. All are in the host's cache
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from steps import milliseconds, open_for_steps, random_prompts, steps_of, whole_steps

from tokenmill import LLM, SamplingParams
from tokenmill._bench.presets import preset_folder
from tokenmill._bench.random_weights import write_random_adapter
from tokenmill.llmapi import LoRARequest

Adapters = list[LoRARequest | None]


def open_llm(options: argparse.Namespace, gpu: int, host: int) -> AbstractContextManager[LLM]:
    modules = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    config = {"max_lora_rank": options.rank, "lora_target_modules": modules}
    config |= {"max_loras": gpu, "max_cpu_loras": host}
    longest = options.isl + max(options.steps, 32)
    return open_for_steps(options.model, options.device, options.batch, longest, lora_config=config)


def load(llm: LLM, requests: list[LoRARequest]) -> None:
    start = time.perf_counter()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(llm.load_lora_adapter, requests))
    print(f"{len(requests)} adapters read in {time.perf_counter() - start:.1f} s", flush=True)


def run(llm: LLM, adapters: Adapters, isl: int, tokens: int) -> float:
    """Seconds for a fresh prompt with each adapter."""
    prompts = random_prompts(llm, len(adapters), isl)
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True), False, adapters)
    return time.perf_counter() - start


def step_milliseconds(llm: LLM, adapters: Adapters, options: argparse.Namespace) -> float:
    for _ in range(2):  # The first turn uploads the adapters and captures the graphs.
        prompts = random_prompts(llm, len(adapters), options.isl)
        steps = steps_of(llm, prompts, options.steps, adapters)
    return np.median(milliseconds(whole_steps(steps, len(adapters))))


def step(adapter: Path, options: argparse.Namespace) -> None:
    count = (options.batch + 1) // 2
    with open_llm(options, count, count) as llm:
        requests = [LoRARequest("", number, adapter) for number in range(count)]
        load(llm, requests)
        for batch in (1, options.batch):
            plain = step_milliseconds(llm, [None] * batch, options)
            adapted = step_milliseconds(llm, (requests * 2)[:batch], options)
            ratio = adapted / plain
            print(f"batch {batch}: {plain:.3f} ms, {adapted:.3f} adapted: {ratio:.3f}x", flush=True)


def churn(adapter: Path, options: argparse.Namespace) -> None:
    count = options.adapters
    requests = [LoRARequest("", number, adapter) for number in range(count)]
    weights = 1 / np.arange(1, count + 1)
    draws = np.random.default_rng(0).choice(count, (2, options.requests), p=weights / weights.sum())
    for room in (count, max(count // 5, 1)):
        with open_llm(options, room, count) as llm:
            load(llm, requests)
            run(llm, requests[::-1], options.isl, 1)
            run(llm, [requests[number] for number in draws[0]], options.isl, 32)
            seconds = run(llm, [requests[number] for number in draws[1]], options.isl, 32)
            speed = options.requests * 32 / seconds
            print(f"room for {room} of {count}: {speed:.0f} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["step", "churn"])
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--isl", type=int, default=128)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--adapters", type=int, default=500)
    parser.add_argument("--requests", type=int, default=640)
    options = parser.parse_args()
    with preset_folder(options.model) as model:
        measure = step if options.what == "step" else churn
        config = json.loads((model / "config.json").read_text())
        # Every id loads this one folder, and gets memory of its own.
        measure(write_random_adapter(model, config, options.rank), options)


if __name__ == "__main__":
    main()
