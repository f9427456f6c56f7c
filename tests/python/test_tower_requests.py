"""Towers inside an engine: with ranks, with new weights, and Nemotron's from pixels to logits."""

import ast
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tiny
from image_models import QWEN_IMAGE, photo, tokenizer
from reference import FP32_BOUND, open_llm
from tokenmill._images.families import make_processor
from tokenmill._images.processor import Source
from tower_models import TOWERS, write_tower_model

RADIO_SETTINGS = {"min_num_patches": 16, "max_num_patches": 90}
RADIO_SETTINGS |= {"norm_mean": [0.5] * 3, "norm_std": [0.25] * 3}


def of_nemotrons_processor(name):
    """One function of transformers' module, which cannot be imported without torchvision."""
    file = "models/nemotron_h_omni/image_processing_nemotron_h_omni.py"
    module = ast.parse((Path(transformers.__file__).parent / file).read_text())
    module.body = [node for node in module.body if getattr(node, "name", "") == name]
    exec(compile(module, file, "exec"), names := {"math": math, "torch": torch})
    return names[name]


get_patch_grid_size = of_nemotrons_processor("get_patch_grid_size")
convert_image_to_patches = of_nemotrons_processor("convert_image_to_patches")


def ask(llm, placeholder=QWEN_IMAGE):
    prompt = {"prompt": f"red{placeholder}?", "multi_modal_data": {"image": [photo()]}}
    output = llm.generate(prompt, tiny.exactly(1, return_generation_logits=True), False)
    logits = torch.tensor(output.outputs[0].generation_logits[0])
    return output.prompt_token_ids, logits.log_softmax(-1)


def test_ranks_have_the_whole_tower_and_an_update_refills_it(image_model):
    folder, model = image_model("qwen2_5_vl")
    with open_llm(folder, max_image_tokens=64) as llm:
        _, expected = ask(llm)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "max_image_tokens": 64}
    state = list(model.state_dict().items())
    with open_llm(folder, load_format="dummy", **sizes) as llm:
        engine = llm._dispatcher.engine
        engine.update_weights([one for one in state if "visual" not in one[0]], False)
        assert (ask(llm)[1] - expected).abs().max() > 0.01
        engine.update_weights([one for one in state if "visual" in one[0]], False)
        assert (ask(llm)[1] - expected).abs().max() < FP32_BOUND
        engine.sleep(True, "discard")
        engine.wake_up(True, True)
        engine.update_weights(state, False)
        assert (ask(llm)[1] - expected).abs().max() < FP32_BOUND


def test_nemotron_has_the_grids_of_transformers():
    tower = {"patch_values": 768, "merge": 2, "max_tokens": 16384}
    processor = make_processor(Source(TOWERS["nemotron_h_omni"], {}, {}, tower), {})
    for width, height in np.random.default_rng(0).integers(16, 4000, (300, 2)).tolist():
        expected = get_patch_grid_size(height, width, 16, 2, 1024, 13312)
        assert processor.extent((width, height)) == (1, *expected)


@pytest.mark.parametrize("mtp_layers", [0, 1], ids=["as_saved", "older_keys_and_a_last_norm"])
@torch.no_grad()
def test_nemotron_matches_transformers(tmp_path, mtp_layers):
    """Its image processor needs torchvision, whose resizing is this interpolation."""
    config = TOWERS["nemotron_h_omni"] | {"image_token_id": tokenizer().token_to_id("<image>")}
    text = {"vocab_size": tiny.VOCAB, "num_nextn_predict_layers": mtp_layers}
    tiny.write_model(tmp_path, tokenizer())
    model = write_tower_model(tmp_path, config | {"text_config": config["text_config"] | text})
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(RADIO_SETTINGS))
    if mtp_layers:
        saved = (tmp_path / "config.json").read_text().replace('"text_config"', '"llm_config"')
        saved = saved.replace('"image_token_id"', '"img_context_token_id"')
        (tmp_path / "config.json").write_text(saved)
    with open_llm(tmp_path) as llm:
        ids, ours = ask(llm, "<image>")
    rows, columns = get_patch_grid_size(31, 50, 3, 2, 16, 90)
    assert ids == tokenizer().encode(f"red<img>{'<image>' * (rows * columns // 4)}</img>?").ids
    pixels = torch.tensor(np.asarray(photo())).permute(2, 0, 1)[None].float()
    pixels = torch.nn.functional.interpolate(
        pixels, (3 * rows, 3 * columns), mode="bicubic", antialias=True
    )
    patches = convert_image_to_patches((pixels / 255 - 0.5) / 0.25, 3)[0]
    grid = torch.tensor([[rows, columns]])
    output = model(input_ids=torch.tensor([ids]), pixel_values=patches, image_grid_hw=grid)
    assert (ours - output.logits[0, -1].log_softmax(-1)).abs().max() < FP32_BOUND
