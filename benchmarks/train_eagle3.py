"""Trains an Eagle3 head on text that the engine generates, and measures it on other prompts.

    python benchmarks/train_eagle3.py OUTPUT_FOLDER [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The model is a Llama. Training needs torch and transformers.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from speculation import PROMPTS, SMOLLM2, loops
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

from tokenmill import LLM, SamplingParams
from tokenmill.llmapi import Eagle3DecodingConfig

DRAFTS = 3
ROPE_THETA = 10000.0


def chats(topics: str) -> list[list[dict[str, str]]]:
    return [
        [{"role": "user", "content": question.format(topic)}]
        for topic in PROMPTS[topics]
        for question in PROMPTS["questions"]
    ]


def open_llm(options: argparse.Namespace, **arguments) -> LLM:
    cache = {"max_tokens": 2**17 if options.device == "cuda" else 2**14}
    limits = {"max_seq_len": 512, "max_batch_size": 512, "kv_cache_config": cache}
    return LLM(options.model, device=options.device, **limits, **arguments)


def generate_text(options: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Padded token ids, and which of them were generated."""
    prompts = chats("training_topics")
    prompts = [prompts[index % len(prompts)] for index in range(options.samples)]
    params = [
        SamplingParams(max_tokens=options.tokens, temperature=0.7, seed=seed, detokenize=False)
        for seed in range(len(prompts))
    ]
    with open_llm(options) as llm:
        results = llm.chat(prompts, params, use_tqdm=False)
    pairs = [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]
    pairs = [(prompt, output) for prompt, output in pairs if not loops(output)]
    ids = [torch.tensor(prompt + output) for prompt, output in pairs]
    generated = [torch.arange(len(prompt + output)) >= len(prompt) for prompt, output in pairs]
    return tuple(nn.utils.rnn.pad_sequence(rows, batch_first=True) for rows in (ids, generated))


class Head(nn.Module):
    """Its parameters have a checkpoint's names. It has `fc_norm` and `norm_output`."""

    def __init__(self, target: nn.Module, vocabulary: torch.Tensor) -> None:
        super().__init__()
        config = target.config
        hidden, width = config.hidden_size, config.intermediate_size
        self.head_size = hidden // config.num_attention_heads

        def linear(inputs, outputs):
            return nn.Linear(inputs, outputs, bias=False)

        def norm():
            return nn.RMSNorm(hidden, config.rms_norm_eps)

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
        self.lm_head.weight.data.copy_(target.lm_head.weight[vocabulary])
        self.register_buffer("d2t", vocabulary.cpu() - torch.arange(len(vocabulary)))

    def split(self, x: torch.Tensor, first_position: int | None = None) -> torch.Tensor:
        """Into heads, which are rotated if they have positions."""
        x = x.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        if first_position is None:
            return x
        positions = first_position + torch.arange(x.shape[2], device=x.device)
        pairs = torch.arange(0, self.head_size, 2, device=x.device)
        angles = (positions[:, None] * ROPE_THETA ** (-pairs / self.head_size)).repeat(1, 2)
        low, high = x.chunk(2, -1)
        return (x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()).to(x.dtype)

    def forward(self, features: list[torch.Tensor], embeddings: torch.Tensor):
        """Yields each depth's logits. Row i at depth d reads token i + 1 + d, and attends as it
        will in the engine: to rows up to i at depth 0, and to its own row at the other depths."""
        layer, attention, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        rows = features[0].shape[1]
        normed = [norm(part.float()) for norm, part in zip(self.fc_norm, features, strict=True)]
        state = self.fc(torch.cat(normed, -1)).float()
        own = torch.eye(rows, dtype=torch.bool, device=state.device)
        keys, values = [], []
        for depth in range(DRAFTS):
            tokens = layer.input_layernorm(embeddings[:, 1 + depth : 1 + depth + rows].float())
            both = torch.cat([tokens, layer.hidden_norm(state)], -1)
            keys.append(self.split(attention.k_proj(both), depth))
            values.append(self.split(attention.v_proj(both)))
            mixed = functional.scaled_dot_product_attention(
                self.split(attention.q_proj(both), depth),
                torch.cat(keys, 2),
                torch.cat(values, 2),
                torch.cat([torch.ones_like(own).tril(), *[own] * depth], 1),
            )
            x = state + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            y = layer.post_attention_layernorm(x)
            state = self.norm(x + mlp.down_proj(functional.silu(mlp.gate_proj(y)) * mlp.up_proj(y)))
            yield self.lm_head(state)


