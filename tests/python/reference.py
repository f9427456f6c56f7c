"""Compares tokenmill's log-probabilities with transformers' on the same checkpoint.

Below FP32, rounding decides near-ties between experts, and one changed expert moves a token's
log-probabilities by more than all other rounding does. So there the reference is made to follow
tokenmill's routes, and the routes are checked apart.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

from checkpoints import VOCAB, model_class
from conftest import open_tiny
from tiny import exactly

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


def open_llm(folder, device="cpu", dtype="float32", **arguments):
    """Steps are small, so that prompts are cut into chunks that cross pages and windows."""
    defaults = {"max_batch_size": 8, "max_num_tokens": 100, "max_seq_len": 2048}
    return open_tiny(folder, device, dtype=dtype, **defaults | {"load_format": "auto"} | arguments)


def random_prompts(*lengths):
    random = torch.Generator().manual_seed(2)
    return [torch.randint(VOCAB, (length,), generator=random).tolist() for length in lengths]


def generate(llm, prompts, max_tokens=12, **options):
    """Greedy and in one batch, with the logits of prompt and decoded positions alike."""
    params = exactly(
        max_tokens,
        return_context_logits=True,
        return_generation_logits=True,
        return_routed_experts=llm.info["expert_layers"] > 0,
    )
    runs = []
    for prompt, output in zip(prompts, llm.generate(prompts, params, **options), strict=True):
        choice = output.outputs[0]
        rows = [output.context_logits[: len(prompt) - 1], choice.generation_logits]
        logits = torch.cat([torch.tensor(part) for part in rows])
        runs.append(Run(prompt, list(choice.token_ids), logits.log_softmax(-1)))
        if choice.routed_experts is not None:
            runs[-1].routes = torch.tensor(choice.routed_experts).long()
    return runs


def run_tiny(folder, device="cpu", dtype="float32", lengths=(130, 23), **arguments):
    with open_llm(folder, device, dtype, **arguments) as llm:
        return generate(llm, random_prompts(*lengths))


def load_reference(folder, dtype="float32", **arguments):
    model_type = json.loads((Path(folder) / "config.json").read_text())["model_type"]
    return model_class(model_type).from_pretrained(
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


class Follower(TorchFunctionMode):
    """Sends a model's tokens where these runs sent them, and counts where it would not have.

    It answers each router's top-k itself, so the family's own code still makes the weights.
    """

    def __init__(self, model, runs):
        super().__init__()
        self.routes = {len(run.inputs): run.routes for run in runs}
        self.least_experts = max(run.routes.max().item() for run in runs) + 1
        self.own = []  # per call of a router, the experts that it chose, in ascending order
        self.followed = []
        model.register_forward_pre_hook(self.start)
        model.register_forward_hook(self.finish, always_call=True)

    def start(self, _model, inputs):
        self.layers = list(self.routes[inputs[0].shape[-1]].unbind(1))
        self.masked = self.unmasked = None
        self.choices = []  # the router's own so far, if it takes one maximum after another
        self.__enter__()

    def finish(self, _model, _inputs, outputs):
        self.__exit__(None, None, None)
        assert outputs is None or not self.layers, "some routers were not found"

    def __torch_function__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        name = getattr(function, "__name__", "")
        if name == "masked_fill":  # Other groups' experts, which the runs may have taken.
            self.masked, self.unmasked = result, arguments[0]
        if name not in ("topk", "max") or not isinstance(result, tuple) or not self.layers:
            return result
        scores, own = self.unmasked if arguments[0] is self.masked else arguments[0], result.indices
        chosen = self.layers[0]
        shape = chosen.shape if name == "topk" else (len(chosen), 1)
        if own.shape != shape or scores.shape[-1] < self.least_experts:
            return result
        taken = chosen if name == "topk" else chosen[:, len(self.choices), None]
        self.choices.append(own)
        if name == "topk" or len(self.choices) == chosen.shape[1]:
            self.own.append(torch.cat(self.choices, 1).sort().values)
            self.followed.append(self.layers.pop(0).sort().values)
            self.choices = []
        return type(result)((scores.gather(1, taken), taken))


def differences(routes, others):
    return (torch.cat(routes) != torch.cat(others)).any(-1).sum().item()


def assert_same_routes(runs, model):
    follower = Follower(model, runs)
    assert_matches_in_fp32(runs, model)
    assert differences(follower.followed, follower.own) == 0


def assert_close_along_the_same_routes(runs, exact, peer):
    if runs[0].routes is None:
        assert_at_most_twice_the_error(runs, exact, peer)
        return
    follower, peer_follower = Follower(exact, runs), Follower(peer, runs)
    assert_at_most_twice_the_error(runs, exact, peer)
    # Counts this small vary by chance, so 1% of the choices may differ besides.
    chance = len(torch.cat(follower.own)) / 100
    peers = differences(peer_follower.own, follower.own)
    assert differences(follower.followed, follower.own) <= 2 * peers + chance


def assert_close_in_16_bits(runs, folder, dtype="bfloat16"):
    assert_close_along_the_same_routes(runs, load_reference(folder), load_reference(folder, dtype))
