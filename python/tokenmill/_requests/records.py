"""Iteration statistics and KV cache events, in TensorRT-LLM's JSON shapes."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator
from datetime import datetime
from typing import Any

from tokenmill import _log
from tokenmill._requests.dispatcher import Dispatcher

Record = dict[str, Any]


class Records:
    """What the engine has recorded: await it for a list, or iterate until none comes in time."""

    def __init__(
        self, take: Callable[[int], list[Record] | None], timeout: float | None = 2
    ) -> None:
        """`take(milliseconds)` gives None if there will never be more."""
        self._take = take
        self._timeout = math.inf if timeout is None else timeout

    def get_results(self) -> list[Record]:
        deadline = time.monotonic() + self._timeout
        while True:  # Short waits, because Ctrl-C does not interrupt the core's.
            left = deadline - time.monotonic()
            records = self._take(math.ceil(1000 * max(0, min(left, 0.1))))
            if records != [] or left <= 0:
                return records or []

    async def _next_results(self) -> list[Record]:
        import asyncio

        # Polled: a wait on another thread would lose its records when the task is cancelled.
        deadline = time.monotonic() + self._timeout
        while (records := self._take(0)) == [] and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        return records or []

    def __await__(self) -> Generator[Any, None, list[Record]]:
        return self._next_results().__await__()

    async def __aiter__(self) -> AsyncIterator[Record]:
        while records := await self._next_results():
            for record in records:
                yield record


class Recorder:
    def __init__(self, dispatcher: Dispatcher, config: dict[str, Any], info: Record) -> None:
        self._dispatcher = dispatcher
        self._config = config
        self._max_seq_len = info["max_seq_len"]
        self._has_cache = info["kv_cache_bytes"] > 0
        self._lock = threading.Lock()
        self._finished_requests = 0

    def stats(self, timeout: float | None) -> Records:
        if not self._config["iteration_stats_size"]:
            return _none("get_stats", "LLM(enable_iter_perf_stats=True)")
        return Records(self._take_stats, timeout)

    def events(self, timeout: float | None) -> Records:
        if not self._config["kv_cache"]["event_buffer_size"]:
            return _none("get_kv_cache_events", "KvCacheConfig(event_buffer_max_size=...)")
        return Records(self._take_events, timeout)

    def _take_stats(self, milliseconds: int) -> list[Record] | None:
        steps = self._dispatcher.engine.take_iteration_stats(milliseconds)
        if not steps and self._dispatcher.stopped:
            return None
        with self._lock:
            return [self._iteration(step) for step in steps]

    def _take_events(self, milliseconds: int) -> list[Record] | None:
        events = self._dispatcher.engine.take_kv_cache_events(milliseconds)
        if not events and self._dispatcher.stopped:
            return None
        return [
            {"event_id": event["id"], "data": _event_data(event), "window_size": self._max_seq_len}
            for event in events
        ]

    def _iteration(self, step: Record) -> Record:
        totals = step["totals"]
        completed = max(0, totals["finished_requests"] - self._finished_requests)
        self._finished_requests += completed
        finished = datetime.fromtimestamp(time.time() - time.monotonic() + step["finished"])
        record = {
            "timestamp": finished.strftime("%m-%d-%Y %H:%M:%S.%f"),
            "iter": step["iteration"],
            "iterLatencyMS": 1000 * step["seconds"],
            "numActiveRequests": totals["active_requests"],
            "numQueuedRequests": totals["queued_requests"],
            "numCompletedRequests": completed,
            "maxNumActiveRequests": self._config["max_batch_size"],
            "numPreemptions": totals["preemptions"],
            "inflightBatchingStats": {
                "numScheduledRequests": step["prompt_sequences"] + step["generating_sequences"],
                "numContextRequests": step["prompt_sequences"],
                "numGenRequests": step["generating_sequences"],
                "numCtxTokens": step["prompt_tokens"],
                "numGenTokens": step["generated_tokens"],
            },
        }
        if self._has_cache:
            record["kvCacheStats"] = _kv_cache_stats(totals)
        if self._config["speculation"]:
            record["specDecodingStats"] = {
                "numDraftTokens": step["drafted_tokens"],
                "numAcceptedTokens": step["accepted_drafts"],
                "numRequestsWithDraftTokens": step["draft_checks"],
                "acceptanceLength": acceptance_length(step),
            }
        if self._config["request_stats"]:
            record["requestStats"] = [_request_stats(part) for part in step["requests"]]
        return record


def acceptance_length(counts: Record) -> float:
    """The tokens that a sequence gained from a step in which it had drafts; 0 if none had any."""
    checks: int = counts["draft_checks"]
    return 1 + counts["accepted_drafts"] / checks if checks else 0.0


def _none(method: str, setting: str) -> Records:
    _log.warning(f"{method} has nothing to return without {setting}")
    return Records(lambda _: None)


def _kv_cache_stats(totals: dict[str, int]) -> Record:
    reused, missed = totals["reused_blocks"], totals["missed_blocks"]
    return {
        "tokensPerBlock": totals["tokens_per_block"],
        "maxNumBlocks": totals["max_blocks"],
        "usedNumBlocks": totals["used_blocks"],
        "freeNumBlocks": totals["max_blocks"] - totals["used_blocks"],
        "cachedNumBlocks": totals["cached_blocks"],
        "hostNumBlocks": totals["host_blocks"],
        "allocTotalBlocks": totals["allocated_blocks"],
        "allocNewBlocks": totals["allocated_blocks"],
        "reusedBlocks": reused,
        "missedBlocks": missed,
        "cacheHitRate": reused / max(reused + missed, 1),
        "evictedBlocks": totals["evicted_blocks"],
        "offloadedBlocks": totals["offloaded_blocks"],
        "onboardedBlocks": totals["onboarded_blocks"],
    }


def _request_stats(part: Record) -> Record:
    return {
        "id": part["request"],
        "choice": part["choice"],
        "stage": "GENERATION_IN_PROGRESS" if part["generating"] else "CONTEXT_IN_PROGRESS",
        "scheduled": True,
        "numScheduledTokens": part["step_tokens"],
        "numComputedTokens": part["computed_tokens"],
        "numGeneratedTokens": part["generated_tokens"],
        "draftTokens": part["drafts"],
    }


def _event_data(event: Record) -> Record:
    kind = event["kind"]
    if kind == "created":
        return {"type": kind, "num_blocks_per_cache_level": event["blocks_per_level"]}
    if event["snapshot"]:  # A type of its own, or its removal would read as the block's.
        return {
            "type": f"snapshot_{kind}",
            "block_hash": event["block_hash"],
            "cache_level": event["level"],
            "priority": event["priority"],
        }
    if kind == "removed":
        return {"type": kind, "block_hashes": [event["block_hash"]]}
    if kind == "updated":
        return {
            "type": kind,
            "block_hash": event["block_hash"],
            "cache_level": _change(event["old_level"], event["level"]),
            "priority": _change(event["old_priority"], event["priority"]),
        }
    block = {
        "type": "stored_block",
        "block_hash": event["block_hash"],
        "tokens": [
            {"type": "unique_token", "token_id": token, "token_extra_id": 0}
            for token in event["tokens"]
        ],
        "cache_level": event["level"],
        "priority": event["priority"],
    }
    return {"type": kind, "parent_hash": event["parent_hash"], "blocks": [block]}


def _change(old: int, new: int) -> Record | None:
    return None if old == new else {"type": "event_diff", "old_value": old, "new_value": new}
