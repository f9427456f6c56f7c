"""llama.cpp and tokenmill on the CPU, in turns: a 512-token prompt, and 128 decoded tokens.

    micromamba create -p /tmp/llama -c conda-forge 'llama.cpp=*=cpu*'
    pip install gguf safetensors torch
    python benchmarks/llama_cpp_peer.py /tmp/llama/bin/llama-bench [--threads 2 | --cpu-time]

Both get the same Llama checkpoint in BF16 and in FP16. llama.cpp also runs with and without flash
attention. Each figure is the best of its runs, because other work on a machine only slows one down.
On a busy machine --cpu-time takes one thread, and counts only the time that it ran.
"""

import argparse
import collections
import json
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from tokenmill import LLM, SamplingParams
from tokenmill._files import find_model

WORK = {"prompt": (512, 0), "decode": (0, 128)}
TYPES = {"bfloat16": gguf.GGMLQuantizationType.BF16, "float16": gguf.GGMLQuantizationType.F16}


def write_gguf(folder: Path, dtype: str, path: Path) -> None:
    """Without a tokenizer, which llama-bench does not use."""
    config = json.loads((folder / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, values in load_file(folder / "model.safetensors").items():
        target = names.get_name(name, try_suffixes=[".weight"])
        if values.ndim == 1:
            writer.add_tensor(target, values.float().numpy())
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF rotates adjacent channels.
            halves = values.unflatten(0, (-1, 2, config["hidden_size"] // heads // 2))
            values = halves.transpose(1, 2).flatten(0, 2)
        codes = values.to(getattr(torch, dtype)).contiguous().view(torch.uint8)
        writer.add_tensor(target, codes.numpy(), raw_dtype=TYPES[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_peer(command: list[str], cpu_time: bool) -> float:
    """The seconds of one repetition."""

    def run(*flags: str) -> tuple[float, float]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        words = [*command, *flags, "-o", "json"]
        [result] = json.loads(subprocess.run(words, check=True, capture_output=True).stdout)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return result["avg_ns"] / 1e9, sum(after[:2]) - sum(before[:2])

    if not cpu_time:
        return run("-r", "1")[0]
    # It reports only the time on the clock. The difference leaves out its start-up and a cold run.
    return run("--no-warmup", "-r", "2")[1] - run("--no-warmup", "-r", "1")[1]


def time_tokenmill(llm: LLM, prompt: int, decoded: int, cpu_time: bool) -> float:
    """As llama-bench does, it decodes from an empty context."""
    clock = time.process_time if cpu_time else time.perf_counter
    ids = torch.randint(llm.info["vocab_size"], (prompt or 1,)).tolist()
    started = clock()
    llm.generate(ids, SamplingParams(max_tokens=decoded or 1, ignore_eos=True), use_tqdm=False)
    return clock() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_bench", help="the path of llama-bench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    if options.cpu_time:
        options.threads = 1
    folder = find_model(options.model, None, weights=True)
    settings = {"device": "cpu", "cpu_threads": options.threads, "skip_tokenizer_init": True}
    settings["kv_cache_config"] = {"enable_block_reuse": False}
    best = collections.defaultdict(lambda: dict.fromkeys(WORK, 0.0))

    def note(name: str, work: str, seconds: float) -> None:
        best[name][work] = max(best[name][work], sum(WORK[work]) / seconds)

    for dtype in TYPES:
        with tempfile.TemporaryDirectory() as scratch, LLM(folder, dtype=dtype, **settings) as llm:
            path = Path(scratch) / "model.gguf"
            write_gguf(folder, dtype, path)
            for work, (prompt, decoded) in [*WORK.items()] * options.repeats:
                for flash in (0, 1):
                    flags = f"-m {path} -p {prompt} -n {decoded} -t {options.threads} -fa {flash}"
                    seconds = time_peer([options.llama_bench, *flags.split()], options.cpu_time)
                    note(f"llama.cpp, {dtype}{', flash attention' * flash}", work, seconds)
                seconds = time_tokenmill(llm, prompt, decoded, options.cpu_time)
                note(f"tokenmill, {dtype}", work, seconds)

    print(f"{options.model}, {options.threads} threads, tokens/s and the ratio to llama.cpp's best")
    peers = [speeds for name, speeds in best.items() if name.startswith("llama.cpp")]
    for name, speeds in sorted(best.items()):
        figures = (
            f"{work} {speed:7.1f} ({speed / max(peer[work] for peer in peers):.2f})"
            for work, speed in speeds.items()
        )
        print(f"{name:<38}", *figures, sep="  ")


if __name__ == "__main__":
    main()
