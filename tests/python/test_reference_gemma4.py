"""Gemma 4's layers that share keys and values, and its inputs for each layer."""

import pytest
import torch

from catalogue import CATALOGUE
from checkpoints import make_tensors, write_checkpoint
from reference import assert_matches_in_fp32, load_reference, open_llm, run_tiny

SHARING = CATALOGUE["gemma4_text"]  # Layers 3 and 4 read the keys and values of 1 and 2.


def test_a_sharing_layer_may_store_projections_that_it_does_not_use(tmp_path):
    tensors = make_tensors(SHARING)
    model = load_reference(write_checkpoint(tmp_path / "saved", SHARING, tensors))
    for module in ("k_proj", "v_proj", "k_norm"):
        name = f"model.layers.{{}}.self_attn.{module}.weight"
        tensors[name.format(3)] = torch.ones_like(tensors[name.format(1)])
    assert_matches_in_fp32(run_tiny(write_checkpoint(tmp_path, SHARING, tensors)), model)


def test_a_pipeline_keeps_them_on_its_last_stage(tmp_path):
    model = load_reference(write_checkpoint(tmp_path, SHARING))
    assert_matches_in_fp32(run_tiny(tmp_path, lengths=[30], pipeline_parallel_size=2), model)
    with pytest.raises(ValueError, match="share their keys and values; sizes from 1 to 2"):
        open_llm(tmp_path, pipeline_parallel_size=3)
