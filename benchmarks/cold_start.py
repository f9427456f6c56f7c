"""From a new process to the first token, with BF16 safetensors in the page cache.

    python benchmarks/cold_start.py [--model llama-3.1-8b]

It writes random weights of a Llama's shape to a temporary folder, so it needs that much disk.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill._bench.presets import preset_folder

CHILD = """
import sys, time
from tokenmill import LLM, SamplingParams

params = SamplingParams(max_tokens=16, ignore_eos=True)
with LLM(sys.argv[1], skip_tokenizer_init=True) as llm:
    times = []
    for request in range(10):
        start = time.time()
        stream = llm.generate_async([request + 1] * 128, params, streaming=True)
        times.append([start, *(time.time() for _ in stream)])
first, tenth = (1000 * (one[-1] - one[0]) for one in (times[0], times[-1]))
print(f"process start to the first token: {times[0][1] - float(sys.argv[2]):.2f} s")
print(f"a request of 128/16: the first {first:.1f} ms, the tenth {tenth:.1f} ms")
"""


def tensor_shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden], "model.norm": [hidden]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = [config["vocab_size"], hidden]
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "mlp.gate_proj": [mlp, hidden],
        "mlp.up_proj": [mlp, hidden],
        "mlp.down_proj": [hidden, mlp],
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def write_weights(folder: Path) -> int:
    """Returns their bytes. One block of random values repeats through all the tensors."""
    header, end = {}, 0
    for name, shape in tensor_shapes(json.loads((folder / "config.json").read_text())).items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    values = np.random.default_rng(0).normal(0, 0.02, 10_000_019).astype(np.float32)
    block = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for first in range(0, end, len(block)):
            file.write(block[: end - first])
    return end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama-3.1-8b", help="a Llama of tokenmill bench")
    options = parser.parse_args()
    with preset_folder(options.model) as folder:
        print(
            f"{options.model}, {write_weights(folder) / 1e9:.1f} GB of random weights", flush=True
        )
        subprocess.run([sys.executable, "-c", CHILD, str(folder), str(time.time())], check=True)


if __name__ == "__main__":
    main()
