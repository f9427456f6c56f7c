"""Tiny models with adapters and drafters, and their comparison between one rank and several."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch

from checkpoints import VOCAB, Tensors, make_config, make_tensors, save_adapter, write_checkpoint
from draft_heads import make_eagle3_tensors, take_drafts
from families import FAMILIES
from reference import open_llm
from tokenmill import SamplingParams
from tokenmill.llmapi import LoRARequest

# FP16 moves these log-probabilities by thousandths, and a wrong share by tenths or more.
BOUNDS = {"cpu": 1e-3, "cuda": 0.05}
LAYOUTS = {
    "tp2": {"tensor_parallel_size": 2},
    "pp2": {"pipeline_parallel_size": 2},
    "ep2": {"moe_expert_parallel_size": 2},
    "tp2_pp2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
MTP_MODULE = "model.layers.3."
ADAPTED = r".*(_proj(_\w+)?|lm_head|embed_tokens|shared_mlp\.\w+_linear)\.weight"


@dataclass
class Model:
    folder: Path
    adapter: LoRARequest
    speculation: dict


def write_adapter(folder, tensors, dora):
    """Of every projection, each expert's included, and of both ends of the vocabulary."""
    adapter = Tensors()
    for name, weight in tensors.items():
        if not re.fullmatch(ADAPTED, name) or name.startswith(MTP_MODULE):
            continue
        module, (outputs, inputs) = f"base_model.model.{name.removesuffix('.weight')}", weight.shape
        if "embed_tokens" not in name:
            adapter.add(f"{module}.lora_A.weight", (5, inputs), 0, 0.5 * inputs**-0.5)
            adapter.add(f"{module}.lora_B.weight", (outputs, 5), 0, 0.2)
        else:
            adapter.add(f"{module}.lora_embedding_A", (5, outputs), 0, 0.2)
            adapter.add(f"{module}.lora_embedding_B", (inputs, 5), 0, 0.2)
            adapter[f"{module}.base_layer.weight"] = weight
        if dora:
            rows = inputs if "embed_tokens" in name else outputs
            adapter.add(f"{module}.lora_magnitude_vector", (rows,), 1.2, 0.1)
    save_adapter(folder, adapter, {"r": 5, "lora_alpha": 5, "use_dora": dora})
    return LoRARequest("adapter", 1, str(folder))


# Each config, and the kind of its drafter.
MODELS = {
    # One KV head, which ranks repeat, and a head that reads both stages.
    "dense": (make_config(num_key_value_heads=1, attention_bias=True, mlp_bias=True), "Eagle3"),
    # With a shared expert and windows. It is its own draft model.
    "moe": (FAMILIES["qwen2_moe"], "Draft_Target"),
    # Its fourth layer is the MTP module.
    "latent": (FAMILIES["deepseek_v3"] | {"n_routed_experts": 8}, "MTP"),
    # One group, so that its norm spans the ranks; stacked experts; and a tied vocabulary.
    "mamba": (FAMILIES["granite"], "NGram"),
    # One group too, whose value heads the ranks share.
    "delta": (FAMILIES["qwen3_next"] | {"linear_num_key_heads": 1}, "NGram"),
}


