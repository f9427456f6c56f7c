"""Tiny models with vision towers, and images for them as patches and as transformers takes them."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from catalogue.dense import SECTIONS, tiny, wrapped
from catalogue.gemma import GEMMA_4
from checkpoints import Tensors, distribution, make_config
from families import FAMILIES, GEMMA, without

IMAGE_TOKEN = 7
HIDDEN = tiny("llama")["hidden_size"]
# A patch has 27 values, and an MLP 44 rows: neither is a multiple of 8.
SQUARE = {"hidden_size": 48, "intermediate_size": 44, "num_attention_heads": 2}
SQUARE |= {"num_hidden_layers": 3, "image_size": 18, "patch_size": 3, "layer_norm_eps": 0.01}
QWEN = {"depth": 3, "hidden_size": 48, "num_heads": 2, "patch_size": 3}
QWEN |= {"intermediate_size": 44, "out_hidden_size": HIDDEN}
QWEN_3 = QWEN | {"num_position_embeddings": 25}
DEEPSTACK = QWEN_3 | {"deepstack_visual_indexes": [0, 1]}
QWEN_TEXT = without(tiny("qwen2"), "model_type", "architectures")
QWEN_TEXT |= {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
QWEN_3_TEXT = QWEN_TEXT | {"head_dim": 32, "rope_scaling": SECTIONS}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
RADIO = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 3}
RADIO |= {"max_img_size": 39, "mlp_ratio": 1.5, "video_temporal_patch_size": 2}
GEMMA_4_TEXT = make_config("gemma4_text", **GEMMA_4, hidden_size_per_layer_input=0)
GEMMA_4_TOWER = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "head_dim": 24}
GEMMA_4_TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "patch_size": 3}
GEMMA_4_TOWER |= {"position_embedding_size": 96, "rms_norm_eps": 0.01}


def with_tower(model_type, text, tower, **settings):
    return wrapped(model_type, text, tower, image_token_id=IMAGE_TOKEN, **settings)


def qwen3_5(name):
    text = FAMILIES[name]["text_config"]
    return with_tower(name, text, QWEN_3 | {"out_hidden_size": text["hidden_size"]})


TOWERS = {
    "idefics3": with_tower("idefics3", tiny("llama"), SQUARE, scale_factor=3),
    "smolvlm": with_tower("smolvlm", tiny("llama"), SQUARE | {"image_size": 12}),
    "llava": with_tower("llava", tiny("llama"), SQUARE),
    "llava_siglip": with_tower(
        "llava",
        tiny("llama"),
        SQUARE | {"model_type": "siglip_vision_model"},
        vision_feature_layer=3,
        vision_feature_select_strategy="full",
        multimodal_projector_bias=False,
        projector_hidden_act="relu",
    ),
    "gemma3": with_tower("gemma3", GEMMA, SQUARE, mm_tokens_per_image=4),
    "gemma4": with_tower("gemma4", GEMMA_4_TEXT, GEMMA_4_TOWER | {"standardize": True}),
    "gemma4_clamped": with_tower(
        "gemma4",
        GEMMA_4_TEXT,
        GEMMA_4_TOWER | {"use_clipped_linears": True, "pooling_kernel_size": 2},
    ),
    "nemotron_h_omni": with_tower(
        "nemotron_h_omni",
        FAMILIES["nemotron_h"],
        RADIO,
        vision_hidden_size=48,
        projector_hidden_size=56,
    ),
    "qwen2_vl": with_tower(
        "qwen2_vl", QWEN_TEXT, QWEN | {"embed_dim": 48, "hidden_size": HIDDEN, "mlp_ratio": 2}
    ),
    "qwen2_5_vl": with_tower(
        "qwen2_5_vl", QWEN_TEXT, QWEN | {"window_size": 12, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": with_tower("qwen3_vl", QWEN_3_TEXT, DEEPSTACK),
    "qwen3_vl_moe": with_tower("qwen3_vl_moe", QWEN_3_TEXT | EXPERTS, DEEPSTACK),
    "qwen3_5": qwen3_5("qwen3_5"),
    "qwen3_5_moe": qwen3_5("qwen3_5_moe"),
}


def tower_distribution(name, initial):
    if name.endswith(("put_min", "put_max")):
        return (1.5 if name.endswith("max") else -1.5), 0.2
    if name.endswith(("std_bias", "std_scale", "class_embedding", "lambda1")):
        return 0.5, 0.5
    if name.endswith("summary_idxs"):
        return initial, 0
    if initial.ndim > 3:  # a convolution
        return 0, initial[0].numel() ** -0.5
    return (0, 0.5) if "pos" in name and initial.ndim > 1 else distribution(name, initial)


def write_tower_model(folder, config, published_names=True):
    """Saves it with new values, and returns transformers' model."""
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    tensors = Tensors()
    for name, values in sorted(model.state_dict().items()):
        tensors.add(name, values.shape, *tower_distribution(name, values))
    model.load_state_dict(tensors)
    model.save_pretrained(folder, save_original_format=published_names)
    return model.eval()


@dataclass
class Image:
    patches: np.ndarray  # [patches, patch_values]
    grid: tuple[int, int, int]
    inputs: dict  # for transformers' model


def random_image(model, grid=(1, 6, 12), seed=0):
    """A tower of one size ignores `grid`."""
    kind, vision = model.config.model_type, model.config.vision_config
    size, random = vision.patch_size, torch.Generator().manual_seed(seed)
    frames, rows, columns = grid
    if kind.startswith("qwen"):
        patches = torch.randn(frames * rows * columns, 6 * size**2, generator=random)
        inputs = {"pixel_values": patches, "image_grid_thw": torch.tensor([grid])}
    elif kind == "nemotron_h_omni":
        patches = torch.randn(frames * rows * columns, 3 * size**2, generator=random)
        inputs = {"pixel_values": patches, "image_grid_hw": torch.tensor([grid[1:]] * frames)}
    elif kind == "gemma4":
        pixels = torch.rand(frames, rows * columns, 3 * size**2, generator=random)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        patches = (2 * pixels - 1).flatten(0, 1)
        inputs = {"pixel_values": pixels, "image_position_ids": places.expand(frames, -1, -1)}
    else:
        side = vision.image_size // size
        grid = (1, side, side)
        pixels = torch.randn(1, 3, side * size, side * size, generator=random)
        patches = torch.nn.functional.unfold(pixels, size, stride=size)[0].T
        inputs = {"pixel_values": pixels[None] if kind in ("idefics3", "smolvlm") else pixels}
    return Image(patches.contiguous().numpy(), grid, inputs)


@torch.no_grad()
def reference_features(model, image):
    """[tokens, width], with DeepStack's parts after the embedding."""
    inputs = {
        name: values.to(model.dtype) if values.is_floating_point() else values
        for name, values in image.inputs.items()
    }
    output = model.get_image_features(**inputs, return_dict=True)
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
    joined = [part if torch.is_tensor(part) else torch.cat(list(part)) for part in parts]
    return torch.cat([part.flatten(0, -2) for part in joined], dim=1).float().numpy()
