"""What a request can carry besides its prompt and its sampling."""

import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import Any

from tokenmill import _core
from tokenmill._files import find_adapter
from tokenmill._options.settings import refuse

__all__ = ["DEFAULT_REQUEST_PRIORITY", "LoRARequest", "PromptAdapterRequest"]

DEFAULT_REQUEST_PRIORITY = 0.5


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter: a PEFT folder or Hub id, tensors in memory, or only an id that is loaded.

    The id identifies it, and the name is a label. `tensors` and `config` are what PEFT's two files
    hold; the tensors are copied here.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    lora_ckpt_source: str = "hf"
    _: KW_ONLY
    tensors: InitVar[Mapping[str, Any] | None] = None
    config: InitVar[Mapping[str, Any] | None] = None
    _weights: _core.AdapterWeights | None = field(default=None, init=False, repr=False)

    def __post_init__(
        self, tensors: Mapping[str, Any] | None, config: Mapping[str, Any] | None
    ) -> None:
        _check_id(self.lora_int_id)
        if not isinstance(self.lora_path, str | os.PathLike):
            raise ValueError(f"lora_path must be a path or a Hub id, not {self.lora_path!r}")
        if self.lora_ckpt_source != "hf":
            refuse(f"lora_ckpt_source={self.lora_ckpt_source!r}")
        if tensors is None and config is None:
            return
        if self.lora_path or not isinstance(tensors, Mapping) or not isinstance(config, Mapping):
            raise ValueError("an adapter in memory takes the dicts tensors and config, and no path")
        arrays = {str(name): _as_float32(values) for name, values in tensors.items()}
        weights = _core.AdapterWeights(json.dumps(dict(config), default=_as_json), arrays)
        object.__setattr__(self, "_weights", weights)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


@dataclass(frozen=True)
class PromptAdapterRequest:
    """A prompt table: the folder or Hub id of PEFT's prompt tuning. The name and id are labels."""

    prompt_adapter_name: str
    prompt_adapter_id: int
    prompt_adapter_local_path: str | os.PathLike[str] = ""

    def __post_init__(self) -> None:
        path = self.prompt_adapter_local_path
        if not (path and isinstance(path, str | os.PathLike) and find_adapter(path).is_dir()):
            raise ValueError(f"prompt_adapter_local_path must be a PEFT folder, not {path!r}")

    @property
    def adapter_id(self) -> int:
        return self.prompt_adapter_id

    @property
    def name(self) -> str:
        return self.prompt_adapter_name

    @property
    def local_path(self) -> str:
        return os.fspath(self.prompt_adapter_local_path)


def _check_id(value: Any) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= value < 2**64:
        raise ValueError(f"lora_int_id must be an integer from 0 to 2**64 - 1, not {value!r}")


def _as_float32(values: Any) -> Any:
    import numpy as np

    if hasattr(values, "detach"):  # torch, whose bfloat16 numpy lacks
        values = values.detach().float().cpu().numpy()
    return np.ascontiguousarray(values, np.float32)


def _as_json(value: Any) -> Any:
    """PEFT's `to_dict` leaves sets in."""
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise ValueError(f"config must hold values for adapter_config.json, not {value!r}")
