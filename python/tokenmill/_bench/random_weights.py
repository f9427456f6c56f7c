"""Files of random weights for a model of Llama's shape."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill._bench.writing import replacing, write_text

_LLAMA_LIKE = ("llama", "mistral", "ministral", "qwen2", "qwen3")


def projection_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of every layer's seven projections, by their modules' names."""
    if config.get("model_type") not in _LLAMA_LIKE:
        raise ValueError(
            f"random weights are written for {', '.join(_LLAMA_LIKE)}, and this model's type is "
            f"{config.get('model_type')!r}"
        )

    def size(key: str, default: int | None = None) -> int:
        if type(value := config.get(key) or default) is not int or value < 1:
            raise ValueError(f"config.json: {key} must be a whole number above 0, not {value!r}")
        return value

    hidden, mlp, heads = size("hidden_size"), size("intermediate_size"), size("num_attention_heads")
    head = size("head_dim", 128 if config["model_type"] == "qwen3" else hidden // heads)
    queries, keys = head * heads, head * size("num_key_value_heads", heads)
    layer = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    return {
        f"model.layers.{index}.{name}": shape
        for index in range(size("num_hidden_layers"))
        for name, shape in layer.items()
    }


def write_random_tensors(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """A BF16 safetensors file, through which one block of values repeats. Returns their bytes."""
    import numpy as np

    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    values = np.random.default_rng(0).normal(0, 0.02, min(end, 10_000_019)).astype(np.float32)
    block = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for first in range(0, end, len(block)):
            file.write(block[: end - first])
    return end


def write_random_adapter(parent: Path, config: Mapping[str, Any], rank: int) -> Path:
    """A PEFT folder in `parent`, with this rank on all seven projections."""
    shapes: dict[str, tuple[int, ...]] = {}
    for module, (outputs, inputs) in projection_shapes(config).items():
        shapes[f"base_model.model.{module}.lora_A.weight"] = (rank, inputs)
        shapes[f"base_model.model.{module}.lora_B.weight"] = (outputs, rank)
    folder = parent / f"random-rank-{rank}"
    folder.mkdir(parents=True, exist_ok=True)
    write_random_tensors(folder / "adapter_model.safetensors", shapes)
    write_text(folder / "adapter_config.json", json.dumps({"r": rank, "lora_alpha": rank}))
    return folder
