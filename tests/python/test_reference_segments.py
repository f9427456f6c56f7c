"""The language model's side of segments against transformers, through the bindings alone."""

import copy

import numpy as np
import pytest
import torch

from catalogue import CATALOGUE
from catalogue.gemma import GEMMA_4
from checkpoints import VOCAB, make_config, write_checkpoint
from families import FAMILIES
from reference import FP32_BOUND, load_reference, random_prompts
from tokenmill import _core
from tower_models import GEMMA_4_TOWER, IMAGE_TOKEN, TOWERS, random_image, with_tower
from tower_models import write_tower_model as write_model

BOTH_WAYS = make_config("gemma4_text", **GEMMA_4, use_bidirectional_attention="vision")
BOTH_WAYS |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB}
BOTH_WAYS |= {"pad_token_id": 3, "sliding_window": 5}
MODELS = {name: TOWERS[name] for name in ("gemma3", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5")}
MODELS["gemma4"] = with_tower("gemma4", BOTH_WAYS, GEMMA_4_TOWER)


def run_twice(folder, prompt, segments, **settings):
    """In small chunks, and then from the cache. Each gives all tokens read, and the logits."""
    config = {"model": str(folder), "device": "cpu", "dtype": "float32", "cpu_threads": 1}
    config |= {"max_num_tokens": 9, "max_seq_len": 128, "batched_logits_processor": False}
    config |= {"max_batch_size": 4, "kv_cache": {"max_tokens": 1024}} | settings
    engine = _core.Engine(config, None, None, None, None)
    request = {"logits_processor": False, "may_end_thinking": False, "make_constraint": None}
    request |= {"stop": {"max_tokens": 4, "ignore_eos": True}, "segments": segments}
    choices = []
    for _ in range(2):
        engine.submit([prompt], [request | {"output": {"generation_logits": True}}], [])
        [(_, _, error, [choice], *_)] = engine.await_responses()
        assert error is None
        choices.append(choice)
    if config["device"] == "cpu" or config["deterministic"]:
        assert choices[0] == choices[1]
    return [
        (torch.tensor([prompt + tokens[:-1]]), torch.frombuffer(logits, dtype=torch.float32))
        for _, tokens, _, logits, *_ in choices
    ]


def error_of(logits, output):
    return logits.view(4, -1).float().log_softmax(-1) - output.logits[0, -4:].log_softmax(-1)


def two_images_among_text(model, name):
    """The prompt, its segments, and a function that runs a transformers model on such tokens."""
    grids = [(1, 6, 12)] * 2 if name == "gemma4" else [(1, 4, 10), (1, 8, 6)]
    images = [random_image(model, grid, seed) for seed, grid in enumerate(grids)]
    prompt, segments = [11, 12, 13], []
    for image in images:
        tokens = len(image.patches) // (9 if name.startswith("gemma") else 4)
        content = _core.SegmentContent("patches", image.patches, image.grid)
        segments.append({"begin": len(prompt), "end": len(prompt) + tokens, "content": content})
        prompt += [IMAGE_TOKEN] * tokens + [14, 15]
    inputs = {key: torch.cat([one.inputs[key] for one in images]) for key in images[0].inputs}
    types = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"

    def forward(model, ids):
        return model(ids, **inputs, **{types: (ids == IMAGE_TOKEN).long()}, use_cache=False)

    return prompt, segments, forward


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_two_images_among_text(tmp_path, name):
    model = write_model(tmp_path, MODELS[name])
    prompt, segments, forward = two_images_among_text(model, name)
    (ids, logits), _ = run_twice(tmp_path, prompt, segments, max_image_tokens=16)
    assert error_of(logits, forward(model, ids)).abs().max() < FP32_BOUND


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
@torch.no_grad()
def test_bidirectional_images_in_fp16(tmp_path, name, device):
    model = write_model(tmp_path, MODELS[name])
    peer = copy.deepcopy(model).half()
    prompt, segments, forward = two_images_among_text(model, name)
    settings = {"device": device, "dtype": "float16", "max_image_tokens": 16}
    for deterministic in [False, True] if device == "cuda" else [False]:
        for ids, logits in run_twice(
            tmp_path, prompt, segments, deterministic=deterministic, **settings
        ):
            exact = forward(model, ids)
            theirs = error_of(forward(peer, ids).logits[0, -4:], exact)
            assert error_of(logits, exact).norm() < 2 * theirs.norm()


@pytest.mark.parametrize("name", ["granite", "gemma2", "gpt2", "opt_350m"])
@torch.no_grad()
def test_embeddings_are_scaled_and_placed_as_inputs_embeds_are(tmp_path, name):
    model = load_reference(write_checkpoint(tmp_path, (FAMILIES | CATALOGUE)[name]))
    table = model.get_input_embeddings()
    rows = np.random.default_rng(0).normal(size=(12, table.embedding_dim)).astype(np.float32)
    segment = {"begin": 2, "end": 14, "content": _core.SegmentContent("embeddings", rows)}
    (ids, logits), _ = run_twice(tmp_path, *random_prompts(16), [segment])
    embeddings = table(ids)
    embeddings[0, 2:14] = torch.from_numpy(rows)
    assert (
        error_of(logits, model(inputs_embeds=embeddings, use_cache=False)).abs().max() < FP32_BOUND
    )
