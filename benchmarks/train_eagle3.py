"""Trains an Eagle3 head on text that the engine generates, and measures it on other prompts.

    python benchmarks/train_eagle3.py OUTPUT_FOLDER [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The model is a Llama without biases or RoPE scaling. Training needs torch and safetensors, and with
the defaults about 20 GB on the GPU, where the model's hidden states for all the text are kept.
"""

import argparse
import itertools
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from speculation import PROMPTS, SMOLLM2, loops
from torch import nn
from torch.nn import functional

from tokenmill import LLM, SamplingParams
from tokenmill._files import find_model
from tokenmill.llmapi import Eagle3DecodingConfig

DRAFTS = 3
ROPE_THETA = 10000.0  # The head's.
TEMPERATURE = 0.7  # Of the text, and of the distributions that the head learns.
PEAK_RATE = 2e-3
WARM_UP_STEPS = 50
START = time.monotonic()


def report(news: str) -> None:
    print(f"{time.monotonic() - START:5.1f} s: {news}", flush=True)


def chats(topics: str, questions: str) -> list[list[dict[str, str]]]:
    """In an order of which any beginning is a fair sample."""
    pairs = list(itertools.product(PROMPTS[topics], PROMPTS[questions]))
    random.Random(0).shuffle(pairs)
    return [[{"role": "user", "content": question.format(topic)}] for topic, question in pairs]


def open_llm(options: argparse.Namespace, batch: int, **arguments: Any) -> LLM:
    longest = 96 + options.tokens
    cache = {"max_tokens": batch * (longest + 64)}
    limits = {"max_seq_len": longest, "max_batch_size": batch, "kv_cache_config": cache}
    return LLM(options.model, device=options.device, **limits, **arguments)


