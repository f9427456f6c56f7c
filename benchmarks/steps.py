"""What the scripts that time steps on random weights share."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenmill import LLM
from tokenmill._bench.presets import preset_folder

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


def random_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    return list(_random.integers(llm.info["vocab_size"], size=(count, length)).tolist())


def whole_steps(llm: LLM, batch: int) -> list[dict[str, Any]]:
    """Takes the statistics so far. It fails unless the usual decoding step ran all of `batch`."""
    decoding = [
        (rows, step)
        for step in llm.get_stats()
        if (rows := step["inflightBatchingStats"]["numGenRequests"])
    ]
    usual = statistics.multimode(rows for rows, _ in decoding)
    if batch not in usual:
        raise SystemExit(
            f"the usual step decoded {max(usual, default=0)} sequences, not {batch}: choose a "
            "batch that fits the cache and is not just over a multiple of 128, which is trimmed"
        )
    return [step for rows, step in decoding if rows == batch]