def write_head(folder):
    sizes = make_config(num_key_value_heads=1, num_hidden_layers=1, draft_vocab_size=150)
    sizes["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    return write_checkpoint(folder, sizes, make_eagle3_tensors(sizes, target_hidden=144))


def tensors_with_mtp(config):
    module = Tensors()
    for name in ("enorm", "hnorm", "shared_head.norm"):
        module.norm(MTP_MODULE + name, 96)
    module.linear(MTP_MODULE + "eh_proj", 96, 2 * 96)
    return make_tensors(config | {"num_hidden_layers": 4}) | module


def write_model(root, kind, device="cpu"):
    config, drafter = MODELS[kind]
    tensors = tensors_with_mtp(config) if drafter == "MTP" else make_tensors(config)
    speculation = {"decoding_type": drafter, "max_draft_len": 3, "draft_len_schedule": {8: 3}}
    if drafter == "Eagle3":
        speculation["speculative_model"] = write_head(root / "head")
    elif drafter == "Draft_Target":
        speculation["speculative_model_dir"] = root / "model"
    if device == "cuda" and "num_experts_per_tok" in config:
        # There a near-tie could send a token to another expert, so it takes them all.
        keys = ("num_experts", "num_local_experts", "n_routed_experts")
        config = config | {"num_experts_per_tok": max(config.get(key, 0) for key in keys)}
        config |= {"topk_group": config["n_group"]} if "n_group" in config else {}
    folder = write_checkpoint(root / "model", config, tensors)
    return Model(folder, write_adapter(root / "adapter", tensors, dora=kind == "moe"), speculation)


def open_model(folder, device="cpu", **arguments):
    """Steps are small, so that a prompt is several."""
    settings = {"max_num_tokens": 32, "max_seq_len": 256, "enable_iter_req_stats": True}
    settings["lora_config"] = {"max_lora_rank": 8, "max_loras": 8}
    dtype = "float32" if device == "cpu" else "float16"
    return open_llm(folder, device, dtype, **settings | arguments)


def prompt_of(length, seed):
    """Of few different tokens, from all over the vocabulary, so that n-grams recur."""
    random = torch.Generator().manual_seed(seed)
    return (torch.randint(8, (length,), generator=random) * 29 + 3).tolist()


def settings_for(llm, **settings):
    """Heat makes a random draft head right now and then."""
    return SamplingParams(
        **{"max_tokens": 14, "temperature": 3, "seed": 5, "ignore_eos": True} | settings,
        return_generation_logits=True,
        return_routed_experts=llm.info["expert_layers"] > 0,
    )


def assert_same_logprobs(alone, output, adapter):
    """Against one rank that is fed the same tokens."""
    choice, prompt = output.outputs[0], output.prompt_token_ids
    forced = settings_for(alone, max_tokens=1, return_context_logits=True)
    teacher = alone.generate(prompt + choice.token_ids[:-1], forced, False, adapter)
    expected = torch.tensor(teacher.context_logits[len(prompt) - 1 :]).log_softmax(-1)
    error = (torch.tensor(choice.generation_logits).log_softmax(-1) - expected).abs().amax(-1)
    assert error.max() < BOUNDS[alone.info["device"]], f"by position: {error}, with {adapter}"
    if choice.routed_experts is not None and alone.info["device"] == "cpu":
        assert choice.routed_experts.tolist() == teacher.outputs[0].routed_experts.tolist()


def drafts_of(llm, adapter):
    """Those of each step of one request. A wrong draft head would change nothing else."""
    llm.get_stats(timeout=0)
    llm.generate(prompt_of(40, 9), settings_for(llm), False, adapter, cache_salt="drafts")
    return take_drafts(llm)


class Alone:
    """A model on one rank, with and without its drafter."""

    def __init__(self, model, device):
        self.model, self.device = model, device
        with self.open() as drafting:
            self.drafts = drafts_of(drafting, model.adapter) if device == "cpu" else None
        self.llm = open_model(model.folder, device)

    def open(self, **arguments):
        arguments["speculative_config"] = self.model.speculation
        return open_model(self.model.folder, self.device, **arguments)

    def assert_matched_by(self, llm):
        """A batch with and without the adapter; then longer prompts that reuse it."""
        adapters = [None, self.model.adapter] * 2
        prompts = [prompt_of(length, seed=length) for length in (70, 45, 3, 20)]
        # Few tokens, so that a lookup finds drafts, and some of them hold.
        bias = [9.0 * (token % 29 == 3 and token < 70) for token in range(VOCAB)]
        params = [settings_for(llm, embedding_bias=bias)] * 2 + [settings_for(llm)] * 2
        outputs = llm.generate(prompts, params, False, adapters)
        longer = [[*prompt, 7, 8] for prompt in prompts[:2]]
        outputs += llm.generate(longer, params[:2], False, adapters[:2])
        for output, adapter in zip(outputs, adapters + adapters[:2], strict=True):
            assert_same_logprobs(self.llm, output, adapter)
        assert min(output.cached_tokens for output in outputs[4:]) >= 32
        totals = llm._dispatcher.engine.statistics()
        assert totals["accepted_drafts"] > 0
        assert (totals["graph_steps"] > 0) == (self.device == "cuda")
        if self.device == "cpu":
            assert drafts_of(llm, self.model.adapter) == self.drafts
