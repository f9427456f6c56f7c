"""Compares tokenmill's log-probabilities with transformers' on the same checkpoint."""

from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from checkpoints import VOCAB
from tokenmill import LLM, SamplingParams

FP32_BOUND = 1e-3


@dataclass
class Run:
    prompt: list[int]
    generated: list[int]
    logprobs: torch.Tensor  # [prompt + generated - 1, vocab]: of the token after each position
    routes: torch.Tensor | None = None  # [the same, layers with experts, experts per token]

    @property
    def inputs(self):
        return self.prompt + self.generated[:-1]


def open_llm(folder, device, dtype, **arguments):
    """Steps are small, so that prompts are cut into chunks that cross pages and windows."""
    cache = {"max_tokens": 4096, "tokens_per_block": 16} | arguments.pop("kv_cache_config", {})
    defaults = {"max_batch_size": 8, "max_num_tokens": 100, "max_seq_len": 2048}
    if device == "cpu":
        defaults["cpu_threads"] = 1
    return LLM(folder, device=device, dtype=dtype, kv_cache_config=cache, **(defaults | arguments))


def random_prompts(*lengths):
    random = torch.Generator().manual_seed(2)
    return [torch.randint(VOCAB, (length,), generator=random).tolist() for length in lengths]


def generate(llm, prompts, max_tokens=12, **options):
    """Greedy and in one batch, with the logits of prompt and decoded positions alike."""
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=0,
        ignore_eos=True,
        return_context_logits=True,
        return_generation_logits=True,
        return_routed_experts=llm.info["expert_layers"] > 0,
    )
    runs = []
    for prompt, output in zip(
        prompts, llm.generate(prompts, params, use_tqdm=False, **options), strict=True
    ):
        choice = output.outputs[0]
        rows = [output.context_logits[: len(prompt) - 1], choice.generation_logits]
        logits = torch.cat([torch.tensor(part) for part in rows])
        runs.append(Run(prompt, list(choice.token_ids), logits.log_softmax(-1)))
        if choice.routed_experts is not None:
            runs[-1].routes = torch.tensor(choice.routed_experts).long()
    return runs


def run_tiny(folder, device, dtype, lengths=(130, 23), **arguments):
    with open_llm(folder, device, dtype, skip_tokenizer_init=True, **arguments) as llm:
        return generate(llm, random_prompts(*lengths))


def load_reference(folder, dtype="float32", **arguments):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), use_kernels=False, **arguments
    )


@torch.no_grad()
def teacher_forced(model, runs):
    """The model's log-probabilities for the tokens of these runs."""
    logits = [model(torch.tensor([run.inputs]), use_cache=False).logits[0] for run in runs]
    return torch.cat(logits).float().log_softmax(-1)


def assert_matches_in_fp32(runs, model):
    actual = torch.cat([run.logprobs for run in runs])
    assert (actual - teacher_forced(model, runs)).abs().max().item() < FP32_BOUND


def assert_at_most_twice_the_error(runs, exact, peer):
    """Root mean square errors against `exact`, over prompt and over decoded positions."""
    expected = teacher_forced(exact, runs)
    ours = torch.cat([run.logprobs for run in runs]) - expected
    theirs = teacher_forced(peer, runs) - expected
    decoded = torch.cat([torch.arange(len(run.inputs)) >= len(run.prompt) for run in runs])
    for rows in (~decoded, decoded):
        error, peer_error = (part[rows].square().mean().sqrt().item() for part in (ours, theirs))
        assert error <= 2 * peer_error
