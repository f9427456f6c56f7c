"""From a new process to the first token, with BF16 safetensors in the page cache.

    python benchmarks/cold_start.py [--model llama-3.1-8b]

It writes random weights of a Llama's shape to a temporary folder, so it needs that much disk.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from tokenmill._bench.presets import preset_folder
from tokenmill._bench.random_weights import projection_shapes, write_random_tensors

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


def llama_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    config = json.loads((folder / "config.json").read_text())
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{index}.{norm}"] = (hidden,)
    return {f"{name}.weight": one for name, one in (shapes | projection_shapes(config)).items()}


def write_weights(folder: Path) -> int:
    """Returns their bytes."""
    return write_random_tensors(folder / "model.safetensors", llama_shapes(folder))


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
