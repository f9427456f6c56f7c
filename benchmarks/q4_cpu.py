"""Decoding with 4-bit weights on the CPU, beside 16 bits and llama.cpp's Q4_0.

    micromamba create -p /tmp/llama -c conda-forge 'llama.cpp=*=cpu*'
    pip install gguf
    python benchmarks/q4_cpu.py [--llama-bench /tmp/llama/bin/llama-bench]

The model is Llama-3.1-8B cut to a few layers and a small vocabulary, with random codes. Each figure
is the best of its runs, because other work on a machine only slows one down. On a busy machine
--cpu-time takes one thread, and counts only the time that it ran.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from q4_load import SCHEMES

from tokenmill import LLM, SamplingParams
from tokenmill._bench.presets import CONFIGS

HIDDEN, WIDTH, KV_WIDTH, VOCAB = 4096, 14336, 1024, 1024
TOKENS = 8  # decoded in a run
# Each layer's modules, with their names in GGUF, outputs and inputs.
MODULES = {
    "self_attn.q_proj": ("attn_q", HIDDEN, HIDDEN),
    "self_attn.k_proj": ("attn_k", KV_WIDTH, HIDDEN),
    "self_attn.v_proj": ("attn_v", KV_WIDTH, HIDDEN),
    "self_attn.o_proj": ("attn_output", HIDDEN, HIDDEN),
    "mlp.gate_proj": ("ffn_gate", WIDTH, HIDDEN),
    "mlp.up_proj": ("ffn_up", WIDTH, HIDDEN),
    "mlp.down_proj": ("ffn_down", HIDDEN, WIDTH),
}
NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.integers(-(2**31), 2**31, WIDTH * HIDDEN // 8, np.int32)


def model_config(layers: int, scheme: str) -> dict[str, Any]:
    own = {"num_hidden_layers": layers, "vocab_size": VOCAB, "eos_token_id": 1}
    own |= {"torch_dtype": "float16", "quantization_config": SCHEMES.get(scheme)}
    return CONFIGS["llama-3.1-8b"] | own | {"max_position_embeddings": 256, "rope_scaling": None}


def open_llm(folder: Path, threads: int, **arguments: Any) -> LLM:
    limits = {"max_batch_size": 1, "max_num_tokens": 16, "kv_cache_config": {"max_tokens": 256}}
    return LLM(
        folder, device="cpu", cpu_threads=threads, skip_tokenizer_init=True, **limits, **arguments
    )


def write_q4_0(path: Path, layers: int) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(256)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCAB)
    writer.add_tokenizer_model("none")
    for name in ("token_embd", "output"):
        writer.add_tensor(f"{name}.weight", RANDOM.normal(size=(VOCAB, HIDDEN)).astype(np.float16))
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    blocks = np.empty((WIDTH * HIDDEN // 32, 9), np.float16)  # a scale, and 32 codes
    blocks[:, 0], blocks[:, 1:] = 2**-9, NOISE.view(np.float16).reshape(-1, 8)
    for layer in range(layers):
        for norm in NORMS.values():
            writer.add_tensor(f"blk.{layer}.{norm}.weight", np.ones(HIDDEN, np.float32))
        for name, outputs, inputs in MODULES.values():
            rows = blocks[: outputs * inputs // 32].view(np.uint8).reshape(outputs, -1)
            writer.add_tensor(
                f"blk.{layer}.{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer_rate(options: argparse.Namespace, path: Path) -> float:
    def run(tokens: int) -> tuple[float, float]:
        flags = f"-m {path} -p 0 -n {tokens} -t {options.threads} -r 2 -o json".split()
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        output = subprocess.run([options.llama_bench, *flags], check=True, capture_output=True)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        return max(json.loads(output.stdout)[0]["samples_ts"]), seconds

    if not options.cpu_time:
        return run(TOKENS)[0]
    return 2 * TOKENS / (run(TOKENS + 1)[1] - run(1)[1])  # The difference leaves out its start-up.


def report_decoding(options: argparse.Namespace, clock: Callable[[], float]) -> None:
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True, detokenize=False)
    rates: dict[str, float] = {}

    def note(name: str, rate: float) -> None:
        rates[name] = rate
        print(f"{name:<20} {rate:6.1f} tokens/s, {rate / rates['16 bits']:.2f} times 16 bits")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for scheme in ["16 bits", *(it for it in SCHEMES if it != "mxfp4")]:
            (folder / "config.json").write_text(json.dumps(model_config(options.layers, scheme)))
            with open_llm(folder, options.threads, load_format="dummy") as llm:
                seconds = []
                for _ in range(3):
                    started = clock()
                    llm.generate([2], params, use_tqdm=False)
                    seconds.append(clock() - started)
            note(scheme, TOKENS / min(seconds))
        if options.llama_bench:
            write_q4_0(folder / "model.gguf", options.layers)
            note("llama.cpp, Q4_0", peer_rate(options, folder / "model.gguf"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-bench", help="the path of llama-bench")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    if options.cpu_time:
        options.threads = 1
    clock = time.process_time if options.cpu_time else time.perf_counter
    report_decoding(options, clock)


if __name__ == "__main__":
    main()
