"""What the scripts that time steps on random weights share."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenmill import LLM, SamplingParams
from tokenmill._bench.presets import preset_folder

Prompts = list[list[int]]
Steps = list[dict[str, Any]]
_random = np.random.default_rng(0)


@contextlib.contextmanager
def open_preset(name: str, device: str, **arguments: Any) -> Iterator[LLM]:
    with (
        preset_folder(name) as folder,
        LLM(folder, load_format="dummy", device=device, **arguments) as llm,
    ):
        yield llm


def open_for_steps(
    name: str, device: str, batch: int, longest: int, **arguments: Any
) -> contextlib.AbstractContextManager[LLM]:
    """It records each step, and its cache just holds the batch."""
    cache = {"max_tokens": batch * (longest + 192)}
    limits = {"max_batch_size": batch, "max_seq_len": longest, "kv_cache_config": cache}
    limits |= {"enable_iter_perf_stats": True, "max_stats_len": 2**16}
    return open_preset(name, device, **(limits | arguments))


def random_prompts(llm: LLM, count: int, length: int) -> Prompts:
    return list(_random.integers(llm.info["vocab_size"], size=(count, length)).tolist())


def steps_of(
    llm: LLM, prompts: Prompts, tokens: int, adapters: Any = None, **sampling: Any
) -> Steps:
    """The steps that give each prompt this many tokens."""
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, **sampling)
    llm.get_stats(timeout=0)
    llm.generate(prompts, params, False, adapters)
    return llm.get_stats()


def whole_steps(steps: Steps, batch: int) -> Steps:
    """Those that decoded all of `batch`. It fails unless they were the usual ones."""
    rows = [step["inflightBatchingStats"]["numGenRequests"] for step in steps]
    usual = statistics.multimode(filter(None, rows))
    if batch not in usual:
        raise SystemExit(
            f"the usual step decoded {max(usual, default=0)} sequences, not {batch}: choose a "
            "batch that fits the cache and is not just over a multiple of 128, which is trimmed"
        )
    return [step for step, count in zip(steps, rows, strict=True) if count == batch]


def milliseconds(steps: Steps) -> list[float]:
    return [step["iterLatencyMS"] for step in steps]