def generate_text(options: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Padded token ids, and which of them were generated."""
    prompts = chats("training_topics", "questions")[: options.prompts]
    settings = {"max_tokens": options.tokens, "temperature": TEMPERATURE, "n": options.replies}
    params = [
        SamplingParams(seed=seed, detokenize=False, **settings) for seed in range(len(prompts))
    ]
    with open_llm(options, 1024 if options.device == "cuda" else 32) as llm:
        report("the engine has started")
        results = llm.chat(prompts, params, use_tqdm=False)
    pairs = [
        (result.prompt_token_ids, output.token_ids)
        for result in results
        for output in result.outputs
        if not loops(output.token_ids)
    ]
    longest = max(len(prompt) + len(output) for prompt, output in pairs)
    # The head gets a multiple of 16 rows, which attention kernels prefer.
    ids = np.zeros((len(pairs), -(-longest // 16) * 16 + DRAFTS + 1), np.int64)
    generated = np.zeros(ids.shape, bool)
    for row, (prompt, output) in enumerate(pairs):
        ids[row, : len(prompt) + len(output)] = prompt + output
        generated[row, len(prompt) : len(prompt) + len(output)] = True
    report(f"generated {generated.sum():,} tokens in {len(pairs):,} replies that do not loop")
    return torch.from_numpy(ids), torch.from_numpy(generated)


class Rope:
    def __init__(self, theta: float, head_size: int, positions: int, like: torch.Tensor) -> None:
        self.head_size = head_size
        rates = theta ** (-torch.arange(0, head_size, 2) / head_size)
        angles = torch.arange(positions)[:, None] * rates
        self.cos = angles.cos().repeat(1, 2).to(like)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(like)

    def split(self, x: torch.Tensor, first_position: int | None = None) -> torch.Tensor:
        """Into heads, which are rotated if they have positions."""
        x = x.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        if first_position is None:
            return x
        rows = slice(first_position, first_position + x.shape[2])
        return x * self.cos[rows] + x.roll(self.head_size // 2, -1) * self.sin[rows]


class Target:
    """The model in torch. Importing transformers would take longer than running this."""

    def __init__(self, folder: Path, device: str, positions: int) -> None:
        self.config = config = json.loads((folder / "config.json").read_text())
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        self.weights = {
            name.removeprefix("model.").removesuffix(".weight"): values.to(device, dtype)
            for file in folder.glob("*.safetensors")
            for name, values in load_file(file).items()
        }
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
        if config["model_type"] != "llama" or scaled or any(".bias" in it for it in self.weights):
            raise SystemExit(f"{folder} is not a Llama without biases or RoPE scaling")
        self.embedding = self.weights["embed_tokens"]
        self.head = self.weights.get("lm_head", self.embedding)
        self.head_size = (
            len(self.weights["layers.0.self_attn.q_proj"]) // config["num_attention_heads"]
        )
        theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        self.rope = Rope(theta, self.head_size, positions, self.embedding)

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], self.config["rms_norm_eps"])

    def layer(self, name: str, x: torch.Tensor) -> torch.Tensor:
        def project(module: str, inputs: torch.Tensor) -> torch.Tensor:
            return functional.linear(inputs, self.weights[f"{name}.{module}_proj"])

        y = self.norm(f"{name}.input_layernorm", x)
        queries, keys = (self.rope.split(project(f"self_attn.{it}", y), 0) for it in "qk")
        values = self.rope.split(project("self_attn.v", y))
        keys, values = (
            it.repeat_interleave(queries.shape[1] // it.shape[1], 1) for it in (keys, values)
        )
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + project("self_attn.o", mixed.transpose(1, 2).flatten(2))
        y = self.norm(f"{name}.post_attention_layernorm", x)
        return x + project(
            "mlp.down", functional.silu(project("mlp.gate", y)) * project("mlp.up", y)
        )

    def states(self, ids: torch.Tensor, batch: int) -> torch.Tensor:
        """[sequences, tokens, 4, hidden]: the three that a head reads, then the normed last."""
        layers = self.config["num_hidden_layers"]
        aux_layers = [2, layers // 2, layers - 3]
        states = self.embedding.new_empty(*ids.shape, 4, self.embedding.shape[1])
        for tokens, out in zip(ids.split(batch), states.split(batch), strict=True):
            x = self.embedding[tokens]
            for layer in range(layers):
                for place in (place for place, aux in enumerate(aux_layers) if aux == layer):
                    out[:, :, place] = x
                x = self.layer(f"layers.{layer}", x)
            out[:, :, 3] = self.norm("norm", x)
        return states


class Head(nn.Module):
    """Its parameters have a checkpoint's names. It has `fc_norm` and `norm_output`."""

    def __init__(self, target: Target, vocabulary: torch.Tensor, rows: int) -> None:
        super().__init__()
        config = target.config
        hidden, width = config["hidden_size"], config["intermediate_size"]

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False)

        def norm() -> nn.RMSNorm:
            return nn.RMSNorm(hidden, config["rms_norm_eps"])

        attention = {f"{name}_proj": linear(2 * hidden, hidden) for name in "qkv"}
        mlp = {f"{name}_proj": linear(hidden, width) for name in ("gate", "up")}
        self.fc_norm = nn.ModuleList(norm() for _ in range(3))
        self.fc = linear(3 * hidden, hidden)
        self.midlayer = nn.ModuleDict(
            {
                "input_layernorm": norm(),
                "hidden_norm": norm(),
                "self_attn": nn.ModuleDict(attention | {"o_proj": linear(hidden, hidden)}),
                "post_attention_layernorm": norm(),
                "mlp": nn.ModuleDict(mlp | {"down_proj": linear(width, hidden)}),
            }
        )
        self.norm = norm()
        self.lm_head = linear(hidden, len(vocabulary))
        self.lm_head.weight.data.copy_(target.head[vocabulary])
        self.register_buffer("d2t", vocabulary.cpu() - torch.arange(len(vocabulary)))

        head_size = hidden // config["num_attention_heads"]
        self.rope = Rope(ROPE_THETA, head_size, rows + DRAFTS, target.embedding)
        own = torch.eye(rows, dtype=torch.bool, device=vocabulary.device)
        earlier = torch.ones_like(own).tril()
        self.masks = [torch.cat([earlier, *[own] * depth], 1) for depth in range(DRAFTS)]

    def forward(self, features: torch.Tensor, embeddings: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yields each depth's logits. Row i at depth d reads token i + 1 + d, and attends as it
        will in the engine: to rows up to i at depth 0, and to its own row at the other depths."""
        layer, attention, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        rows = features.shape[1]
        normed = [norm(features[:, :, aux].float()) for aux, norm in enumerate(self.fc_norm)]
        state = self.fc(torch.cat(normed, -1)).float()
        tokens = layer.input_layernorm(embeddings.float())
        keys, values = [], []
        for depth, mask in enumerate(self.masks):
            both = torch.cat([tokens[:, 1 + depth :][:, :rows], layer.hidden_norm(state)], -1)
            keys.append(self.rope.split(attention.k_proj(both), depth))
            values.append(self.rope.split(attention.v_proj(both)))
            queries = self.rope.split(attention.q_proj(both), depth)
            mixed = functional.scaled_dot_product_attention(
                queries, torch.cat(keys, 2), torch.cat(values, 2), mask
            )
            x = state + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            y = layer.post_attention_layernorm(x)
            state = self.norm(x + mlp.down_proj(functional.silu(mlp.gate_proj(y)) * mlp.up_proj(y)))
            yield self.lm_head(state)


def train(options: argparse.Namespace, ids: torch.Tensor, generated: torch.Tensor) -> None:
    device, on_gpu = options.device, options.device == "cuda"
    torch.backends.cuda.enable_cudnn_sdp(False)  # It takes seconds to plan each shape.
    target = Target(options.model, device, ids.shape[1])
    counts = ids[generated].bincount(minlength=len(target.head))
    vocabulary = counts.topk(options.draft_vocab).indices.sort().values.to(device)
    # Without their common part, which changes no probability, logits lose less to rounding.
    teacher = (target.head[vocabulary] - target.head[vocabulary].mean(0)).T
    ids, generated = ids.to(device), generated.to(device)
    states = target.states(ids, 4 * options.batch)
    report(f"computed {states.nbytes / 1e9:.1f} GB of states, {states[-1].abs().max():.0f} at most")

    rows = ids.shape[1] - DRAFTS - 1
    head = Head(target, vocabulary, rows).to(device)
    optimiser = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), fused=on_gpu)

    def step(rate: float) -> torch.Tensor:
        """Nothing in it waits for the device. Returns each depth's loss."""
        chosen = torch.randint(len(ids), (options.batch,), device=device)
        known, counted = states[chosen], generated[chosen]
        wanted = (known[:, :, 3] / TEMPERATURE @ teacher).softmax(-1)
        losses = []
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            for depth, logits in enumerate(head(known[:, :rows], target.embedding[ids[chosen]])):
                errors = -(wanted[:, 1 + depth :][:, :rows] * logits.log_softmax(-1)).sum(-1)
                weights = counted[:, 2 + depth :][:, :rows]
                losses.append((errors * weights).sum() / weights.sum())
        optimiser.zero_grad()
        sum(0.8**depth * loss for depth, loss in enumerate(losses)).backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1)
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
        return torch.stack(losses).detach()

    # The first step loads kernels, so the clock starts after it. The rate falls to zero with time.
    report(f"first losses {step(0).tolist()}")
    start, steps, reports = time.monotonic(), 0, 0
    while (done := (time.monotonic() - start) / options.seconds) < 1:
        steps += 1
        losses = step(PEAK_RATE * min(steps / WARM_UP_STEPS, 1, 1.25 * (1 - done)))
        if done * 10 >= reports + 0.9:
            reports += 1
            report(f"step {steps}: losses {[round(loss, 3) for loss in losses.tolist()]}")
    save(options.output, head, target.config)
    report(
        f"saved after {steps} steps, {steps * options.batch / len(ids):.1f} passes over the text"
    )


