"""`tokenmill check` passes right models, and names the part of a wrong one."""

import json
import sys

import numpy as np
import pytest

import tokenmill._check
from checkpoints import write_checkpoint, write_in_bf16
from encoder_models import decoder, write_class
from families import FAMILIES
from q4_checkpoints import write_q4_pair
from test_reference_attention import LONGROPE
from test_reference_fp8 import CONFIG, EXPERTS, FORMATS, write_pair
from test_reference_q4 import CASES
from tokenmill._check.reference import Reference
from tokenmill._check.verdict import Errors, judge, stretches
from tokenmill._cli.main import run

AGREES = "tokenmill agrees with transformers, to within rounding."


@pytest.fixture
def check(capsys):
    def run_check(folder, flags="", device="cpu"):
        status = run(
            ["check", str(folder), "--device", device, "--cpu-threads", "1", *flags.split()]
        )
        printed = capsys.readouterr()
        return status, (printed.err if status == 1 else printed.out)

    return run_check


@pytest.fixture
def in_transformers(monkeypatch):
    """Changes transformers' model, which comes to the same as a fault of ours."""

    def patch(change):
        load = Reference._load

        def changed(self, dtype):
            change(model := load(self, dtype))
            return model

        monkeypatch.setattr(Reference, "_load", changed)

    return patch


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt2", "--dtype float16"),
        ("gemma3_text", "--dtype bfloat16"),
        ("deepseek_v3", "--dtype bfloat16"),
        ("granite", "--dtype bfloat16"),
        ("qwen3_moe", "--dtype bfloat16 --quantization fp8"),
    ],
)
def test_a_right_model_passes(check, tmp_path, device, name, flags):
    status, printed = check(write_in_bf16(tmp_path, FAMILIES[name]), flags, device)
    assert (status, printed.splitlines()[-1]) == (0, AGREES), printed


@pytest.mark.parametrize("form", ["modelopt", "compressed_dynamic", "block"])
def test_an_fp8_checkpoint_passes(check, tmp_path, device, form):
    folder, _ = write_pair(tmp_path, FORMATS[form], EXPERTS.get(form, CONFIG))
    status, printed = check(folder, "--dtype bfloat16 --tokens 40", device)
    assert (status, printed.splitlines()[-1]) == (0, AGREES), printed


@pytest.mark.parametrize("name", ["modelopt_mixed", "conv1d"])
def test_a_4_bit_checkpoint_passes(check, tmp_path, device, name):
    folder, _ = write_q4_pair(tmp_path, *CASES[name])
    status, printed = check(folder, "--dtype bfloat16 --tokens 40", device)
    assert (status, printed.splitlines()[-1]) == (0, AGREES), printed


def test_ranks_pass_in_fp32(check, tmp_path):
    folder = write_checkpoint(tmp_path, FAMILIES["mixtral"])
    status, printed = check(folder, "--dtype float32 --tp-size 2 --pp-size 2")
    assert (status, printed.splitlines()[-1]) == (0, AGREES), printed


def test_the_real_smollm2_passes_in_bf16(check, smollm2, device):
    status, printed = check(smollm2, "--tokens 16" if device == "cpu" else "", device)
    assert (status, printed.splitlines()[-1]) == (0, AGREES), printed
    assert "in bfloat16" in printed


@pytest.mark.parametrize(
    ("name", "tensor", "factor", "part"),
    [
        ("llama", "model.embed_tokens.weight", 1.05, "the embedding"),
        ("llama", "model.layers.1.self_attn.q_proj.weight", 1.1, "layer 1"),
        ("llama", "model.norm.weight", 1.05, "the head"),
        ("qwen3_moe", "model.layers.2.mlp.gate.weight", 1.5, "layer 2"),
    ],
)
def test_only_the_wrong_part_is_named(check, in_transformers, tmp_path, name, tensor, factor, part):
    in_transformers(lambda model: model.get_parameter(tensor).data.mul_(factor))
    status, printed = check(write_in_bf16(tmp_path, FAMILIES[name]), "--dtype bfloat16")
    assert (status, printed.count("  differs in")) == (3, 1), printed
    assert f"The first part that differs is {part}, in " in printed


