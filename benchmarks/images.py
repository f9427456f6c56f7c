"""Images on Qwen3-VL-8B's shape, with random weights: the tower, first tokens, and text alone.

    python benchmarks/images.py                 # on a GPU
    python benchmarks/images.py --device cpu --layers 3 --side 128 --runs 2   # only to try it

It downloads nothing, and only `--parts tower` needs torch and transformers.
Both towers' times end with the features on the GPU, where the language model reads them. Ours
starts with the upload of the pixels, and transformers' with patches that are on the GPU already.
"""

import argparse
import functools
import io
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
from PIL import Image

from tokenmill import LLM, MultimodalEncoder, SamplingParams, _core

TEXT = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
TEXT |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
TOWER |= {"num_position_embeddings": 2304, "out_hidden_size": 4096}
PIXELS = {"size": {"shortest_edge": 2**12, "longest_edge": 2**24}, "image_mean": [0.5] * 3}
PIXELS |= {"image_std": [0.5] * 3}
PLACEHOLDER = [151652, 151655, 151653]
PARTS = ["first-token", "text", "tower"]
QUESTION_TOKENS = 130  # about 100 words


def write_models(folder: Path, layers: int | None) -> dict[str, Any]:
    """Into `vision` and `text`. Returns the tower's config."""
    text = TEXT | {"num_hidden_layers": layers or 36, "max_position_embeddings": 8192}
    text |= {"rope_theta": 5e6, "rms_norm_eps": 1e-6}
    tower = TOWER | {"depth": layers or 27}
    tower["deepstack_visual_indexes"] = [0] if layers else [8, 16, 24]
    configs = {
        "text": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], **text},
        "vision": {
            "model_type": "qwen3_vl",
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "text_config": text | {"model_type": "qwen3_vl_text", "rope_scaling": ROPE},
            "vision_config": tower,
        },
    }
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    (folder / "vision/preprocessor_config.json").write_text(json.dumps(PIXELS))
    return tower


