"""What features cost or save, through the public API, on random weights.

    python benchmarks/features.py [MEASURE...] [--model llama-3.1-8b]

prefix    time to the first token of a long prompt: cold, cached, and from the host tier
sampling  a decode step with top-k, top-p and penalties, against a greedy one
readback  a decode step with no pinned memory and the read-back worker, against the default
step      a decode step, around the given context
beams     a step of --batch beams, four to a request, against as many ordinary sequences, and the
          blocks that each holds at its peak
experts   a decode step against the time to read the weights that it touches; give it a --model
          with experts in every layer, such as qwen3-30b-a3b, and a --batch
memory    resident memory over many requests, on a tiny model
"""

import argparse
import contextlib
import os
import statistics
import time
from typing import Any
from unittest import mock

import numpy as np
import psutil
from local_server import NARROW
from steps import (
    Prompts,
    milliseconds,
    open_for_steps,
    open_preset,
    random_prompts,
    steps_of,
    whole_steps,
)

from tokenmill import LLM, SamplingParams
from tokenmill._bench.presets import CONFIGS

BLOCK = 64
READ_RATE = 3.23e12  # an H100's, in bytes a second
GREEDY: dict[str, Any] = {}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2}
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9} | PENALTIES


def prefix(options: argparse.Namespace) -> None:
    """The pool holds little more than one prompt, so the other sends it to the host."""
    length = options.prompt_tokens
    pool = length + max(length // 64, 2 * BLOCK)
    cache = {"max_tokens": pool, "host_cache_size": options.host_cache_size}
    one_token = SamplingParams(max_tokens=1, detokenize=False)
    limits = {"max_seq_len": length + 1, "max_batch_size": 1, "kv_cache_config": cache}
    with open_preset(options.model, options.device, **limits) as llm:

        def first_token_ms(prompt: list[int], *, cached: bool) -> float:
            time.sleep(0.05)  # lets the copies of the request before finish
            start = time.perf_counter()
            result = llm.generate(prompt, one_token, use_tqdm=False)
            elapsed = 1000 * (time.perf_counter() - start)
            assert (result.cached_tokens >= length - BLOCK) == cached, result.cached_tokens
            return elapsed

        rounds = []
        for _ in range(1 + options.repeats):
            prompt, other = random_prompts(llm, 2, length)
            cold = first_token_ms(prompt, cached=False)
            cached = first_token_ms(prompt, cached=True)
            first_token_ms(other, cached=False)
            rounds.append((cold, cached, first_token_ms(prompt, cached=True)))
    cold, cached, host = map(statistics.median, zip(*rounds[1:], strict=True))
    print(
        f"first token of {length:,}: cold {cold:.1f} ms; cached {cached:.1f} ms "
        f"({cold / cached:.1f} times sooner); host tier {host:.1f} ms ({cold / host:.1f} times)"
    )


def open_batch(options: argparse.Namespace, **more: Any) -> contextlib.AbstractContextManager[LLM]:
    longest = options.context + 1 + options.steps
    return open_for_steps(options.model, options.device, options.batch, longest, **more)


def step_ms(
    llm: LLM,
    options: argparse.Namespace,
    variants: list[dict[str, Any]],
    prompts: Prompts | None = None,
) -> list[float]:
    """The mean decode step of the whole batch under each variant, run in turns.

    The contexts are computed once and then come from the prefix cache.
    """
    prompts = prompts or random_prompts(llm, options.batch, options.context + 1)
    steps_of(llm, prompts, 1)
    means: list[list[float]] = [[] for _ in variants]
    for _ in range(1 + options.repeats):  # The first turn captures the graphs.
        for variant, samples in zip(variants, means, strict=True):
            full = whole_steps(steps_of(llm, prompts, options.steps, **variant), options.batch)
            assert len(full) >= options.steps // 2, "the requests did not run as one batch"
            samples.append(statistics.mean(milliseconds(full)))
    return [statistics.median(samples[1:]) for samples in means]


def show(options: argparse.Namespace, figures: str) -> None:
    print(f"step at batch {options.batch}, context {options.context}: {figures}")


def compare(options: argparse.Namespace, label: str, base: float, other: float) -> None:
    show(options, f"{base:.3f} ms; {label} {other:.3f} ms ({other / base - 1:+.1%})")


def beams(options: argparse.Namespace) -> None:
    width = 4
    search = {"use_beam_search": True, "best_of": width}
    with open_batch(options, max_beam_width=width) as llm:
        prompts = random_prompts(llm, options.batch, options.context)
        cases = [(prompts, GREEDY), (prompts[::width], search)]
        times = [step_ms(llm, options, [params], given)[0] for given, params in cases]
        runs = [steps_of(llm, given, options.steps, **params) for given, params in cases]
    compare(options, f"with {width} beams to a request", *times)
    plain, shared = (max(step["kvCacheStats"]["usedNumBlocks"] for step in run) for run in runs)
    print(f"blocks: {plain:,}; with beams {shared:,} ({shared / plain:.1%})")


def sampling(options: argparse.Namespace) -> None:
    with open_batch(options) as llm:
        greedy, sampled = step_ms(llm, options, [GREEDY, SAMPLED])
    compare(options, "with top-k, top-p and penalties", greedy, sampled)


def readback(options: argparse.Namespace) -> None:
    with open_batch(options) as llm:
        [default] = step_ms(llm, options, [GREEDY])
    with (
        mock.patch.dict(os.environ, TOKENMILL_NO_PINNED_MEMORY="1"),
        open_batch(options, sampler_force_async_worker=True) as llm,
    ):
        assert llm.info["async_readback"]
        assert not llm.info["pinned_memory"]
        [unpinned] = step_ms(llm, options, [GREEDY])
    compare(options, "unpinned, with the worker", default, unpinned)


def step(options: argparse.Namespace) -> None:
    isl = options.context - options.steps // 2
    cache = {"enable_block_reuse": False}
    with open_batch(options, max_seq_len=isl + options.steps, kv_cache_config=cache) as llm:
        steps = steps_of(llm, random_prompts(llm, options.batch, isl), options.steps)
    full = milliseconds(whole_steps(steps, options.batch))
    show(options, f"{statistics.median(full):.2f} ms, the median of {len(full)}")


def experts(options: argparse.Namespace) -> None:
    config = CONFIGS[options.model]
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    params = SamplingParams(max_tokens=options.steps, ignore_eos=True, return_routed_experts=True)
    with open_batch(options) as llm:
        prompts = random_prompts(llm, options.batch, options.context + 1)
        [spent] = step_ms(llm, options, [GREEDY], prompts)
        results = llm.generate(prompts, params, use_tqdm=False)
    # [steps and layers, the batch's choices]
    routes = np.concatenate(
        [result.outputs[0].routed_experts[options.context + 1 :] for result in results], axis=2
    )
    distinct = np.mean([len(set(row)) for row in routes.reshape(-1, routes.shape[2])])
    columns = (
        distinct * 3 * config["moe_intermediate_size"]
        + 2 * heads * config["head_dim"]
        + config["num_experts"]
    )
    floor = 1000 * 2 * hidden * (layers * columns + config["vocab_size"]) / READ_RATE
    ratio = f"{spent / floor:.3f} times reading its weights"
    show(options, f"{spent:.2f} ms with {distinct:.1f} distinct experts a layer; {ratio}")


def memory(options: argparse.Namespace) -> None:
    kinds: list[dict[str, Any]] = [GREEDY, SAMPLED, {"logprobs": 2}, {"n": 2, "temperature": 1}]
    params = [SamplingParams(max_tokens=4, **kind) for kind in kinds] * 125
    cache = {"max_tokens": 16384, "tokens_per_block": 8}
    tiny = NARROW | {"vocab_size": 256, "eos_token_id": 0}
    levels = []
    limits = {"max_seq_len": 64, "max_batch_size": 256, "kv_cache_config": cache}
    with open_preset(options.model, options.device, model_kwargs=tiny, **limits) as llm:
        for _ in range(options.requests // len(params)):
            results = llm.generate(random_prompts(llm, len(params), 9), params, use_tqdm=False)
            assert all(result.outputs[0].finish_reason for result in results)
            levels.append(psutil.Process().memory_info().rss / 2**20)
    tenth = max(len(levels) // 10, 1)
    early, peak = levels[tenth - 1], max(levels[tenth - 1 :])
    print(
        f"resident memory: {early:.1f} MiB after {tenth * len(params):,} requests; at most "
        f"{peak:.1f} MiB up to {len(levels) * len(params):,} ({peak / early - 1:+.1%})"
    )


def main() -> None:
    measures = {one.__name__: one for one in (prefix, sampling, readback, memory)}
    usual = list(measures)
    measures |= {"step": step, "beams": beams, "experts": experts}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measures", nargs="*", help="default: all but step, beams and experts")
    parser.add_argument("--model", default="llama-3.1-8b", help="a shape of tokenmill bench")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3, help="figures are medians")
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    parser.add_argument("--host-cache-size", type=int, default=3 << 30, help="bytes")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--requests", type=int, default=100_000)
    options = parser.parse_args()
    if unknown := set(options.measures) - set(measures):
        parser.error(f"{', '.join(unknown)}: choose among {', '.join(measures)}")
    print(f"{options.model}, random weights")
    for name in options.measures or usual:
        measures[name](options)


if __name__ == "__main__":
    main()