def train(options: argparse.Namespace, ids: torch.Tensor, generated: torch.Tensor) -> None:
    device = options.device
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    target = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    target.requires_grad_(False)
    config, layers = target.config, target.config.num_hidden_layers
    counts = ids[generated].bincount(minlength=config.vocab_size)
    vocabulary = counts.topk(options.draft_vocab).indices.sort().values.to(device)
    teacher = target.lm_head.weight[vocabulary]
    head = Head(target, vocabulary).to(device)
    optimiser = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.01)
    rates = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, options.steps, pct_start=0.05, cycle_momentum=False
    )
    rows = ids.shape[1] - DRAFTS - 1
    for step in range(options.steps):
        chosen = torch.randint(len(ids), (options.batch,))
        tokens, counted = ids[chosen].to(device), generated[chosen].to(device)
        outputs = target.model(tokens, output_hidden_states=True, use_cache=False)
        wanted = (outputs.last_hidden_state @ teacher.T).float().softmax(-1)
        features = [outputs.hidden_states[tap][:, :rows] for tap in (2, layers // 2, layers - 3)]
        loss = 0
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            for depth, logits in enumerate(head(features, outputs.hidden_states[0])):
                errors = -(wanted[:, 1 + depth :][:, :rows] * logits.log_softmax(-1)).sum(-1)
                weights = counted[:, 2 + depth :][:, :rows]
                loss += 0.8**depth * (errors * weights).sum() / weights.sum()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1)
        optimiser.step()
        rates.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    same = ["hidden_size", "intermediate_size", "num_attention_heads", "rms_norm_eps", "vocab_size"]
    settings = {name: getattr(config, name) for name in same} | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": options.draft_vocab,
        "rope_theta": ROPE_THETA,
        "fc_norm": True,
        "norm_output": True,
    }
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    save_file(head.cpu().state_dict(), options.output / "model.safetensors")


def evaluate(options: argparse.Namespace) -> None:
    config = Eagle3DecodingConfig(
        speculative_model=options.output, draft_len_schedule={512: DRAFTS}
    )
    prompts = chats("held_out_topics")[: options.held_out]
    with open_llm(options, speculative_config=config, return_perf_metrics=True) as llm:
        results = llm.chat(prompts, SamplingParams(max_tokens=options.tokens), use_tqdm=False)
    kept = [result.outputs[0] for result in results if not loops(result.outputs[0].token_ids)]
    tokens = sum(output.length - 1 for output in kept)  # The prompt's step gives the first.
    drafts = [output.request_perf_metrics.speculative_decoding for output in kept]
    steps = tokens - sum(counts.total_accepted_draft_tokens for counts in drafts)
    print(
        f"{tokens / steps:.2f} tokens a step with {DRAFTS} drafts, on the {len(kept)} of "
        f"{len(prompts)} held-out prompts whose greedy replies do not loop"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--samples", type=int, default=8000, help="Replies to train on.")
    parser.add_argument("--tokens", type=int, default=160, help="The most in a reply.")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--draft-vocab", type=int, default=8192)
    parser.add_argument("--held-out", type=int, help="Prompts to measure on. Default: all.")
    options = parser.parse_args()
    torch.manual_seed(0)
    start = time.monotonic()
    ids, generated = generate_text(options)
    print(f"generated {generated.sum():,} tokens in {time.monotonic() - start:.0f} s", flush=True)
    train(options, ids, generated)
    print(f"trained after {time.monotonic() - start:.0f} s", flush=True)
    evaluate(options)


if __name__ == "__main__":
    main()
