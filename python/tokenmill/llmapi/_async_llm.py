"""The `AsyncLLM` class."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn

from tokenmill._options.llm_args import LlmArgs
from tokenmill.llmapi.llm import LLM

_PLACEMENT = ("placement_groups", "placement_bundle_indices", "per_worker_gpu_share")


def _on_a_thread(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        import asyncio  # Slow to import, and of no use for an LLM.

        return await asyncio.to_thread(method, *args, **kwargs)

    return awaited


class AsyncLLM(LLM):
    """An `LLM` that loads when it is awaited, and whose controls for trainers are coroutines.

    The fields of `RayPlacementConfig` are keywords too, and make Ray the orchestrator.
    """

    _loaded = False

    def __init__(self, model: Any, tokenizer: Any = None, **kwargs: Any) -> None:
        placement = {name: kwargs.pop(name, None) for name in _PLACEMENT}
        if any(value is not None for value in placement.values()):
            if kwargs.get("ray_placement_config") is not None:
                raise ValueError(f"give ray_placement_config or {', '.join(_PLACEMENT)}, not both")
            kwargs = {"orchestrator_type": "ray", **kwargs, "ray_placement_config": placement}
        self._arguments = {"model": model, "tokenizer": tokenizer, **kwargs}
        self.args = LlmArgs._from_mapping(self._arguments)
        self._loading = threading.Lock()

    def _load(self) -> AsyncLLM:
        with self._loading:
            if not self._loaded:
                super().__init__(**self._arguments)
                self._loaded = True
        return self

    setup_async = _on_a_thread(_load)
    update_weights = _on_a_thread(LLM.update_weights)
    reset_prefix_cache = _on_a_thread(LLM.reset_prefix_cache)
    sleep = _on_a_thread(LLM.sleep)
    wake_up = _on_a_thread(LLM.wake_up)
    release = _on_a_thread(LLM.release)
    resume = _on_a_thread(LLM.resume)
    pause_generation = _on_a_thread(LLM.pause_generation)
    resume_generation = _on_a_thread(LLM.resume_generation)
    collective_rpc = _on_a_thread(LLM.collective_rpc)

    def shutdown(self) -> None:
        if "_finalizer" in vars(self):
            super().shutdown()

    def __getattr__(self, name: str) -> Any:
        hint = "" if self._loaded else " before it is loaded: write `llm = await AsyncLLM(...)`"
        raise AttributeError(f"an AsyncLLM has no {name!r}{hint}")

    def __await__(self) -> Generator[Any, None, AsyncLLM]:
        loading: Coroutine[Any, Any, AsyncLLM] = self.setup_async()
        return loading.__await__()

    def __enter__(self) -> NoReturn:
        raise TypeError("an AsyncLLM needs `async with`")

    async def __aenter__(self) -> AsyncLLM:
        return await self

    async def __aexit__(self, *exception: object) -> None:
        await _on_a_thread(self.shutdown)()
