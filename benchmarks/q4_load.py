"""Start-up and memory for 4-bit checkpoints in the page cache, beside a plain read of the files.

    python benchmarks/q4_load.py awq mxfp4
    python benchmarks/q4_load.py --device cpu --layers 4 --vocabulary 1024

It writes random weights of gpt-oss-20b's shape for mxfp4, and of Qwen3-32B's for the others, so it
needs 20 GB of disk. Each start is a new process. Start-up is the time that `LLM(...)` takes, with
the default arguments on a GPU. The read is by one thread: into new memory beside the CPU, and else
through one buffer, as by `cat`. Memory is all that the process gains on the device, but for CUDA's
context, with room for one short request.
"""

import argparse
import contextlib
import ctypes
import json
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill import LLM
from tokenmill._bench.presets import CONFIGS
from tokenmill._bench.random_weights import projection_shapes

W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
SCHEMES: dict[str, Any] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "desc_act": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
    "w4a16": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": W4A16},
    },
    "nvfp4": {"quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},
}
SMALL: dict[str, Any] = {"max_batch_size": 1, "max_num_tokens": 16, "max_seq_len": 256}
SMALL["kv_cache_config"] = {"max_tokens": 256}
BLOCK_BYTES = 8 << 20
SIZES = {"U8": 1, "F8_E4M3": 1, "F16": 2, "BF16": 2, "F32": 4, "I32": 4}

