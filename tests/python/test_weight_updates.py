"""After an update, each kind of checkpoint gives the bits of a new engine on the new tensors."""

import json

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import make_config, make_tensors, write_checkpoint
from families import FAMILIES
from peft_adapters import write_adapter
from reference import generate, open_llm, random_prompts
from test_reference_fp8 import (
    BLOCK,
    CONFIG,
    EXPERTS,
    FORMATS,
    largest_over_448,
    spread,
    to_fp8,
    write_pair,
)
from tokenmill.errors import EngineNotReadyError
from tokenmill.llmapi import LoRARequest

PROMPTS = random_prompts(40)
FP8_CACHE = {"kv_cache_config": {"dtype": "fp8"}}


def bits(llm, **options):
    return generate(llm, PROMPTS, 3, **options)[0].logprobs


def bits_of_new_engine(folder, device="cpu", **arguments):
    with open_model(folder, device, **arguments) as llm:
        return bits(llm)


def open_model(folder, device="cpu", **arguments):
    return open_llm(folder, device, "bfloat16", **arguments)


def engine(llm):
    return llm._dispatcher.engine


def update(llm, tensors):
    engine(llm).update_weights(list(tensors.items()), False)


def update_one_by_one(llm, tensors):
    for pair in tensors.items():
        engine(llm).update_weights([pair], True)
    update(llm, {})


def trained(tensors):
    return {name: 1.5 * tensor.flip(-1) for name, tensor in tensors.items()}


def stored_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def with_tensors(folder, like, tensors):
    for name in ("config.json", "hf_quant_config.json"):
        if (like / name).exists():
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes((like / name).read_bytes())
    return write_checkpoint(folder, json.loads((like / "config.json").read_text()), tensors)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_state_dict_has_other_names_and_stacked_experts(tmp_path, device, load_format):
    config = FAMILIES["mixtral"]
    old = write_checkpoint(tmp_path / "old", config)
    state = trained(make_tensors(config, published_names=False))
    expected = bits_of_new_engine(write_checkpoint(tmp_path / "new", config, state), device)
    with open_model(old, device, load_format=load_format) as llm:
        assert not torch.equal(bits(llm), expected)
        update(llm, {name: tensor.to(device) for name, tensor in state.items()})
        assert torch.equal(bits(llm), expected)


def test_graphs_and_adapters_outlast_sleep(tmp_path, device):
    config = make_config()
    tensors = make_tensors(config)
    folder = write_checkpoint(tmp_path / "model", config, tensors)
    adapter = LoRARequest("", 1, write_adapter(folder, tmp_path / "lora"))
    with open_model(folder, device, enable_sleep=True, enable_lora=True) as llm:
        expected = [bits(llm, lora_request=one) for one in (None, adapter)]
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            if level == 2:
                llm.update_weights({name: tensor.to(device) for name, tensor in tensors.items()})
            for one, before in zip((None, adapter), expected, strict=True):
                assert torch.equal(bits(llm, lora_request=one), before)


def test_ranks_in_other_processes_fetch_their_parts(tmp_path, device, capfd):
    """The host's tensors are fetched in blocks, which end inside rows. A GPU's are mapped."""
    config = make_config(intermediate_size=4000, num_hidden_layers=1)
    new = trained(make_tensors(config))
    folder = write_checkpoint(tmp_path, config, new)
    with open_model(folder, device, tensor_parallel_size=2, gpus_per_node=1) as llm:
        expected = bits(llm)
        update(llm, trained(new))
        assert not torch.equal(bits(llm), expected)
        update(llm, {name: tensor.to(device) for name, tensor in new.items()})
        assert torch.equal(bits(llm), expected)
    assert "through the host" not in capfd.readouterr().err


def test_a_tied_head_is_its_embedding(tmp_path):
    config = make_config(tie_word_embeddings=True)
    tensors = make_tensors(config)
    new = trained(tensors)
    expected = bits_of_new_engine(write_checkpoint(tmp_path / "new", config, new))
    embedding = new["model.embed_tokens.weight"]
    with open_model(write_checkpoint(tmp_path / "old", config, tensors)) as llm:
        with pytest.raises(ValueError, match=r"lm_head\.weight are one tensor"):
            update(llm, new | {"lm_head.weight": -embedding})
        nudged = embedding.clone()
        nudged[-1, -1] += 1
        with pytest.raises(ValueError, match=r"lm_head\.weight are one tensor"):
            update_one_by_one(llm, new | {"lm_head.weight": nudged})
        engine(llm).abandon_update()
        update_one_by_one(llm, new | {"lm_head.weight": embedding.clone()})
        assert torch.equal(bits(llm), expected)


