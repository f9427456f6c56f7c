"""The limits on LoRA adapters."""

import os
from dataclasses import dataclass
from typing import Any

from tokenmill._options.settings import Settings, not_built, within

__all__ = ["LoraConfig"]


@dataclass(kw_only=True)
class LoraConfig(Settings):
    """docs/lora.md says what each field does."""

    lora_dir: list[str | os.PathLike[str]] | str | os.PathLike[str] | None = None
    max_lora_rank: int = within(64, 1, 256)
    lora_target_modules: list[str] | None = None
    max_loras: int | None = within(None, 1, 4096)
    max_cpu_loras: int | None = within(None, 1)

    lora_ckpt_source: str = not_built("hf")
    trtllm_modules_to_hf_modules: Any = not_built(None, {})
    swap_gate_up_proj_lora_b_weight: bool = not_built(True)
