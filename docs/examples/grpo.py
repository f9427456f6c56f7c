"""Teaches a chat model to answer sums briefly, by GRPO. tokenmill samples and torch learns."""

import argparse
import random
import re

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from tokenmill.llmapi import LLM, CompletionOutput, RequestOutput, SamplingParams

MAX_TOKENS = 12


def reward(reply: CompletionOutput, answer: int) -> float:
    """One point if the reply's last number is right, and up to one for brevity."""
    is_right = re.findall(r"\d+", reply.text)[-1:] == [str(answer)]
    return is_right + 1 - len(reply.token_ids) / MAX_TOKENS


def padded(rows: list[list], device: torch.device) -> torch.Tensor:
    tensors = [torch.tensor(row, device=device) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)


def group_loss(
    policy: PreTrainedModel, group: RequestOutput, rewards: list[float]
) -> tuple[torch.Tensor, float]:
    """GRPO's loss for the replies to one prompt, and how far the two models disagree on them."""
    replies, device = group.outputs, policy.device
    tokens = padded([reply.token_ids for reply in replies], device)  # [replies, length]
    mask = padded([[1.0] * len(reply.token_ids) for reply in replies], device)
    sampled = padded([reply.logprobs for reply in replies], device)

    # The replies share one pass over the prompt.
    prompt = torch.tensor([group.prompt_token_ids], device=device)
    cache = policy(prompt[:, :-1], use_cache=True, logits_to_keep=1).cache
    cache.batch_repeat_interleave(len(replies))
    inputs = torch.cat([prompt[:, -1:].expand(len(replies), 1), tokens[:, :-1]], dim=1)
    logits = policy(inputs, cache=cache).logits
    logprobs = logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    log_ratio = (logprobs - sampled) * mask

    # A reply is measured against the others of its group. Each rollout is used once, so the ratio
    # stays near 1 and needs no clipping.
    scores = torch.tensor(rewards, device=device)
    advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
    per_reply = (log_ratio.exp() * mask).sum(1) / mask.sum(1)
    return -(advantages * per_reply).mean(), log_ratio.abs().max().item()


def train(args: argparse.Namespace) -> None:
    dtype = "float32" if args.device == "cpu" else "bfloat16"
    llm = LLM(args.model, device=args.device, dtype=dtype, max_seq_len=256, enable_sleep=True)
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.to(args.device).parameters(), lr=args.learning_rate)
    draw = random.Random(0)
    pairs = [(draw.randint(1, 9), draw.randint(1, 9)) for _ in range(args.prompts)]
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    with llm:
        for step in range(args.steps):
            params = SamplingParams(
                n=args.group_size,
                temperature=1.0,
                max_tokens=MAX_TOKENS,
                logprobs=0,
                logprobs_simple_format=True,
                seed=step,
            )
            groups = llm.chat(chats, params, use_tqdm=False)

            llm.sleep(level=2)  # The trainer gets the memory of the weights and the KV cache.
            total, gap = 0.0, 0.0
            for group, pair in zip(groups, pairs, strict=True):
                rewards = [reward(reply, sum(pair)) for reply in group.outputs]
                loss, group_gap = group_loss(policy, group, rewards)
                (loss / len(groups)).backward()
                total, gap = total + sum(rewards), max(gap, group_gap)
            optimizer.step()
            optimizer.zero_grad()
            if args.device == "cuda":
                torch.cuda.empty_cache()
            llm.wake_up()
            llm.update_weights(policy.state_dict())

            mean = total / (args.prompts * args.group_size)
            sample = f"{chats[0][1]['content']} {groups[0].outputs[0].text!r}"
            print(f"step {step}: reward {mean:.2f}, logprob gap {gap:.4f}, {sample}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--prompts", type=int, default=4, help="the same at each step")
    parser.add_argument("--group-size", type=int, default=8, help="replies to each prompt")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    train(parser.parse_args())


if __name__ == "__main__":
    main()
