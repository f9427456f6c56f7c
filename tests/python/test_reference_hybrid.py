"""The families with Mamba-2 or gated delta layers, against transformers."""

import pytest
import torch

from catalogue import CATALOGUE
from checkpoints import write_in_bf16
from families import FAMILIES
from reference import (
    assert_close_in_16_bits,
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    teacher_forced,
)


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_5"])
def test_4096_decoded_tokens_do_not_drift(tmp_path, device, name):
    write_in_bf16(tmp_path, FAMILIES[name])
    dtype = "float32" if device == "cpu" else "bfloat16"
    arguments = {"max_seq_len": 4200, "kv_cache_config": {"max_tokens": 4200}}
    arguments["model_kwargs"] = {"max_position_embeddings": 4200}
    with open_llm(tmp_path, device, dtype, **arguments) as llm:
        runs = generate(llm, random_prompts(40), max_tokens=4096)
    if device == "cpu":
        assert_matches_in_fp32(runs, load_reference(tmp_path))
    else:
        assert_close_in_16_bits(runs, tmp_path)


def test_a_short_convolution_refuses_another_type_of_state(tmp_path):
    write_in_bf16(tmp_path, CATALOGUE["lfm2"])
    with pytest.raises(ValueError, match="mamba_ssm_cache_dtype is set"):
        open_llm(tmp_path, kv_cache_config={"mamba_ssm_cache_dtype": "float16"})


def test_the_state_has_the_type_that_the_caller_or_else_the_config_names(tmp_path):
    write_in_bf16(tmp_path, FAMILIES["nemotron_h"] | {"mamba_ssm_cache_dtype": "float16"})
    model = load_reference(tmp_path)
    errors, sizes = {}, {}
    for dtype in ("auto", "float32", "float16", "bfloat16"):
        cache = {"mamba_ssm_cache_dtype": dtype, "max_tokens": 16}
        arguments = {"kv_cache_config": cache, "max_batch_size": 32, "max_seq_len": 128}
        with open_llm(tmp_path, **arguments) as llm:
            [run] = generate(llm, random_prompts(60))
            sizes[dtype] = llm.info["kv_cache_bytes"]
        errors[dtype] = torch.dist(run.logprobs, teacher_forced(model, [run])).item()
    assert errors["float32"] < errors["auto"] == errors["float16"] < errors["bfloat16"]
    assert sizes["auto"] == sizes["bfloat16"] < 0.7 * sizes["float32"]
