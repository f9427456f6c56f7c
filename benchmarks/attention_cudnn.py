"""Times cuDNN's unpaged causal attention, through torch, on the prompts of bench_attention."""

import statistics
from itertools import pairwise

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

LAYERS = 32
ROTATIONS = 4
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128


def seconds_per_layer(prompts: int, tokens: int) -> float:
    """The median of five replays of a graph of all layers, after one to warm up."""
    inputs = [
        [
            torch.randn(prompts, heads, tokens, HEAD_DIM, device="cuda", dtype=torch.bfloat16)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        ]
        for _ in range(ROTATIONS)
    ]
    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        scaled_dot_product_attention(*inputs[0], is_causal=True, enable_gqa=True)
        with torch.cuda.graph(graph):
            for layer in range(LAYERS):
                scaled_dot_product_attention(
                    *inputs[layer % ROTATIONS], is_causal=True, enable_gqa=True
                )
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events)) / 1e3 / LAYERS


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    for prompts, tokens in ((1, 2048), (4, 2048), (1, 8192)):
        seconds = seconds_per_layer(prompts, tokens)
        flops = 2 * prompts * tokens * (tokens + 1) * HEADS * HEAD_DIM
        rate = flops / seconds / 1e12
        print(f"prompt-{prompts}x{tokens}: {seconds * 1e6:.1f} microseconds, {rate:.1f} TFLOP/s")


if __name__ == "__main__":
    main()
