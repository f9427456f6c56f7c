"""What a trainer does to an `LLM` between rollouts."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, TypeAlias

from tokenmill import _core
from tokenmill._files import user_path
from tokenmill._options.llm_args import LlmArgs
from tokenmill._options.settings import refuse
from tokenmill._options.training import memory_of
from tokenmill._requests.dispatcher import Dispatcher
from tokenmill._training.tensors import as_named, stored_at, stored_in

Weights: TypeAlias = "Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str] | None"
Tags: TypeAlias = "Collection[str] | None"


class Controls:
    """A base of `LLM`. No method calls another public one, which `AsyncLLM` makes a coroutine."""

    args: LlmArgs
    _dispatcher: Dispatcher

    def __init__(self) -> None:
        self._updating = threading.Lock()  # Two callers' tensors may not interleave.
        self._paused = False  # by the user, and not for the time of an update

    def update_weights(self, weights: Weights, *, more: bool = False) -> None:
        """Replaces the named weights once the open requests have ended, and drops cached prefixes.

        `weights` is a dict, (name, tensor) pairs, or the path of safetensors. With `more`, requests
        are refused until a call without it ends the update. That call may give None.
        """
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        with self._update() as engine:
            if isinstance(pairs, str | os.PathLike):
                engine.update_weights(stored_at(user_path(pairs)), more)
            elif pairs is None or isinstance(pairs, Collection):
                engine.update_weights(list(map(as_named, () if pairs is None else pairs)), more)
            elif isinstance(pairs, Iterable):
                self._update_one_by_one(pairs, more)
            else:
                kind = type(weights).__name__
                raise TypeError(
                    f"weights must be a dict, (name, tensor) pairs or a path, not a {kind}"
                )

    @property
    def weights_version(self) -> int:
        """The number of updates that have ended."""
        return int(self._dispatcher.engine.readiness()["weights_version"])

    def reset_prefix_cache(self) -> None:
        self._engine_for("reset the prefix cache").reset_prefix_cache()

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache and the weights. Level 1 keeps a copy of the weights on the host."""
        if level not in (1, 2):
            raise ValueError(f"level must be 1 (keep the weights) or 2 (drop them), not {level!r}")
        self._engine_for("put the LLM to sleep").sleep(True, "host" if level == 1 else "discard")

    def release(self, tags: Tags = None) -> None:
        """`sleep` for the parts that the tags name. `sleep_config` may drop the weights."""
        kv_cache, weights = memory_of(tags)
        discards = self.args.sleep_config and self.args.sleep_config._discards_weights()
        engine = self._engine_for("put the LLM to sleep")
        engine.sleep(kv_cache, "stay" if not weights else "discard" if discards else "host")

    def wake_up(self, tags: Tags = None) -> None:
        """Takes back the memory of "weights", of "kv_cache", or of both."""
        self._engine_for("wake the LLM").wake_up(*memory_of(tags))

    resume = wake_up

    def is_sleeping(self) -> bool:
        state = self._dispatcher.engine.readiness()
        return bool(state["kv_cache_asleep"] or state["weights_asleep"])

    def pause_generation(self, mode: str = "abort", *, hold: bool = False) -> None:
        """Cancels the open requests, or under "wait" lets them end. Returns once none runs.

        Until `resume_generation`, new requests are refused, or with `hold` they wait.
        """
        if mode == "keep":
            refuse("mode='keep', which would end a reply on other weights than it began with,")
        if mode not in ("abort", "wait"):
            raise ValueError(f"mode must be 'abort' or 'wait', not {mode!r}")
        engine = self._engine_for("pause the LLM")
        self._paused = True
        if mode == "abort":
            for request in self._dispatcher.open_requests():
                request._aborted = True
        engine.pause(mode == "abort", hold)

    def resume_generation(self) -> None:
        engine = self._engine_for("resume the LLM")
        self._paused = False
        engine.resume()

    def is_paused(self) -> bool:
        return self._paused

    def _wait_until_idle(self) -> None:
        if not self._paused:
            for request in self._dispatcher.open_requests():
                request._wait(lambda request=request: request._ended, None)  # type: ignore[misc]

    def _engine_for(self, action: str) -> _core.Engine:
        self._dispatcher.refuse_in_processor(action)
        return self._dispatcher.engine

    @contextlib.contextmanager
    def _update(self) -> Iterator[_core.Engine]:
        """After a failure, what earlier buckets wrote is missing, so no mixture is served."""
        engine = self._engine_for("update the weights")
        with self._updating:
            try:
                yield engine
            except BaseException:
                engine.abandon_update()
                raise

    def _update_from(self, file: BinaryIO, called: str, more: bool) -> None:
        with self._update() as engine:
            engine.update_weights(stored_in(file, called), more)

    def _abandon_update(self) -> None:
        with self._updating:
            self._dispatcher.engine.abandon_update()

    def _update_one_by_one(self, pairs: Iterable[Any], more: bool) -> None:
        """A generator may gather each tensor into the memory of the one before."""
        engine = self._dispatcher.engine
        holds = not (more or self._paused)  # Other threads' requests wait, and are not refused.
        try:
            if holds:
                engine.pause(False, True)
            for pair in pairs:
                engine.update_weights([as_named(pair)], True)
            engine.update_weights([], more)
        finally:
            if holds and not self._paused:
                engine.resume()


# The methods of TensorRT-LLM's workers that trainers reach through `collective_rpc`.
WORKER_METHODS: dict[str, Any] = {
    "reset_prefix_cache": Controls.reset_prefix_cache,
    "sleep": Controls.release,
    "update_weights": Controls.update_weights,
    "wait_for_engine_idle": Controls._wait_until_idle,
    "wakeup": Controls.wake_up,
}