def jpeg(side: int, seed: int) -> bytes:
    """Smooth with a little grain, so that its size is a photo's."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 240, (32, 32, 3), np.uint8)).resize((side, side))
    grain = random.integers(0, 8, (side, side, 3), np.uint8)
    Image.fromarray(np.minimum(coarse, 247) + grain).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def milliseconds(work: Callable[[int], object], runs: int) -> float:
    """The median, after one run to warm up."""
    times = []
    for run in range(runs + 1):
        start = time.perf_counter()
        work(run)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def tower_flops(tower: dict[str, Any], patches: int) -> int:
    width, merged = tower["hidden_size"], 4 * tower["hidden_size"]
    block = 4 * width**2 + 2 * width * tower["intermediate_size"] + 2 * patches * width
    mergers = 1 + len(tower["deepstack_visual_indexes"])
    merger = merged * (merged + tower["out_hidden_size"]) // 4
    return 2 * patches * (1536 * width + tower["depth"] * block + mergers * merger)


def gpu_milliseconds(work: Callable[[int], object], runs: int) -> float:
    """The median time from a run's first copy or kernel to the last before its result is read."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for run in range(runs + 1):
            work(run)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder) / "trace.json"))
        events = json.loads(path.read_text())["traceEvents"]
    events = [one for one in events if one.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    events.sort(key=lambda one: one["ts"])
    parts = itertools.groupby(events, lambda one: "DtoH" in one["name"])
    spans = [list(part) for is_result, part in parts if not is_result]
    times = [max(one["ts"] + one["dur"] for one in span) - span[0]["ts"] for span in spans]
    return float(statistics.median(times[1:])) / 1000


def time_towers(folder: Path, tower: dict[str, Any], common: dict[str, Any], options: Any) -> None:
    import torch
    from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel

    on_gpu = options.device == "cuda"
    grid = (1, options.side // 16, options.side // 16)
    pixels = np.random.default_rng(0).bytes(3 * options.side**2)
    content = _core.SegmentContent.of_pixels([pixels], [2 / 255] * 3, [-1] * 3, grid)
    with MultimodalEncoder(folder, **common) as encoder:
        clock = gpu_milliseconds if on_gpu else milliseconds
        ours = clock(lambda _: encoder._tower.encode(content), options.runs)
    with torch.device(options.device), torch.no_grad():
        peer = Qwen3VLVisionModel(Qwen3VLVisionConfig(**tower)).to(torch.bfloat16).eval()
        patches, grids = torch.randn(grid[1] * grid[2], 1536).bfloat16(), torch.tensor([grid])

        def run_peer(_: int) -> None:
            peer(patches, grids)
            if on_gpu:
                torch.cuda.synchronize()

        theirs = milliseconds(run_peer, options.runs)
    rate = tower_flops(tower, len(patches)) / ours / 1e9
    print(f"The tower: {ours:.1f} ms, {rate:.0f} TFLOP/s")
    print(f"transformers' tower: {theirs:.1f} ms, {theirs / ours:.2f} times as long")


def time_first_tokens(llm: LLM, options: Any) -> None:
    files = [jpeg(options.side, seed) for seed in range(options.runs + 2)]
    random = np.random.default_rng(0)

    def ask(image: object) -> object:
        ids = PLACEHOLDER + random.integers(100_000, size=QUESTION_TOKENS).tolist()
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": [image]}}
        return llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)

    print(f"The engine's first request: {1000 * timeit(lambda: ask(files.pop()), number=1):.1f} ms")
    for form, read in [
        ("bytes", bytes),
        ("a PIL image", lambda file: Image.open(io.BytesIO(file))),
    ]:
        new = milliseconds(lambda run, read=read: ask(read(files[run])), options.runs)
        known = read(files[-1])
        again = milliseconds(lambda _, known=known: ask(known), options.runs)
        print(f"A new JPEG as {form} and a question, to the first token: {new:.1f} ms")
        print(f"A second question about it: {again:.1f} ms")


def time_text(beside_tower: LLM, alone: LLM, options: Any) -> None:
    """The two take turns, so that the GPU's clock drifts alike for both."""
    length = 64 if options.device == "cuda" else 4
    params = SamplingParams(max_tokens=length, ignore_eos=True)
    random = np.random.default_rng(0)
    for count in (1, length):
        times: dict[LLM, list[float]] = {beside_tower: [], alone: []}
        for run in range(1 + min(options.runs, 3)):
            prompts = random.integers(100_000, size=(count, length))
            for llm in list(times)[:: 1 if run % 2 else -1]:
                work = functools.partial(llm.generate, prompts, params, use_tqdm=False)
                times[llm].append(1000 * timeit(work, number=1))
        ours, plain = (statistics.median(one[1:]) for one in times.values())
        print(f"Text at batch {count}: {ours:.1f} ms, {ours / plain:.1%} of Qwen3's {plain:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--side", type=int, default=1024, help="in pixels, a multiple of 32")
    parser.add_argument("--layers", type=int, help="of the tower and of the text model")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    common = {"device": options.device, "dtype": "bfloat16", "load_format": "dummy"}
    common |= {"skip_tokenizer_init": True}
    cache = {"max_tokens": 80_000 if options.device == "cuda" else 4096}  # so that two models fit
    with tempfile.TemporaryDirectory() as name:
        tower = write_models(folder := Path(name), options.layers)
        if {"first-token", "text"} & set(options.parts):
            with LLM(folder / "vision", kv_cache_config=cache, **common) as llm:
                if "first-token" in options.parts:
                    time_first_tokens(llm, options)
                if "text" in options.parts:
                    with LLM(folder / "text", kv_cache_config=cache, **common) as alone:
                        time_text(llm, alone, options)
        if "tower" in options.parts:
            time_towers(folder / "vision", tower, common, options)


if __name__ == "__main__":
    main()
