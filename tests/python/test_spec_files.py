"""Spec files: real architectures from another base, refusals, and the format's stability."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import Tensors, make_tensors, write_checkpoint
from families import FAMILIES
from peft_adapters import load_adapted, run_together, write_adapter
from reference import (
    assert_close_in_16_bits,
    assert_matches_in_fp32,
    load_reference,
    open_llm,
    run_tiny,
)
from spec_models import CONFIGS, SPECS, change_config, write_pair
from test_reference_fp8 import FORMATS
from test_reference_fp8 import write_pair as write_fp8_pair
from tiny import exactly
from tokenmill import _core
from tokenmill._cli.main import run
from tokenmill._files import read_yaml
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import MTPDecodingConfig

PLAIN = {"version": 1, "base": "llama"}


def attention(**options):
    return {"layers": [{"attention": options}]}


def reference(folder):
    return load_reference(folder, attn_implementation="eager")  # Only that has soft caps.


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("internlm2"), "internlm2")


@pytest.fixture
def llama(pair, tmp_path):
    return Path(shutil.copytree(pair[0], tmp_path / "llama"))


@pytest.mark.parametrize("name", CONFIGS)
def test_an_example_matches_transformers(tmp_path, name):
    known, novel = write_pair(tmp_path, name)
    runs = run_tiny(novel, model_spec=SPECS / f"{name}.yaml")
    assert_matches_in_fp32(runs, reference(known))


def test_it_runs_in_16_bits_on_each_device(pair, device):
    runs = run_tiny(pair[1], device, "bfloat16", model_spec=SPECS / "internlm2.yaml")
    assert_close_in_16_bits(runs, pair[0])


def test_it_takes_the_config_that_transformers_saves(tmp_path):
    known, novel = write_pair(tmp_path, "gpt_neox")
    (model := reference(known)).config.save_pretrained(novel)
    change_config(novel, model_type="novel")
    assert_matches_in_fp32(run_tiny(novel, model_spec=SPECS / "gpt_neox.yaml"), model)


def test_an_adapter_on_two_ranks_matches_peft(tmp_path):
    known, novel = write_pair(tmp_path, "gpt_neox")
    targets = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    adapter = write_adapter(known, tmp_path / "adapter", r=4, target_modules=targets)
    spec = SPECS / "gpt_neox.yaml"
    [runs] = run_together(novel, [adapter], tensor_parallel_size=2, model_spec=spec)
    assert_matches_in_fp32(runs, load_adapted(known, adapter))


def test_experts_in_fp8_over_ranks_leave_no_tensor_unused(tmp_path):
    folder, wide = write_fp8_pair(tmp_path, FORMATS["compressed_static"], FAMILIES["mixtral"])
    change_config(folder, model_type="novel")
    ranks = {"tensor_parallel_size": 2, "moe_expert_parallel_size": 2, "pipeline_parallel_size": 2}
    spec = {"version": 1, "base": "mixtral", "ignore_keys": ["moe_intermediate_size"]}
    assert_matches_in_fp32(run_tiny(folder, model_spec=spec, **ranks), reference(wide))


def test_a_rule_reaches_the_mtp_module_which_counts_as_used(tmp_path):
    config = FAMILIES["glm4_moe"]
    tensors = Tensors()
    tensors |= {name.replace("o_proj", "wo"): it for name, it in make_tensors(config).items()}
    tensors.linear("model.layers.2.join", 96, 192)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        tensors.norm(f"model.layers.2.{norm}", 96)
    write_checkpoint(tmp_path, config | {"model_type": "novel", "num_hidden_layers": 2}, tensors)
    spec = {"version": 1, "base": "glm4_moe", "mtp": {"projection": "model.layers.2.join"}}
    spec |= attention(output="wo")
    replies = []
    for drafts in (None, MTPDecodingConfig(draft_len_schedule={8: 2})):
        with open_llm(tmp_path, model_spec=spec, speculative_config=drafts) as llm:
            output = llm.generate([1, 2, 3], exactly(8, return_perf_metrics=True))
        replies.append(output.outputs[0].token_ids)
    assert replies[0] == replies[1]
    assert output.outputs[0].request_perf_metrics.speculative_decoding.total_draft_tokens > 0


def test_check_names_the_layer_that_a_spec_gets_wrong(tmp_path, capsys):
    folder = write_checkpoint(tmp_path / "model", CONFIGS["gemma2"])
    spec = read_yaml(SPECS / "gemma2.yaml")
    flags = f"--model_spec {tmp_path}/spec.json --device cpu --cpu-threads 1 --tokens 40".split()
    for status, rules in [(0, []), (3, [{"where": [-2], "attention": {"softcap": None}}])]:
        (tmp_path / "spec.json").write_text(json.dumps(spec | {"layers": spec["layers"] + rules}))
        assert run(["check", str(folder), *flags]) == status
    assert "The first part that differs is layer 1" in capsys.readouterr().out


def test_a_file_as_windows_saves_it_works_from_a_config_file(pair, tmp_path, tiny_folder):
    text = (SPECS / "internlm2.yaml").read_text().replace("\n", "\r\n\r\n")
    (tmp_path / "spec.yaml").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "options.yaml").write_text(f"model_spec: {tmp_path / 'spec.yaml'}")
    flags = f"--config {tmp_path}/options.yaml --device cpu --isl 4 --osl 2 --num-requests 1"
    assert run(["bench", "-m", str(pair[1]), "throughput", *flags.split()]) == 0


def test_an_unknown_type_points_to_the_nearest_family(llama):
    for keys, nearest in [
        ({"model_type": "novel", "architectures": None}, "llama"),
        ({"model_type": "novel", "odd_gain": 2}, "llama, which does not read odd_gain"),
        ({"model_type": "qwen3_5000", "odd_gain": None}, "qwen3"),
    ]:
        change_config(llama, **keys)
        with pytest.raises(
            CheckpointError, match=rf"family that it knows is {nearest}.*model_spec"
        ):
            open_llm(llama)


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("1 + 2 * 3 ** 2 - 4 / 2", 17),
        ("(20 - 2 - 3) // 2 + -7 % 4 + 2 ** 3 ** 2 / 512", 9),
        ("$absent else $absent.deeper * 2 else $vocab_size - 11", 200),
        ("$nested.sizes[1] * ($nothing else 2)", 14),
    ],
)
def test_a_formula_has_its_value(llama, formula, value):
    change_config(llama, nested={"sizes": [5, 7]}, nothing=None)
    spec = PLAIN | {"max_positions": formula, "ignore_keys": ["nested"]}
    with open_llm(llama, model_spec=spec, max_seq_len=None) as llm:
        assert llm.info["max_seq_len"] == value


@pytest.mark.parametrize(
    ("where", "layers"),
    [
        ([0, -1], [0, 2]),
        ("layer >= 1 and not layer > 1 or layer == 5", [1]),
        ("layer < 1 or layer != 1", [0, 2]),
        ("layer <= 1 and true", [0, 1]),
        ("layer + 1 in $picked", [2]),
        ("$kinds[layer] == 'b'", [1, 2]),
        ("$absent else false", []),
    ],
)
def test_a_rule_changes_the_layers_that_it_chooses(llama, where, layers):
    change_config(llama, picked=[3, 9], kinds=["a", "b", "b"])
    tensors = load_file(llama / "model.safetensors")
    for layer in layers:
        module = f"model.layers.{layer}.mlp"
        tensors[f"{module}.out.weight"] = tensors.pop(f"{module}.down_proj.weight")
    save_file(tensors, llama / "model.safetensors")
    rule = {"where": where, "mlp": {"down": "out"}}
    open_llm(
        llama, model_spec=PLAIN | {"layers": rule, "ignore_keys": ["picked", "kinds"]}
    ).shutdown()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "novelty": 1}, "version is 2; this tokenmill reads version 1, so upgrade"),
        ({"version": None}, 'write "version: 1"'),
        ({"base": "Lama"}, 'base is "Lama"; no family has this model type; did you mean llama'),
        (attention(windows=3), "layers[0].attention.windows is 3; there is no such option; did"),
        ({"layers": {"where": False, "mlp": {"x": 1}}}, "layers.mlp.x is 1; there is no such"),
        (attention(window=-3), "attention.window is -3; it must be a whole number from 1 to"),
        (
            attention(window="$vocab_size / 2"),
            "that gives 105.5 in layer 0, and it must be a whole",
        ),
        (attention(window="$windows"), 'window is "$windows"; config.json gives no windows'),
        (attention(window="vocab_size"), "look at character 1. A key of config.json is written"),
        (attention(qkv_bias=1), "attention.qkv_bias is 1; it must be true or false"),
        (attention(head_dim=8), "head_dim is 8; it must be given together with rope.theta"),
        (attention(rope={"fraction": 0.2}), "rope.fraction is 0.2; it must be an even share"),
        (attention(temperature={"period": 8}), "it needs a scale"),
        ({"norms": {"bias": True}}, "norms.bias is true; only the kind layer can have a bias"),
        (attention(norm_after=True), "norm_after is true; a new norm needs a name"),
        (attention(parallel=True), "in layer 0, the first branch cannot be parallel"),
        (attention(kv_heads=4), "model.layers.0.self_attn: kv_heads must divide heads"),
        (attention(alibi=True, softcap=5), "softcap and alibi"),
        ({"layers": {"moe": {"top_k": 1}}}, "the base gives these layers no such op"),
        ({"layers": {"where": [3], "mlp": {}}}, "layers.where[0] is 3"),
        ({"head": {"scale": "1 / 0"}}, 'head.scale is "1 / 0"; it does not give a finite number'),
        ({"head": {"scale": "layer"}}, "only the options under layers"),
        ({"config": {"rms_eps": 0.1}}, "config.rms_eps is 0.1; the base, llama, does not read"),
        ({"config": {"hidden_size": 7}}, "config.hidden_size is 7; it must be a multiple of 8"),
        ({"require": {"hidden_act": "gelu"}}, 'hidden_act is "silu"; model_spec requires "gelu"'),
        (attention(qk_norm=True), "has no tensor model.layers.0.self_attn.q_norm.weight"),
        (attention(qkv="q_proj"), "model.layers.0.self_attn.q_proj.weight has"),
        ({"head": {"norm": None}}, "holds model.norm.weight, which model_spec has no use for"),
    ],
)
def test_a_wrong_spec_is_refused_by_name(pair, changes, message):
    with pytest.raises((CheckpointError, ValueError), match=re.escape(message)):
        open_llm(pair[0], model_spec=PLAIN | changes)


def test_no_key_and_no_tensor_is_ignored_unless_the_spec_says_so(llama):
    scaling = {"rope_type": "linear", "factor": 2.0, "bend": 3}
    change_config(llama, gain=2, off=None, attn={"clip": 6, "tilt": 1}, rope_scaling=scaling)
    tensors = load_file(llama / "model.safetensors")
    save_file(tensors | {"model.layers.1.gain": torch.ones(1)}, llama / "model.safetensors")
    spec = PLAIN | attention(clip="$attn.clip")
    with pytest.raises(CheckpointError, match=r"config.json: attn.tilt, gain, rope_scaling.bend\."):
        open_llm(llama, model_spec=spec)
    spec |= {"require": {"attn.tilt": 1.0}, "ignore_keys": ["gain", "rope_scaling.bend"]}
    with pytest.raises(CheckpointError, match=r"holds model.layers.1.gain, which"):
        open_llm(llama, model_spec=spec)
    open_llm(llama, model_spec=spec | {"ignore_tensors": ["*.gain"]}).shutdown()


@pytest.mark.parametrize(("kind", "positions"), [("linear", 9000), ("dynamic", 4096)])
def test_only_a_rope_that_depends_on_the_length_limits_it(llama, kind, positions):
    spec = (
        PLAIN | {"max_positions": 9000} | attention(rope={"scaling": {"type": kind, "factor": 2}})
    )
    cache = {"max_tokens": 9216}
    with open_llm(llama, model_spec=spec, max_seq_len=None, kv_cache_config=cache) as llm:
        assert llm.info["max_seq_len"] == positions


def test_model_kwargs_reach_formulas_and_are_never_overruled(llama):
    spec = PLAIN | {"config": {"max_position_embeddings": "$length else 50"}}
    overrides = {"length": 70, "num_hidden_layers": 1}
    with open_llm(llama, model_spec=spec, max_seq_len=None, model_kwargs=overrides) as llm:
        assert (llm.info["max_seq_len"], llm.info["layers"]) == (70, 1)
    with pytest.raises(CheckpointError, match="model_kwargs sets this key too"):
        open_llm(llama, model_spec=spec, model_kwargs={"max_position_embeddings": 60})


def option_words():
    """Each option as "table: name", and each value of a choice after its option."""
    for table, name, kind, _, _ in _core.spec_file_options():
        yield f"{table}: {name}"
        for value in kind.split("one of ")[1].split(", ") if kind.startswith("one of ") else ():
            yield f"{table}: {name}={value}"


def test_version_1_keeps_its_names():
    """Users store these files. A new option joins the list, and no line ever leaves it."""
    lines = (Path(__file__).parent / "spec_file_names.txt").read_text().splitlines()
    tables = (line.split(": ") for line in lines)
    pinned = {f"{table}: {word}" for table, words in tables for word in words.split()}
    assert pinned == set(option_words())