# A tensor's type and shape, and the bytes that repeat through it.
Tensor = tuple[str, tuple[int, ...], bytes]
CODES = np.random.default_rng(0).bytes(BLOCK_BYTES)
FP16 = np.full(BLOCK_BYTES // 2, 2**-9, np.float16).tobytes()
BF16 = np.full(BLOCK_BYTES // 2, 0x3B00, np.uint16).tobytes()
BYTE_SCALES = bytes([118]) * BLOCK_BYTES


def packed_tensors(scheme: str, outputs: int, inputs: int) -> dict[str, Tensor]:
    if scheme == "w4a16":
        return {
            "weight_packed": ("I32", (outputs, inputs // 8), CODES),
            "weight_scale": ("F16", (outputs, inputs // 32), FP16),
        }
    if scheme == "nvfp4":
        return {
            "weight": ("U8", (outputs, inputs // 2), CODES),
            "weight_scale": ("F8_E4M3", (outputs, inputs // 16), BYTE_SCALES),
            "weight_scale_2": ("F32", (), np.float32(2**-16).tobytes()),
        }
    tensors: dict[str, Tensor] = {
        "scales": ("F16", (inputs // 128, outputs), FP16),
        "qzeros": ("I32", (inputs // 128, outputs // 8), CODES),
    }
    if scheme == "awq":
        return tensors | {"qweight": ("I32", (inputs, outputs // 8), CODES)}
    groups = np.arange(inputs, dtype=np.int32) // 128
    if scheme == "desc_act":
        np.random.default_rng(0).shuffle(groups)
    return tensors | {
        "qweight": ("I32", (inputs // 8, outputs), CODES),
        "g_idx": ("I32", (inputs,), groups.tobytes()),
    }


def qwen3_layer(config: dict[str, Any], scheme: str) -> dict[str, Tensor]:
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), config["hidden_size"])
    norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), config["head_dim"])
    layer: dict[str, Tensor] = {f"{it}.weight": ("F16", (n,), FP16) for it, n in norms.items()}
    for path, shape in projection_shapes(config | {"num_hidden_layers": 1}).items():
        module = path.removeprefix("model.layers.0.")
        layer |= {f"{module}.{name}": it for name, it in packed_tensors(scheme, *shape).items()}
    return layer


def gpt_oss_layer(config: dict[str, Any]) -> dict[str, Tensor]:
    hidden, experts, heads = (
        config[key] for key in ("hidden_size", "num_local_experts", "num_attention_heads")
    )
    queries, keys = (config["head_dim"] * it for it in (heads, config["num_key_value_heads"]))
    wide: dict[str, tuple[int, ...]] = {"self_attn.sinks": (heads,)}
    wide |= {f"{it}_layernorm.weight": (hidden,) for it in ("input", "post_attention")}
    linear = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    linear |= {f"self_attn.{it}_proj": (keys, hidden) for it in "kv"}
    for module, shape in (linear | {"mlp.router": (experts, hidden)}).items():
        wide |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    layer: dict[str, Tensor] = {name: ("BF16", shape, BF16) for name, shape in wide.items()}
    width = config["intermediate_size"]
    for name, outputs, inputs in (("gate_up", 2 * width, hidden), ("down", hidden, width)):
        module, groups = f"mlp.experts.{name}_proj", (experts, outputs, inputs // 32)
        layer[f"{module}_blocks"] = ("U8", (*groups, 16), CODES)
        layer[f"{module}_scales"] = ("U8", groups, BYTE_SCALES)
        layer[f"{module}_bias"] = ("BF16", (experts, outputs), BF16)
    return layer


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    sizes = {name: SIZES[dtype] * math.prod(shape) for name, (dtype, shape, _) in tensors.items()}
    header, end = {}, 0
    for name, (dtype, shape, _) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + sizes[name]],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, (_, _, block) in tensors.items():
            for first in range(0, sizes[name], len(block)):
                file.write(memoryview(block)[: sizes[name] - first])


def write_checkpoint(folder: Path, scheme: str, overrides: dict[str, int]) -> None:
    moe = scheme == "mxfp4"
    config = CONFIGS["gpt-oss-20b" if moe else "qwen3-32b-awq"] | overrides
    config["quantization_config"] = SCHEMES[scheme]
    dtype, values = ("BF16", BF16) if moe else ("F16", FP16)
    table: Tensor = (dtype, (config["vocab_size"], config["hidden_size"]), values)
    shards = [
        {"model.embed_tokens.weight": table},
        {"lm_head.weight": table, "model.norm.weight": (dtype, table[1][1:], values)},
    ]
    layer = gpt_oss_layer(config) if moe else qwen3_layer(config, scheme)
    for index in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{index}.{name}": it for name, it in layer.items()})
    paths = [folder / f"model-{index:05}.safetensors" for index in range(len(shards))]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_shard, paths, shards))
    files = {name: path.name for path, shard in zip(paths, shards, strict=True) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))


def read_seconds(paths: list[Path], clock: Callable[[], float], keeps: bool) -> float:
    """One thread reads the files into new memory if it `keeps` them, and else as `cat` does."""
    buffer, kept, started = bytearray(BLOCK_BYTES), [], clock()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            kept.append(file.readall() if keeps else b"")
            while file.readinto(buffer):
                pass
    return clock() - started


def start_seconds(folder: Path, clock: Callable[[], float], arguments: dict[str, Any]) -> float:
    started = clock()
    with LLM(folder, skip_tokenizer_init=True, **arguments):
        return clock() - started


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def cpu_memory(folder: Path) -> tuple[int, int, int]:
    """The bytes of the weights, of all that stays, and at the peak."""
    before = resident_bytes("VmRSS")
    with LLM(folder, device="cpu", skip_tokenizer_init=True, **SMALL) as llm:
        held, peak = (resident_bytes(field) - before for field in ("VmRSS", "VmHWM"))
        return llm.info["weight_bytes"], held, peak


def gpu_memory(folder: Path) -> tuple[int, int, int]:
    """The same, of the first GPU, which is asked every millisecond."""
    nvml, gpu = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu)):
        raise OSError("NVML found no GPU")

    def used() -> int:
        total_free_used = (ctypes.c_uint64 * 3)()
        nvml.nvmlDeviceGetMemoryInfo(gpu, total_free_used)
        return int(total_free_used[2])

    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise OSError("CUDA found no GPU")
    before = peak = used()
    with ThreadPoolExecutor(1) as pool:
        start = pool.submit(LLM, folder, device="cuda", skip_tokenizer_init=True, **SMALL)
        while wait([start], 0.001).not_done:
            peak = max(peak, used())
    with start.result() as llm:
        return llm.info["weight_bytes"], used() - before, max(peak, used()) - before


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def report(scheme: str, folder: Path, options: argparse.Namespace) -> None:
    on_cpu = options.device == "cpu"
    clock = time.process_time if options.cpu_time else time.perf_counter
    arguments = {"device": options.device} | (SMALL if on_cpu else {})
    paths = sorted(folder.glob("*.safetensors"))
    size = sum(path.stat().st_size for path in paths)
    runs = [
        (
            in_new_process(start_seconds, folder, clock, arguments),
            read_seconds(paths, clock, on_cpu),
        )
        for _ in range(options.runs)
    ]
    start, read = map(statistics.median, zip(*runs, strict=True))
    print(f"{scheme}, {size / 1e9:.1f} GB: start-up {start:.2f} s, {start / read:.2f} times a read")
    memory = in_new_process(cpu_memory if on_cpu else gpu_memory, folder)
    weights, held, peak = (it / size for it in memory)
    print(f"  times the files: weights {weights:.3f}, all {held:.3f}, peak {peak:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("schemes", nargs="*", default=SCHEMES, help=", ".join(SCHEMES))
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--layers", type=int)
    parser.add_argument("--vocabulary", type=int)
    parser.add_argument("--runs", type=int, default=3, help="whose median it gives; 0 only writes")
    parser.add_argument("--cpu-time", action="store_true", help="of all threads, for busy machines")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints for later runs")
    options = parser.parse_args()
    overrides = {"num_hidden_layers": options.layers, "vocab_size": options.vocabulary}
    if options.vocabulary:
        overrides["eos_token_id"] = 1
    for scheme in options.schemes:
        kept = options.folder
        with contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory() as parent:
            folder = Path(parent, scheme)
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / "config.json").exists():
                write_checkpoint(folder, scheme, {key: it for key, it in overrides.items() if it})
            if options.runs > 0:
                report(scheme, folder, options)


if __name__ == "__main__":
    main()
