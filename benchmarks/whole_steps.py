"""The steps in which a whole batch decodes, for the scripts that time one."""

import statistics
from typing import Any

from tokenmill import LLM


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
