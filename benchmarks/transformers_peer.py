"""transformers on the workloads of `tokenmill bench`, to measure it in the same run.

    python benchmarks/transformers_peer.py gpu [--model llama-3.1-8b] [--batch 512]
    python benchmarks/transformers_peer.py cpu [--model HuggingFaceTB/SmolLM2-135M-Instruct]

`gpu` times transformers alone, eagerly, on random weights made on the GPU: one stream, then one
batch. `cpu` times one stream of transformers and of tokenmill, in FP32 and BF16, in turns.
"""

import argparse
import os
import statistics
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from tokenmill import LLM, SamplingParams
from tokenmill._bench.presets import CONFIGS


class TokenClock:
    """A streamer that notes when each step's tokens reach the host; the prompt comes first."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_transformers(model: PreTrainedModel, prompts: torch.Tensor, tokens: int) -> list[float]:
    """When the prompts went in, then when each step ended."""
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)  # no end token
    clock = TokenClock()
    mask = torch.ones_like(prompts)
    model.generate(prompts, attention_mask=mask, max_new_tokens=tokens, streamer=clock)
    assert len(clock.times) == 1 + tokens
    return clock.times


def decode_speed(times: list[float]) -> float:
    """Tokens a second between the first token and the last."""
    return (len(times) - 1) / (times[-1] - times[0])


def random_model(name: str, device: str) -> PreTrainedModel:
    shape = dict(CONFIGS[name])
    del shape["torch_dtype"]
    config = AutoConfig.for_model(shape.pop("model_type"), **shape)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def on_gpu(options: argparse.Namespace) -> None:
    # cuDNN's attention builds a plan for each new length, which would halve the peer's speed.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = random_model(options.model, options.device)
    card = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(f"transformers, {options.model} BF16, random weights, {card}")

    def prompts(count: int) -> torch.Tensor:
        return torch.randint(model.config.vocab_size, (count, options.isl), device=options.device)

    time_transformers(model, prompts(1), 4)
    times = time_transformers(model, prompts(1), options.stream_osl)
    print(f"one stream, {options.isl}/{options.stream_osl}: {decode_speed(times[1:]):.1f} tok/s")
    times = time_transformers(model, prompts(options.batch), options.osl)
    speed = options.batch * options.osl / (times[-1] - times[0])
    print(f"batch {options.batch}, {options.isl}/{options.osl}: {speed:,.0f} output tok/s")


def time_tokenmill(llm: LLM, prompt: torch.Tensor, tokens: int) -> list[float]:
    params = SamplingParams(max_tokens=tokens, ignore_eos=True)
    return [time.perf_counter() for _ in llm.generate_async(prompt, params, streaming=True)]


def on_cpu(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    speeds = {}
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=getattr(torch, dtype), use_kernels=False
        )
        prompt = torch.randint(model.config.vocab_size, (1, options.isl))
        theirs, ours = [], []
        with LLM(options.model, device="cpu", dtype=dtype, cpu_threads=options.threads) as llm:
            for tokens in [4] + [options.osl] * options.repeats:  # The first turn warms up.
                theirs.append(decode_speed(time_transformers(model, prompt, tokens)[1:]))
                ours.append(decode_speed(time_tokenmill(llm, prompt[0], tokens)))
        speeds[dtype] = statistics.median(theirs[1:]), statistics.median(ours[1:])
    print(f"{options.model}, {options.isl}/{options.osl}, {options.threads} threads, decode tok/s")
    best = max(peer for peer, _ in speeds.values())
    for dtype, (peer, own) in speeds.items():
        print(
            f"{dtype:>8}: transformers {peer:.1f}, tokenmill {own:.1f} "
            f"({own / best:.2f} times transformers' faster type)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    gpu = commands.add_parser("gpu")
    gpu.set_defaults(run=on_gpu)
    gpu.add_argument("--model", choices=CONFIGS, default="llama-3.1-8b")
    gpu.add_argument("--device", default="cuda")
    gpu.add_argument("--batch", type=int, default=512)
    gpu.add_argument("--isl", type=int, default=128)
    gpu.add_argument("--osl", type=int, default=128)
    gpu.add_argument("--stream-osl", type=int, default=128)
    cpu = commands.add_parser("cpu")
    cpu.set_defaults(run=on_cpu)
    cpu.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    cpu.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    cpu.add_argument("--isl", type=int, default=128)
    cpu.add_argument("--osl", type=int, default=64)
    cpu.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    options.run(options)


if __name__ == "__main__":
    main()
