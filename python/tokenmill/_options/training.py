"""The arguments with which a trainer shares its GPUs with the engine."""

import enum
import reprlib
from dataclasses import dataclass
from typing import Any

from tokenmill._options.settings import Settings, no_effect, own

_RESTORE_MODES = ("NONE", "MEMSET", "CPU", "PINNED")


class ExecutorMemoryType(str, enum.Enum):
    """TensorRT-LLM's tags for the parts of an engine's memory."""

    KV_CACHE = "kv_cache"
    MODEL_ENGINE_MAIN = "model"
    MODEL_WEIGHTS_MAIN = "model_weights"
    MODEL_ENGINE_DRAFT = "draft_model"
    MODEL_WEIGHTS_DRAFT = "draft_model_weights"
    MODEL_EXTRA = "model_extra"
    EXTRA_RESOURCES = "executor_extra"
    SAMPLER = "sampler"
    DRAFTER = "drafter"
    GUIDED_DECODER = "guided_decoder"
    SPEC_RESOURCES = "spec_resource_manager"


_TAGS = ("weights", *(kind.value for kind in ExecutorMemoryType))  # The first is vLLM's.


def memory_of(tags: Any) -> tuple[bool, bool]:
    """Whether the tags name the KV cache, and the weights. None names both.

    The parts that other tags name are freed with one of these two.
    """
    if tags is None:
        return True, True
    if not isinstance(tags, list | tuple | set | frozenset):
        raise ValueError(f"tags must be a list, such as ['kv_cache'], not {reprlib.repr(tags)}")
    for tag in tags:
        if tag not in _TAGS:
            raise ValueError(f"there is no tag {reprlib.repr(tag)}: they are {', '.join(_TAGS)}")
    return "kv_cache" in tags, any(tag in ("weights", "model", "model_weights") for tag in tags)


@dataclass(kw_only=True)
class SleepConfig(Settings):
    """What `release` does with the content of the memory that it frees."""

    restore_modes: dict[str, Any] = own(
        dict, "By tag. `NONE` or `MEMSET` discards the weights, and `CPU` or `PINNED` keeps them"
    )

    def _check_together(self) -> None:
        modes = {tag: getattr(mode, "name", mode) for tag, mode in self.restore_modes.items()}
        memory_of(list(modes))
        for mode in modes.values():
            if mode not in _RESTORE_MODES:
                known = ", ".join(_RESTORE_MODES)
                raise ValueError(f"SleepConfig.restore_modes takes {known}, not {mode!r}")
        if modes.get("kv_cache") in ("CPU", "PINNED"):
            raise NotImplementedError("SleepConfig.restore_modes cannot keep the KV cache")
        self.restore_modes = modes

    def _discards_weights(self) -> bool:
        """The narrowest tag decides."""
        stated = filter(None, map(self.restore_modes.get, ("model_weights", "weights", "model")))
        return next(stated, None) in ("NONE", "MEMSET")


@dataclass(kw_only=True)
class RayPlacementConfig(Settings):
    """Where the ranks run under Ray."""

    placement_groups: list[Any] | None = own(None, "Your own, in place of a new one")
    placement_bundle_indices: list[list[int]] | None = own(
        None, "For each group, the bundles that get a rank"
    )
    per_worker_gpu_share: float | None = own(
        None, "The share of its GPU that a rank asks Ray for", range=(0, 1, True)
    )

    defer_workers_init: bool = no_effect(False)

    def _check_together(self) -> None:
        groups, indices = self.placement_groups, self.placement_bundle_indices
        if (groups and len(groups)) != (indices and len(indices)):
            raise ValueError("placement_bundle_indices needs one list for each of placement_groups")
