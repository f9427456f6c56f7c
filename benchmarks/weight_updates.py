"""What a trainer waits for between rollouts: an update from GPU tensors, sleep and waking.

    python benchmarks/weight_updates.py [--model llama-3.1-8b] [--ranks 1] [--lora]

It needs torch with CUDA, and a GPU that holds the model twice. The weights are random, and come
in BF16, so a model such as llama-3.1-8b-fp8 quantises them. Several ranks share the one GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from cold_start import llama_shapes

from tokenmill import LLM, SamplingParams
from tokenmill._bench.presets import preset_folder


def random_tensor(shape: tuple[int, ...]) -> torch.Tensor:
    values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return values.mul_(shape[-1] ** -0.5) if len(shape) > 1 else values.mul_(0.1).add_(1)


def seconds(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def free_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def reply(llm: LLM) -> list[int]:
    params = SamplingParams(max_tokens=32, ignore_eos=True, temperature=0)
    return list(llm.generate(list(range(1, 129)), params).outputs[0].token_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama-3.1-8b", help="a Llama of tokenmill bench")
    parser.add_argument("--ranks", type=int, default=1, help="of tensor parallelism")
    parser.add_argument("--lora", action="store_true", help="with a cache of adapters")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with preset_folder(options.model) as folder:
        shapes = llama_shapes(folder)
        tensors = {name: random_tensor(shape) for name, shape in shapes.items()}
        without_engine = free_bytes()
        settings = {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}
        settings |= {"tensor_parallel_size": options.ranks, "gpus_per_node": 1}
        llm = LLM(folder, device="cuda", enable_sleep=True, enable_lora=options.lora, **settings)
    with llm:
        llm.update_weights(tensors)
        expected = reply(llm)  # This captures the graphs.
        freed, wakes, updates = [], [], []
        for _ in range(options.rounds):
            awake = free_bytes()
            llm.sleep(level=2)
            freed.append((free_bytes() - awake) / (without_engine - awake))
            wakes.append(seconds(llm.wake_up))
            updates.append(seconds(llm.update_weights, tensors))
            if reply(llm) != expected:
                raise SystemExit("the reply changed after sleep")
    size = sum(tensor.nbytes for tensor in tensors.values()) / 1e9
    print(
        f"{options.model} on {torch.cuda.get_device_name()}, the median of {options.rounds} rounds"
    )
    print(f"update of all weights, {size:.1f} GB: {statistics.median(updates):.3f} s")
    print(f"memory freed by sleep without the weights: {statistics.median(freed):.1%}")
    print(f"waking, before the weights are refilled: {statistics.median(wakes):.3f} s")


if __name__ == "__main__":
    main()
