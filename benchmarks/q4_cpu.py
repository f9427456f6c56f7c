"""4-bit weights on the CPU: memory, start-up, and decoding beside 16 bits and llama.cpp's Q4_0.

    micromamba create -p /tmp/llama -c conda-forge 'llama.cpp=*=cpu*'
    pip install gguf safetensors
    python benchmarks/q4_cpu.py [load] [decode] [--llama-bench /tmp/llama/bin/llama-bench]

The model is Llama-3.1-8B cut to a few layers and a small vocabulary, with random codes. Each figure
is the best of its runs, because other work on a machine only slows one down. On a busy machine
--cpu-time takes one thread, and counts only the time that it ran.
"""

import argparse
import concurrent.futures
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
from safetensors.numpy import save_file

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
W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
SCHEMES: dict[str, Any] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "gptq desc_act": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
    "w4a16, groups of 32": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": W4A16},
    },
    "nvfp4": {"quant_algo": "NVFP4"},
}
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.integers(-(2**31), 2**31, WIDTH * HIDDEN // 8, np.int32)


def model_config(layers: int, scheme: str) -> dict[str, Any]:
    own = {"num_hidden_layers": layers, "vocab_size": VOCAB, "eos_token_id": 1}
    own |= {"torch_dtype": "float16", "quantization_config": SCHEMES.get(scheme)}
    return CONFIGS["llama-3.1-8b"] | own | {"max_position_embeddings": 256, "rope_scaling": None}


def module_tensors(scheme: str, outputs: int, inputs: int) -> dict[str, Any]:
    def words(rows: int, cols: int) -> Any:
        return NOISE[: rows * cols].reshape(rows, cols)

    def scales(rows: int, cols: int) -> Any:
        return np.full((rows, cols), 2**-9, np.float16)

    if scheme.startswith("w4a16"):
        return {
            "weight_packed": words(outputs, inputs // 8),
            "weight_scale": scales(outputs, inputs // 32),
        }
    groups = inputs // 128
    tensors = {"scales": scales(groups, outputs), "qzeros": words(groups, outputs // 8)}
    if scheme == "awq":
        return tensors | {"qweight": words(inputs, outputs // 8)}
    order = (
        np.random.default_rng(0).permutation(inputs) if "desc_act" in scheme else np.arange(inputs)
    )
    return tensors | {
        "qweight": words(inputs // 8, outputs),
        "g_idx": (order // 128).astype(np.int32),
    }


def write_checkpoint(folder: Path, layers: int, scheme: str) -> None:
    table, ones = np.ones((VOCAB, HIDDEN), np.float16), np.ones(HIDDEN, np.float16)
    tensors = {
        "model.embed_tokens.weight": table,
        "lm_head.weight": table,
        "model.norm.weight": ones,
    }
    for layer in range(layers):
        tensors |= {f"model.layers.{layer}.{norm}.weight": ones for norm in NORMS}
        for module, (_, outputs, inputs) in MODULES.items():
            own = module_tensors(scheme, outputs, inputs).items()
            tensors |= {f"model.layers.{layer}.{module}.{name}": it for name, it in own}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model_config(layers, scheme)))


def open_llm(folder: Path, threads: int, **arguments: Any) -> LLM:
    limits = {"max_batch_size": 1, "max_num_tokens": 16, "kv_cache_config": {"max_tokens": 256}}
    return LLM(
        folder, device="cpu", cpu_threads=threads, skip_tokenizer_init=True, **limits, **arguments
    )


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def load_once(folder: Path, threads: int, clock: Callable[[], float]) -> tuple[float, ...]:
    """The seconds of a read into new memory and of a start; then its lasting and its peak bytes."""
    started = clock()
    (folder / "model.safetensors").read_bytes()
    read = clock() - started
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, started = resident_bytes("VmRSS"), clock()
    with open_llm(folder, threads):
        seconds = clock() - started
        return read, seconds, resident_bytes("VmRSS") - before, resident_bytes("VmHWM") - before


def report_loading(layers: int, threads: int, clock: Callable[[], float]) -> None:
    for scheme in list(SCHEMES)[:4]:
        with (
            tempfile.TemporaryDirectory() as name,
            concurrent.futures.ProcessPoolExecutor(1) as pool,
        ):
            folder = Path(name)
            write_checkpoint(folder, layers, scheme)
            size = (folder / "model.safetensors").stat().st_size
            runs = [pool.submit(load_once, folder, threads, clock).result() for _ in range(2)]
        read, start = (min(run[i] for run in runs) for i in (0, 1))
        print(
            f"{scheme:<20} {size / 1e6:.0f} MB: memory {runs[0][2] / size:.3f} and peak "
            f"{runs[0][3] / size:.3f} times that; start {start:.2f} s, {start / read:.2f} times a "
            "read from the page cache"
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
        for scheme in ["16 bits", *SCHEMES]:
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
    parser.add_argument("parts", nargs="*", default=["load", "decode"], help="load, decode or both")
    parser.add_argument("--llama-bench", help="the path of llama-bench")
    parser.add_argument("--layers", type=int, default=2, help="to decode; three times as many load")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    if options.cpu_time:
        options.threads = 1
    clock = time.process_time if options.cpu_time else time.perf_counter
    if "load" in options.parts:
        report_loading(3 * options.layers, options.threads, clock)
    if "decode" in options.parts:
        report_decoding(options, clock)


if __name__ == "__main__":
    main()
