"""LoRA's settings and requests as the core takes them."""

import os
from pathlib import Path
from typing import Any

from tokenmill._files import find_adapter
from tokenmill._options.llm_args import LlmArgs
from tokenmill._options.settings import to_core
from tokenmill.executor.request import LoRARequest

# TensorRT-LLM's names. Any other is taken as the checkpoint's own.
_MODULES = {
    "attn_q": ["q_proj"],
    "attn_k": ["k_proj"],
    "attn_v": ["v_proj"],
    "attn_qkv": ["q_proj", "k_proj", "v_proj"],
    "attn_dense": ["o_proj"],
    "mlp_h_to_4h": ["gate_proj"],
    "mlp_gate": ["up_proj"],
    "mlp_4h_to_h": ["down_proj"],
    "moe_h_to_4h": ["experts.gate_proj"],
    "moe_gate": ["experts.up_proj"],
    "moe_4h_to_h": ["experts.down_proj"],
    "moe_router": ["gate"],
    "mamba_in_proj": ["in_proj"],
    "mamba_out_proj": ["out_proj"],
}


def lora_config(args: LlmArgs) -> dict[str, Any]:
    core: dict[str, Any] = to_core(args, args.lora_config, args.peft_cache_config)["lora"]
    names = core.get("modules") or []
    return core | {
        "reserve": bool(args.enable_lora or args.lora_config or args.peft_cache_config),
        "modules": [module for name in names for module in _MODULES.get(name, [name])],
    }


def listed_adapters(args: LlmArgs) -> list[LoRARequest]:
    """Those of `lora_dir`, each with its index as its id and its folder's name."""
    listed = (args.lora_config and args.lora_config.lora_dir) or []
    return [
        LoRARequest(Path(source).absolute().name, number, find_adapter(source))
        for number, source in enumerate(listed if isinstance(listed, list) else [listed])
    ]


def adapter_ref(request: LoRARequest) -> dict[str, Any]:
    if not isinstance(request, LoRARequest):
        raise TypeError(f"lora_request must be a LoRARequest, not {type(request).__name__}")
    path = os.fsencode(find_adapter(request.lora_path)) if request.lora_path else None
    return {"id": request.lora_int_id, "path": path, "weights": request._weights}
