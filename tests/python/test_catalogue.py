"""Every config of the catalogue against transformers, alone and with one of the engine's features.

The config's name chooses the feature. TOKENMILL_FEATURES gives every config those that it lists,
such as "adapter,fp8", or "all".
"""

import copy
import functools
import os
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from catalogue import CATALOGUE
from checkpoints import write_in_bf16
from peft_adapters import load_adapted, write_adapter
from reference import (
    Run,
    assert_close_along_the_same_routes,
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    teacher_forced,
)
from tiny import exactly
from tokenmill.llmapi import LoRARequest, NGramDecodingConfig

# PEFT's, about how it adapts tied, transposed and stacked weights.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPTS = random_prompts(110, 23)  # The first takes two steps.
FP8_MAX = 448


class Entry:
    """A checkpoint under its config as transformers saves it, and as the catalogue has it."""

    def __init__(self, root, config, device):
        self.device, self.folder = device, root / "saved"
        self.dtype = "float32" if device == "cpu" else "bfloat16"
        self.as_written = write_in_bf16(root / "written", config)
        self.exact = load_reference(self.as_written)
        self.exact.config.save_pretrained(self.folder)
        (self.folder / "model.safetensors").symlink_to(self.as_written / "model.safetensors")

    def open(self, folder=None, **arguments):
        return open_llm(folder or self.folder, self.device, self.dtype, **arguments)

    def run(self, folder=None, **arguments):
        with self.open(folder, **arguments) as llm:
            return generate(llm, PROMPTS)

    @functools.cached_property
    def peer(self):
        return load_reference(self.as_written, self.dtype)

    def assert_matched_by(self, runs):
        if self.device == "cpu":
            assert_matches_in_fp32(runs, self.exact)
        else:  # Following routes leaves hooks on a model.
            assert_close_along_the_same_routes(runs, *copy.deepcopy((self.exact, self.peer)))


def alone(entry):
    with entry.open() as llm:
        runs = generate(llm, PROMPTS)
        graph_steps = llm._dispatcher.engine.statistics()["graph_steps"]
    entry.assert_matched_by(runs)
    assert (graph_steps > 0) == (entry.device == "cuda")
    if entry.device == "cpu":
        with entry.open(entry.as_written) as llm:
            [again] = generate(llm, PROMPTS[1:])
        assert torch.equal(again.logprobs, runs[1].logprobs)


def reuse_and_drafts(entry):
    """The same prompts again start from the cache, and take their first replies as drafts."""
    drafter = NGramDecodingConfig(
        max_draft_len=3, max_matching_ngram_size=8, draft_len_schedule={8: 3}
    )
    with entry.open(speculative_config=drafter) as llm:
        first = generate(llm, PROMPTS)
        routed = first[0].routes is not None
        params = exactly(12, return_generation_logits=True, return_routed_experts=routed)
        outputs = llm.generate(PROMPTS, params)
        assert llm._dispatcher.engine.statistics()["accepted_drafts"] > 0
    assert outputs[0].cached_tokens >= 96
    runs = []
    for earlier, output in zip(first, outputs, strict=True):
        choice, prompt = output.outputs[0], earlier.prompt
        decoded = torch.tensor(choice.generation_logits).log_softmax(-1)
        logprobs = torch.cat([earlier.logprobs[: len(prompt) - 1], decoded])
        routes = torch.tensor(choice.routed_experts).long() if routed else None
        runs.append(Run(prompt, list(choice.token_ids), logprobs, routes))
    entry.assert_matched_by(runs)


def with_whole_adapter(base, folder, dtype="float32"):
    model = load_adapted(base, folder, dtype)
    if model.config.model_type == "laguna":  # PEFT misspells its shared experts while it loads.
        stored = load_file(folder / "adapter_model.safetensors").items()
        named = {name.replace(".weight", ".default.weight"): it for name, it in stored}
        assert not model.load_state_dict(named, strict=False).unexpected_keys
    return model


