"""Adapters with their own embedding or head, other tokens or trainable rows, against PEFT."""

import copy
import functools
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from catalogue import CATALOGUE
from checkpoints import VOCAB, make_config, write_checkpoint
from families import GEMMA
from reference import (
    assert_at_most_twice_the_error,
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
)
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import LoRARequest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about ties and saving

EMBEDDING, HEAD = "embed_tokens", "lm_head"
BOTH = [EMBEDDING, HEAD]
# `added` resizes the vocabulary, `retrained` moves some rows outside PEFT, and `save` is
# save_embedding_layers. The rest is PEFT's config.
VARIANTS = {
    "whole": {"modules_to_save": BOTH},
    "whole_embedding": {"added": 3, "modules_to_save": [EMBEDDING]},
    "whole_head": {"added": 21, "modules_to_save": [HEAD]},
    "resized": {"added": 256},
    "retrained": {"retrained": True, "save": True},
    "shrunk": {"added": -VOCAB * 2 // 3, "target_modules": BOTH},
    "dora": {"added": 9, "retrained": True, "target_modules": BOTH, "use_dora": True},
    "rows": {"trainable_token_indices": [VOCAB - 1, 2, 7]},
    "rows_of_each": {"trainable_token_indices": {EMBEDDING: [7, 2], HEAD: [5]}},
    "added_rows": {"added": 3, "trainable_token_indices": [VOCAB + 2, 2, VOCAB]},
}
TIED_VARIANTS = {
    **{
        name: VARIANTS[name]
        for name in ("whole_head", "shrunk", "rows", "rows_of_each", "added_rows")
    },
    "kept_tie": {"added": 3, "modules_to_save": [HEAD], "ensure_weight_tying": True},
    "only_embedding_copied": {"modules_to_save": [EMBEDDING]},
    "only_embedding_saved": {"added": 3, "target_modules": [EMBEDDING]},
    "only_head_saved": {"added": 3, "target_modules": [HEAD]},
    "only_rows_saved": {"added": 2, "trainable_token_indices": [VOCAB, VOCAB + 1], "save": False},
    "rows_under_lora": {"trainable_token_indices": [2, 7], "target_modules": [HEAD]},
}
SMALL = {"hidden_size": 96, "intermediate_size": 112, "num_hidden_layers": 2}
MODELS = {
    "untied": (make_config(**SMALL), VARIANTS),
    "tied_scaled_capped": (GEMMA | SMALL | {"final_logit_softcapping": 5.0}, TIED_VARIANTS),
}


class Tuned(NamedTuple):
    model: torch.nn.Module
    request: LoRARequest | None = None


@torch.no_grad()
def train(base, folder, number=0, added=0, retrained=False, save="auto", **options):
    """Moves all that PEFT would train, to values that BF16 holds."""
    torch.manual_seed(number)
    model = load_reference(base)
    if added:
        model.resize_token_embeddings(VOCAB + added, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[VOCAB:] = 0.1 * torch.randn_like(table.weight[VOCAB:])
        if retrained:
            table.weight[2::5] += 0.1
        table.weight.copy_(table.weight.bfloat16())
    model = get_peft_model(model, LoraConfig(**{"target_modules": ["v_proj"]} | options)).eval()
    for values in model.parameters():
        if values.requires_grad:
            values.copy_((values + 0.05 * torch.randn_like(values)).bfloat16())
    model.save_pretrained(folder, save_embedding_layers=save)
    return Tuned(model, LoRARequest(folder.name, number, folder))


@pytest.fixture(params=MODELS)
def tuned(request, tmp_path_factory):
    return train_variants(request.param, tmp_path_factory.getbasetemp())


@functools.cache  # A fixture would be made again for each device.
def train_variants(model, folder):
    config, variants = MODELS[model]
    root = folder / f"tokens_{model}"
    root.mkdir()
    base = write_checkpoint(root / "base", config)
    adapters = [
        train(base, root / name, number, **options)
        for number, (name, options) in enumerate(variants.items())
    ]
    return base, [Tuned(load_reference(base)), *adapters]


def run_together(base, adapters, device="cpu", dtype="float32", **arguments):
    """A run for each, in one batch, whose prompt has its last tokens and the trainable ones."""
    [start] = random_prompts(20)
    sizes = [one.model.config.vocab_size for one in adapters]
    prompts = [[token % size for token in (*start, 2, 7, -3, -2, -1)] for size in sizes]
    with open_llm(base, device, dtype, max_batch_size=16, **arguments) as llm:
        return generate(llm, prompts, 4, lora_request=[one.request for one in adapters])


@pytest.mark.parametrize(
    "ranks", [{}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}], ids=["one", "four"]
)
def test_fp32_matches_peft_for_every_variant_in_one_batch(tuned, ranks):
    base, adapters = tuned
    for adapter, run in zip(adapters, run_together(base, adapters, **ranks), strict=True):
        print(adapter.request)
        assert_matches_in_fp32([run], adapter.model)


def test_bf16_is_as_close_as_peft_is(tuned, device):
    base, adapters = tuned
    for adapter, run in zip(
        adapters, run_together(base, adapters, device, "bfloat16"), strict=True
    ):
        print(adapter.request)
        peer = copy.deepcopy(adapter.model).bfloat16()
        assert_at_most_twice_the_error([run], adapter.model, peer)


@pytest.mark.parametrize(
    ("family", "whole"),
    [
        ("gpt_neox", ["embed_in", HEAD]),  # The checkpoint calls its head embed_out.
        ("phi", BOTH),  # Its head has a bias.
        ("gemma4_text", [*BOTH, "embed_tokens_per_layer"]),
    ],
)
def test_other_tables_match_peft(tmp_path, family, whole):
    base = write_checkpoint(tmp_path / "base", CATALOGUE[family])
    folder = tmp_path / "adapter"
    adapter = train(base, folder, added=3, modules_to_save=whole, target_modules="all-linear")
    if family == "gemma4_text":  # as when its last layer, which shares KV, still had the module
        tensors = load_file(folder / "adapter_model.safetensors")
        layer = f"base_model.model.model.layers.{adapter.model.config.num_hidden_layers - 1}"
        name = f"{layer}.self_attn.k_proj.lora_A.weight"
        assert name not in tensors
        save_file(tensors | {name: torch.ones(8, 8)}, folder / "adapter_model.safetensors")
    assert_matches_in_fp32(run_together(base, [adapter]), adapter.model)


def test_only_rows_that_differ_take_memory(tmp_path):
    base = write_checkpoint(tmp_path / "base", MODELS["untied"][0])
    variants = [{}, {"added": 1}, {"modules_to_save": BOTH}]
    with open_llm(base) as llm:
        for number, options in enumerate(variants):
            llm.load_lora_adapter(train(base, tmp_path / str(number), number, **options).request)
        plain, resized, whole = (one["bytes"] for one in llm.list_lora_adapters())
    assert plain == resized < 2 * VOCAB * 96 * 4 <= whole


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"added": 257}, "adds 257 tokens .* lora_extra_vocab_size is 256"),
        ({"added": 3, "target_modules": [EMBEDDING]}, "lacks their rows of lm_head"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm, which .* norms"),
        ({"modules_to_save": ["o_proj"]}, "o_proj.weight differs from the model's"),
    ],
)
def test_what_cannot_give_pefts_result_is_refused(tmp_path, options, message):
    base = write_checkpoint(tmp_path / "base", MODELS["untied"][0])
    with open_llm(base) as llm, pytest.raises(CheckpointError, match=message):
        llm.load_lora_adapter(train(base, tmp_path / "adapter", **options).request)
