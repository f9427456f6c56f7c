"""Kinds of RoPE that transformers changes as a sequence grows, and attention's other limits."""

import json

import pytest
import torch

from catalogue import CATALOGUE
from checkpoints import make_config, make_tensors, write_checkpoint
from families import SMALL
from reference import (
    FP32_BOUND,
    assert_matches_in_fp32,
    generate,
    load_reference,
    open_llm,
    random_prompts,
    run_tiny,
)
from tiny import exactly
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import NGramDecodingConfig

ORIGINAL = 64
DYNAMIC = make_config(
    **SMALL, max_position_embeddings=ORIGINAL, rope_scaling={"type": "dynamic", "factor": 4.0}
)
PHI_MOE_ROPE = CATALOGUE["phimoe"]["rope_scaling"] | {"original_max_position_embeddings": ORIGINAL}
# transformers changes only its scale with the length.
PHI_MOE_ROPE["long_factor"] = PHI_MOE_ROPE["short_factor"]
LONGROPE = {
    "phi3": CATALOGUE["phi3"] | {"original_max_position_embeddings": ORIGINAL},
    "phimoe": CATALOGUE["phimoe"] | {"rope_scaling": PHI_MOE_ROPE},
}


@pytest.mark.parametrize("drafts", [None, NGramDecodingConfig(max_draft_len=3)])
@pytest.mark.parametrize("name", LONGROPE)
def test_longrope_follows_each_sequences_length(tmp_path, name, drafts):
    model = load_reference(write_checkpoint(tmp_path, LONGROPE[name]))
    [text] = random_prompts(ORIGINAL + 9)
    # They share their first blocks, whose keys differ between the short and the long.
    prompts = [text[:length] for length in (20, ORIGINAL - 2, ORIGINAL, ORIGINAL + 1, len(text))]
    with open_llm(tmp_path, max_seq_len=None, speculative_config=drafts) as llm:
        assert llm.info["max_seq_len"] == 4096
        params = exactly(5, return_generation_logits=True)
        outputs = [*llm.generate(prompts, params), *llm.generate(prompts, params)]
    for prompt, output in zip(prompts * 2, outputs, strict=True):
        choice = output.outputs[0]
        assert len(choice.token_ids) == 5
        for count, logits in enumerate(choice.generation_logits):
            expected = model(torch.tensor([prompt + list(choice.token_ids[:count])])).logits[0, -1]
            assert (torch.tensor(logits) - expected).abs().max() < FP32_BOUND


def test_by_default_dynamic_rope_keeps_to_the_length_at_which_nothing_changes(tmp_path):
    model = load_reference(write_checkpoint(tmp_path, DYNAMIC))
    with open_llm(tmp_path, max_seq_len=None) as llm:
        assert llm.info["max_seq_len"] == ORIGINAL
        assert_matches_in_fp32(generate(llm, random_prompts(ORIGINAL - 12, 5)), model)
        with pytest.raises(ValueError, match="raise max_seq_len"):
            generate(llm, random_prompts(ORIGINAL))


def test_a_longer_limit_gives_transformers_result_at_that_length(tmp_path):
    model = load_reference(write_checkpoint(tmp_path, DYNAMIC))
    [run] = run_tiny(tmp_path, lengths=[130], max_seq_len=142)
    # The last token too, so that transformers sees all 142.
    expected = model(torch.tensor([run.prompt + run.generated])).logits
    assert (run.logprobs - expected[0, :-1].log_softmax(-1)).abs().max() < FP32_BOUND


def test_dynamic_rope_ends_at_its_factor(tmp_path):
    write_checkpoint(tmp_path, DYNAMIC)
    with pytest.raises(ValueError, match="the model has 256 positions"):
        open_llm(tmp_path, max_seq_len=257)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor.*each of the 4 rotated pairs"),
        ("olmo3", {"rope_scaling": {"type": "longrope"}}, "short_factor is missing"),
        ("ministral3", {"rope_parameters": {"rope_theta": 1e4}}, "llama_4_scaling_beta is missing"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ("falcon_grouped", {"num_kv_heads": 4}, "num_kv_heads is 4"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
        ("mpt", {"attn_config": {"alibi": False}}, "alibi is false"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(tmp_path, name, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(CATALOGUE[name] | settings))
    with pytest.raises(CheckpointError, match=message):
        open_llm(tmp_path, load_format="dummy")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_norm_of_the_results_spans_the_heads_of_all_ranks(tmp_path, ranks):
    """BitNet has one, and only a spec file asks for it."""
    config = make_config(**SMALL, num_hidden_layers=1)
    tensors = make_tensors(config)
    model = load_reference(write_checkpoint(tmp_path, config, tensors))
    gains = torch.linspace(0.5, 2, config["hidden_size"])
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
        lambda _, inputs: torch.rms_norm(inputs[0], gains.shape, gains, 0.05)
    )
    write_checkpoint(tmp_path, config, tensors | {"model.layers.0.self_attn.inner.weight": gains})
    norm = {"name": "inner", "epsilon": 0.05}
    spec = {"version": 1, "base": "llama", "layers": {"attention": {"output_norm": norm}}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    arguments = {"model_spec": tmp_path / "spec.json", "tensor_parallel_size": ranks}
    assert_matches_in_fp32(run_tiny(tmp_path, lengths=[23], **arguments), model)