def adapter(entry):
    base = entry.as_written
    # PEFT cannot run a router that is a linear layer with several results.
    targets = {"target_modules": "all-linear", "exclude_modules": ["router"]}
    folder = write_adapter(base, base.parent / "adapter", r=8, **targets)
    with entry.open(lora_config={"max_lora_rank": 16}) as llm:
        runs = generate(llm, PROMPTS, lora_request=LoRARequest("", 1, folder))
    adapted = with_whole_adapter(base, folder)
    if entry.device == "cpu":
        assert_matches_in_fp32(runs, adapted)
    else:
        peer = with_whole_adapter(base, folder, entry.dtype)
        assert_close_along_the_same_routes(runs, adapted.base_model.model, peer.base_model.model)
    assert (runs[1].logprobs - teacher_forced(entry.exact, runs[1:])).abs().max() > 0.1


def rounded_to_fp8(values):
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-9) / FP8_MAX
    return (values / scales).to(torch.float8_e4m3fn).to(values.dtype) * scales


class Fp8Cache(DynamicCache):
    """The engine's scales are powers of two, so which one fits the values changes no rounding."""

    def update(self, keys, values, *rest, **options):
        def rounded(states):
            scale = (states.float().abs().max().clamp(min=1e-9) / FP8_MAX).log2().ceil().exp2()
            return (states / scale).to(torch.float8_e4m3fn).to(states.dtype) * scale

        return super().update(rounded(keys), rounded(values), *rest, **options)


def fp8_peer(model, rounds_cache):
    """It rounds the weights of its layers, what its linear layers read, and perhaps its cache."""
    peer = copy.deepcopy(model)
    for name, module in peer.named_modules():
        if not any(part.isdigit() for part in name.split(".")):
            continue
        for weight in module.parameters(recurse=False):
            weight.data = rounded_to_fp8(weight.data) if weight.ndim > 1 else weight.data
        if isinstance(module, torch.nn.Linear | Conv1D):
            module.register_forward_pre_hook(lambda _, inputs: rounded_to_fp8(inputs[0]))

    def add_cache(_model, inputs, options):
        return inputs, options | {"use_cache": True, "cache": Fp8Cache(config=peer.config)}

    if rounds_cache:
        peer.register_forward_pre_hook(add_cache, with_kwargs=True)
    return peer


def fp8(entry):
    try:
        runs, rounds_cache = entry.run(quantization="fp8", kv_cache_config={"dtype": "fp8"}), True
    except ValueError as error:
        if "an FP8 KV cache needs a " not in str(error):
            raise
        runs, rounds_cache = entry.run(quantization="fp8"), False
    peer = fp8_peer(entry.peer, rounds_cache)
    assert_close_along_the_same_routes(runs, copy.deepcopy(entry.exact), peer)


def deterministic(entry):
    with entry.open(deterministic=True) as llm:
        runs = generate(llm, PROMPTS)
        [single] = generate(llm, PROMPTS[1:], cache_salt="cold")
    entry.assert_matched_by(runs)
    assert torch.equal(single.logprobs, runs[1].logprobs)


def tensor_ranks(entry):
    """Two, or else three."""
    try:
        runs = entry.run(tensor_parallel_size=2, gpus_per_node=1)
    except ValueError as error:
        if "These do: 1, 3" not in str(error):
            raise
        runs = entry.run(tensor_parallel_size=3, gpus_per_node=1)
    entry.assert_matched_by(runs)


def pipeline_ranks(entry):
    entry.assert_matched_by(entry.run(pipeline_parallel_size=2, gpus_per_node=1))


IN_ONE_PROCESS = [reuse_and_drafts, adapter, fp8, deterministic]
ON_RANKS = [tensor_ranks, pipeline_ranks]


def checks_of(name, device):
    if listed := os.environ.get("TOKENMILL_FEATURES"):
        known = {check.__name__: check for check in (alone, *IN_ONE_PROCESS, *ON_RANKS)}
        return [known[one] for one in (known if listed == "all" else listed.split(","))]
    # Ranks take long to start, above all on a GPU.
    features = IN_ONE_PROCESS * 3 + (ON_RANKS if device == "cpu" else [])
    return [alone, random.Random(name).choice(features)]


@pytest.mark.parametrize("name", CATALOGUE)
def test_it_matches_transformers(tmp_path, device, name):
    entry = Entry(tmp_path, CATALOGUE[name], device)
    for check in checks_of(name, device):
        check(entry)
