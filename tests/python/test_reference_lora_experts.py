"""Adapters on routed experts and on latent attention's expansion, against PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import Tensors, make_tensors, save_adapter, write_checkpoint
from families import FAMILIES, with_every_expert
from peft_adapters import assert_adapter_matches, load_adapted, write_variants
from reference import assert_matches_in_fp32, generate, load_reference, open_llm, random_prompts
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import LoRARequest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about renamed targets

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
# All widths suit FP8, and this one makes gate_up_proj square.
DEEPSEEK = with_every_expert(FAMILIES["deepseek_v3"]) | {"moe_intermediate_size": 48}
DEEPSEEK_VARIANTS = {
    "both": {"r": 10, "target_modules": ["kv_b_proj"], "target_parameters": BOTH},
    "gate_up": {"r": 3, "target_modules": [], "target_parameters": BOTH[:1]},
    "down": {"r": 17, "use_rslora": True, "target_modules": [], "target_parameters": BOTH[1:]},
    "dora": {"r": 9, "use_dora": True, "target_modules": ["kv_b_proj"]},
}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    chosen = {name: DEEPSEEK_VARIANTS[name] for name in ("both", "down")}
    return write_variants(tmp_path_factory.mktemp("experts"), DEEPSEEK, chosen)


def add_factors(tensors, module, weight, rank):
    """Returns their product."""
    down, up = (f"base_model.model.{module}.lora_{side}.weight" for side in "AB")
    tensors.add(down, (rank, weight.shape[1]), 0, 0.5 * weight.shape[1] ** -0.5)
    tensors.add(up, (weight.shape[0], rank), 0, 0.5 * rank**-0.5)
    return tensors[up] @ tensors[down]


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_a_module_for_each_expert_matches_peft(tmp_path, name):
    """As PEFT saved them under transformers 4. Today it converts them as it loads."""
    weights, factors = make_tensors(FAMILIES[name]), Tensors()
    modules = [key.removesuffix(".weight") for key in weights if ".experts." in key]
    for module in modules:
        add_factors(factors, module, weights[f"{module}.weight"], 6)
    names = sorted({module.rpartition(".")[2] for module in modules})
    base = write_checkpoint(tmp_path / "base", FAMILIES[name], weights)
    adapter = save_adapter(tmp_path / "adapter", factors, {"r": 6, "target_modules": names})
    assert_adapter_matches(base, adapter)


def test_dora_on_some_experts_matches_the_merged_model(tmp_path):
    """PEFT has no conversion for these."""
    config = FAMILIES["qwen3_moe"]
    weights, factors = make_tensors(config), Tensors()
    base = write_checkpoint(tmp_path / "base", config, weights)
    for key in [key for key in weights if ".experts." in key][::2]:
        module = key.removesuffix(".weight")
        rank = 19 if ".experts.4." in module else 4
        merged = weights[key] + 8 / rank * add_factors(factors, module, weights[key], rank)
        magnitudes = f"base_model.model.{module}.lora_magnitude_vector"
        factors.add(magnitudes, merged.shape[:1], 1.2, 0.2)
        weights[key] = merged * (factors[magnitudes] / merged.norm(dim=1))[:, None]
    options = {"r": 4, "use_dora": True, "rank_pattern": {r"experts\.4\.\w+": 19}}
    adapter = save_adapter(tmp_path / "adapter", factors, options)
    merged_model = load_reference(write_checkpoint(tmp_path / "merged", config, weights))
    assert_adapter_matches(base, adapter, merged_model)


def test_factors_that_older_peft_swapped_give_the_same_model(deepseek, tmp_path):
    base, (_, adapter, _) = deepseek
    tensors, experts = load_file(adapter / "adapter_model.safetensors"), 4
    for a in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        b = a.replace("lora_A", "lora_B")
        tensors[a], tensors[b] = (
            tensors[b].unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1),
            tensors[a].unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1, 2),
        )
    config = json.loads((adapter / "adapter_config.json").read_text())
    old = save_adapter(tmp_path / "old", tensors, config | {"peft_version": "0.18.1"})
    assert_adapter_matches(base, old, load_adapted(base, adapter))


def test_what_is_ambiguous_or_does_not_fit_is_refused(deepseek):
    base, (_, adapter, _) = deepseek
    saved = load_file(adapter / "adapter_model.safetensors")
    stacked = {name: values for name, values in saved.items() if ".experts." in name}
    config = json.loads((adapter / "adapter_config.json").read_text())
    fifth = Tensors()
    add_factors(fifth, "model.layers.1.mlp.experts.4.up_proj", torch.empty(48, 96), 10)
    twice = {name.replace(".4.", ".3."): values for name, values in fifth.items()}
    with open_llm(base) as llm:
        for tensors, options, message in [
            (stacked, {"peft_version": None}, "gate_up_proj is square, .* peft_version"),
            (stacked, {"target_parameters": None}, "target_parameters does not say which"),
            (stacked, {"rank_pattern": {"down_proj": 4}}, r"is \[40, 48\], .* \[16, 48\]"),
            (stacked, {"use_dora": True}, "not implemented for a tensor of all experts"),
            (fifth, {}, "the model has 4 experts"),
            (stacked | twice, {}, "in two ways"),
        ]:
            with pytest.raises(CheckpointError, match=message):
                llm.load_lora_adapter(LoRARequest("", 1, tensors=tensors, config=config | options))


def test_max_loras_has_room_for_experts_that_are_named(deepseek):
    base, (_, _, adapter) = deepseek

    def run(modules):
        limits = {"max_loras": 1, "max_lora_rank": 17, "lora_target_modules": modules}
        with open_llm(base, lora_config=limits) as llm:
            return generate(llm, random_prompts(9), lora_request=LoRARequest("", 1, adapter))

    assert_matches_in_fp32(run(["moe_4h_to_h"]), load_adapted(base, adapter))
    with pytest.raises(CheckpointError, match=r"leaves out; add experts\.down_proj"):
        run(["down_proj", "moe_h_to_4h", "moe_gate", "moe_router"])
