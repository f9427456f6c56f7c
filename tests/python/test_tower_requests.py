"""Towers inside an engine: with ranks, with new weights, and Nemotron's from pixels to logits."""

import json

import numpy as np
import pytest
import torch
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

import tiny
from image_models import QWEN_IMAGE, from_module, photo, tokenizer
from reference import FP32_BOUND, open_llm
from tokenmill._images.families import make_processor
from tokenmill._images.processor import Source
from tower_models import RADIO, TOWERS, write_tower_model

RADIO_BOUNDS = {"min_num_patches": 16, "max_num_patches": 90}
RADIO_COLOURS = {"norm_mean": [0.5] * 3, "norm_std": [0.25] * 3}
NEMOTRON = from_module("nemotron_h_omni/image_processing_nemotron_h_omni")
get_patch_grid_size = NEMOTRON["get_patch_grid_size"]
convert_image_to_patches = NEMOTRON["convert_image_to_patches"]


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
    """Nano V2 VL's tiles are InternVL's, which transformers has."""
    tower = {"patch_side": 16, "merge": 2, "max_tokens": 16384}
    config = TOWERS["nemotron_h_omni"]
    whole = make_processor(Source(config, {}, {}, tower), {})
    tiles = make_processor(
        Source(config | {"model_type": "NemotronH_Nano_VL_V2"}, {}, {}, tower), {}
    )
    sizes = np.random.default_rng(0).integers(16, 4000, (300, 2)).tolist()
    for width, height in sizes + [(n * k, n) for n in (300, 724, 725, 1100) for k in (1, 2)]:
        expected = get_patch_grid_size(height, width, 16, 2, 1024, 13312)
        assert whole.extent((width, height)) == (1, *expected)
        expected = get_optimal_tiled_canvas((height, width), (512, 512), 1, 12)
        assert tiles.extent((width, height)) == (1, *expected[::-1])


def as_nvidia_publishes(folder, model_type, **arguments):
    """Its tower's sizes are those of a named ViT, so the tiny ones must stay beside that."""
    config = json.loads((folder / "config.json").read_text())
    teachers = [{"name": name} for name in ("clip", "siglip", "dino_v2", "sam")]
    arguments |= {"model": "vit_huge_patch16_224", "cpe_max_size": 39, "teachers": teachers}
    arguments |= {"cls_token_per_teacher": True, "register_multiple": 10}
    sizes = {key: value for key, value in RADIO.items() if key != "max_img_size"}
    config |= {"model_type": model_type, "architectures": [model_type], "ps_version": "v2"}
    config |= {
        "llm_config": config.pop("text_config"),
        "vision_config": sizes | {"args": arguments},
    }
    config |= {"img_context_token_id": config.pop("image_token_id"), "force_image_size": 12}
    (folder / "config.json").write_text(json.dumps(config | RADIO_COLOURS))
    (folder / "preprocessor_config.json").write_text(json.dumps({"max_num_tiles": 6}))


@pytest.mark.parametrize("form", ["as_saved", "omni_with_a_last_norm", "tiles"])
@torch.no_grad()
def test_nemotron_matches_transformers(tmp_path, form):
    """Its image processor needs torchvision, whose resizing is this interpolation."""
    config = TOWERS["nemotron_h_omni"] | {"image_token_id": tokenizer().token_to_id("<image>")}
    text = {"vocab_size": tiny.VOCAB, "num_nextn_predict_layers": int(form.startswith("omni"))}
    tiny.write_model(tmp_path, tokenizer())
    model = write_tower_model(tmp_path, config | {"text_config": config["text_config"] | text})
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(RADIO_BOUNDS | RADIO_COLOURS))

    def resized(*size):
        pixels = torch.tensor(np.asarray(photo())).permute(2, 0, 1)[None].float()
        return torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True)

    rows, columns = get_patch_grid_size(31, 50, 3, 2, 16, 90)
    parts = [resized(3 * rows, 3 * columns)]
    if form.startswith("omni"):
        as_nvidia_publishes(tmp_path, "NemotronH_Nano_Omni_Reasoning_V3", **RADIO_BOUNDS)
    elif form == "tiles":
        as_nvidia_publishes(tmp_path, "NemotronH_Nano_VL_V2")
        parts = [one for row in resized(24, 36).split(12, 2) for one in row.split(12, 3)]
        parts.append(resized(12, 12))
    with open_llm(tmp_path) as llm:
        ids, ours = ask(llm, "<image>")
    patches = torch.cat([convert_image_to_patches((one / 255 - 0.5) / 0.25, 3)[0] for one in parts])
    assert ids == tokenizer().encode(f"red<img>{'<image>' * (len(patches) // 4)}</img>?").ids
    grid = torch.tensor([one.shape[2:] for one in parts]) // 3
    output = model(input_ids=torch.tensor([ids]), pixel_values=patches, image_grid_hw=grid)
    assert (ours - output.logits[0, -1].log_softmax(-1)).abs().max() < FP32_BOUND