@pytest.mark.parametrize(
    ("name", "config", "arguments"),
    [
        ("modelopt", CONFIG, FP8_CACHE),
        ("compressed_groups", CONFIG, FP8_CACHE),
        ("block_powers_of_two", CONFIG, {}),
        ("block", EXPERTS["block"], FP8_CACHE),
    ],
)
def test_fp8_tensors_come_with_their_scales_in_any_bucket(tmp_path, name, config, arguments):
    tensors = make_tensors(config)
    (tmp_path / "old").mkdir()
    old, _ = write_pair(tmp_path / "old", FORMATS[name], config, dict(tensors))
    new, _ = write_pair(tmp_path, FORMATS[name], config, trained(tensors))
    calibrated = ("input_scale", "k_scale", "v_scale")
    stored = {n: 2 * t if n.endswith(calibrated) else t for n, t in stored_in(new).items()}
    expected = bits_of_new_engine(with_tensors(tmp_path / "new", new, stored), **arguments)
    with open_model(old, **arguments) as llm:
        before = bits(llm)
        update_one_by_one(llm, stored)
        assert torch.equal(bits(llm), expected)
        scale = next(name for name in stored if "o_proj.weight_scale" in name)
        with pytest.raises(ValueError, match=r"o_proj\.weight must come in FP8 and with its"):
            update(llm, {n: t for n, t in stored_in(old).items() if n != scale})
        assert torch.equal(bits(llm), expected)
        update(llm, stored_in(old))
        assert torch.equal(bits(llm), before)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("modelopt", {}),
        ("compressed_dynamic", FP8_CACHE),
        ("block", {}),
        ("compressed_dynamic", {"tensor_parallel_size": 2, "gpus_per_node": 1}),
    ],
)
def test_wide_tensors_are_quantised_as_the_checkpoint_was(tmp_path, device, name, arguments):
    form, tensors = FORMATS[name], make_tensors(CONFIG)
    old, _ = write_pair(tmp_path, form, CONFIG, dict(tensors))
    wide = trained(tensors)
    stored = stored_in(old)
    for key, weight in wide.items():
        if stored[key].dtype != torch.float8_e4m3fn:
            stored[key] = weight
            continue
        tiles = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": (BLOCK, BLOCK)}
        scales = largest_over_448(weight, *tiles[form.weights])
        stored[key] = to_fp8(weight, spread(scales, *tiles[form.weights], like=weight))
        stored[key.removesuffix("weight") + form.scale_name] = scales
    expected = bits_of_new_engine(with_tensors(tmp_path / "new", old, stored), device, **arguments)
    with open_model(old, device, **arguments) as llm:
        update(llm, {key: tensor.to(device) for key, tensor in wide.items()})
        assert torch.equal(bits(llm), expected)


def test_four_bit_weights_are_refused_by_name_and_survive_sleep(tmp_path):
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 32}
    config = make_config(hidden_size=192, intermediate_size=256)
    tensors = make_tensors(config)
    folder = write_checkpoint(tmp_path, config | {"quantization_config": scheme}, {})
    wide = {name: tensor for name, tensor in tensors.items() if "_proj" not in name}
    with open_model(folder, load_format="dummy") as llm:
        update(llm, wide)
        expected = bits(llm)
        for name in ("weight", "qweight", "scales"):
            name = f"model.layers.1.mlp.up_proj.{name}"
            with pytest.raises(ValueError, match=f"{name} cannot be updated: .* 4-bit"):
                update(llm, trained(wide) | {name: torch.zeros(256, 192)})
        engine(llm).sleep(True, "discard")
        engine(llm).wake_up(True, True)
        with pytest.raises(EngineNotReadyError, match=rf"lm_head.weight \({len(wide)} in all"):
            bits(llm)
        update(llm, wide)
        assert torch.equal(bits(llm), expected)


def test_dora_gets_the_norms_of_the_new_weights(tmp_path):
    config = make_config()
    tensors = make_tensors(config)
    old = write_checkpoint(tmp_path / "old", config, tensors)
    new = write_checkpoint(tmp_path / "new", config, trained(tensors))
    folder = write_adapter(old, tmp_path / "dora", use_dora=True, target_modules=["o_proj"])
    with open_model(new) as llm:
        expected = bits(llm, lora_request=LoRARequest("", 1, folder))
    with open_model(old) as llm:
        bits(llm, lora_request=LoRARequest("", 1, folder))
        update(llm, trained(tensors))
        assert torch.equal(bits(llm, lora_request=LoRARequest("", 1, folder)), expected)
