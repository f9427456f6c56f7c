"""The limits on LoRA adapters."""

import os
from dataclasses import dataclass
from typing import Any

from tokenmill._options.settings import Settings, not_built, own, row

__all__ = ["LoraConfig"]


@dataclass(kw_only=True)
class LoraConfig(Settings):
    """Each cache of adapters keeps to whichever of its limits are set."""

    lora_dir: list[str | os.PathLike[str]] | str | os.PathLike[str] | None = own(
        None, "Folders or Hub ids to load at the start. Each one's id is its index"
    )
    max_lora_rank: int = row("lora.max_rank")
    lora_target_modules: list[str] | None = row("lora.modules")
    lora_extra_vocab_size: int = row("lora.extra_vocab_size")
    max_loras: int | None = row("lora.max_device_adapters")
    max_cpu_loras: int | None = row("lora.max_host_adapters")

    lora_ckpt_source: str = not_built("hf")
    trtllm_modules_to_hf_modules: Any = not_built(None, {})
    swap_gate_up_proj_lora_b_weight: bool = not_built(True)