def test_the_prompt_crosses_the_window(check, in_transformers, tmp_path):
    in_transformers(lambda model: setattr(model.config, "sliding_window", None))
    folder = write_in_bf16(tmp_path, FAMILIES["mistral"] | {"sliding_window": 250})
    status, printed = check(folder, "--dtype bfloat16")
    assert status == 3
    assert "is layer 0, in the prompt beyond the window and in decode." in printed
    status, printed = check(folder, "--dtype bfloat16 --tokens 20")
    assert (status, "The window of 250 tokens was not crossed" in printed) == (0, True)


def test_prompt_and_decode_stay_on_one_side_of_longropes_length(check, tmp_path):
    folder = write_checkpoint(tmp_path, LONGROPE["phi3"] | {"sliding_window": 262144})
    status, printed = check(folder, "--dtype float32 --tokens 33")
    assert (status, "65 tokens of prompt" in printed, "crossed" in printed) == (0, True, False)
    status, printed = check(folder, "--dtype float32 --tokens 32")
    assert (status, "length of 64 tokens was not crossed; --tokens 80" in printed) == (0, True)


def test_overrides_reach_both_sides(check, tmp_path):
    folder = write_in_bf16(tmp_path, FAMILIES["llama"])
    scaling = {"rope_type": "linear", "factor": 2.0}
    overrides = {"rope_scaling": scaling, "rms_norm_eps": 0.1, "num_hidden_layers": 2}
    (tmp_path / "options.yaml").write_text(json.dumps({"model_kwargs": overrides}))
    status, printed = check(folder, f"--dtype float32 --config {tmp_path / 'options.yaml'}")
    assert (status, "layer 2" in printed) == (0, False), printed


def test_near_ties_are_no_fault_but_a_wrong_decode_or_a_nan_is():
    random = np.random.default_rng(0)
    paths = stretches(200, 232, 0)

    def errors(ties):
        return np.where(random.random(232) < ties, 0.1, random.uniform(0.002, 0.004, 232))

    for ties in [0, 0.05, 0.3] * 100:
        assert judge(Errors("", errors(ties), errors(ties)), paths).differs_in == []
    for wrong in (0.05, np.nan):
        ours = np.concatenate([errors(0.1)[:200], np.full(32, wrong)])
        assert judge(Errors("", ours, errors(0.1)), paths).differs_in == ["decode"]


def test_a_checkpoints_code_runs_only_when_asked(check, tmp_path):
    config = {"model_type": "untrusted", "auto_map": {"AutoConfig": "novel.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    status, printed = check(tmp_path)
    assert (status, "--trust-remote-code" in printed) == (1, True)
    assert not (tmp_path / "ran").exists()


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "novel"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_an_unknown_type_is_checked_with_its_own_code_and_a_spec(check, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = write_in_bf16(tmp_path / "model", FAMILIES["llama"])
    classes = {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}
    config = FAMILIES["llama"] | {"model_type": "novel", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "novel.py").write_text(REMOTE_CODE)
    (tmp_path / "spec.yaml").write_text("version: 1\nbase: llama\n")
    flags = f"--trust-remote-code --model-spec {tmp_path}/spec.yaml --tokens 20"
    status, printed = check(folder, flags)
    assert (status, printed.splitlines()[-1]) == (0, AGREES), printed


def test_an_encoder_is_refused(check, tmp_path):
    write_class(tmp_path, decoder("qwen3"), "AutoModelForSequenceClassification")
    status, error = check(tmp_path)
    assert status == 1
    assert "check compares only models that generate" in error


def test_without_torch_it_says_what_to_install(check, tmp_path, monkeypatch):
    monkeypatch.delattr(tokenmill._check, "reference")
    monkeypatch.delitem(sys.modules, "tokenmill._check.reference")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert check(tmp_path) == (
        1,
        "tokenmill: error: check needs torch: pip install 'tokenmill[check]'\n",
    )