def save(folder: Path, head: Head, config: dict[str, Any]) -> None:
    same = ["hidden_size", "intermediate_size", "num_attention_heads", "rms_norm_eps", "vocab_size"]
    settings = {name: config[name] for name in same} | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": len(head.d2t),
        "rope_theta": ROPE_THETA,
        "fc_norm": True,
        "norm_output": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    save_file(head.to("cpu", torch.bfloat16).state_dict(), folder / "model.safetensors")


def evaluate(options: argparse.Namespace) -> None:
    config = Eagle3DecodingConfig(speculative_model=options.output, draft_len_schedule={64: DRAFTS})
    with open_llm(options, 64, speculative_config=config, return_perf_metrics=True) as llm:
        for questions, new in [
            ("questions", "topics"),
            ("held_out_questions", "topics and questions"),
        ]:
            prompts = chats("held_out_topics", questions)[: options.held_out]
            results = llm.chat(prompts, SamplingParams(max_tokens=options.tokens), use_tqdm=False)
            kept = [it.outputs[0] for it in results if not loops(it.outputs[0].token_ids)]
            tokens = sum(output.length - 1 for output in kept)  # The prompt's step gives the first.
            drafts = [output.request_perf_metrics.speculative_decoding for output in kept]
            steps = tokens - sum(counts.total_accepted_draft_tokens for counts in drafts)
            report(
                f"{tokens / max(steps, 1):.2f} tokens a step with {DRAFTS} drafts, on "
                f"{len(kept)} of {len(prompts)} prompts with held-out {new}; the other greedy "
                "replies loop"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--prompts", type=int, help="Prompts to train on. Default: all.")
    parser.add_argument("--replies", type=int, default=2, help="To each of those.")
    parser.add_argument("--tokens", type=int, default=160, help="The most in a reply.")
    parser.add_argument("--seconds", type=float, default=20, help="Of training. 0 only measures.")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--draft-vocab", type=int, default=8192)
    parser.add_argument("--held-out", type=int, help="Prompts to measure on. Default: all.")
    options = parser.parse_args()
    options.model = find_model(options.model, None, weights=True)
    torch.manual_seed(0)
    if options.seconds > 0:
        train(options, *generate_text(options))
        torch.cuda.empty_cache()
    evaluate(options)


if __name__ == "__main__":
    main()
