"""Ranks in real processes against one rank. On a GPU two NCCL ranks share the card."""

import contextlib
import functools
import json

import pytest

from checkpoints import make_config, write_checkpoint
from conftest import keep_ray_local
from families import FAMILIES
from parallel_models import (
    LAYOUTS,
    MODELS,
    Alone,
    assert_same_logprobs,
    open_model,
    prompt_of,
    settings_for,
    write_model,
)
from processes import assert_all_end, processes_of, python_process
from tokenmill import LlmArgs, _core
from tokenmill._launch.parallel import parallel_config
from tokenmill._options import engine_config

ON_A_GPU = [("dense", "tp2"), ("dense", "pp2"), ("moe", "ep2"), ("mamba", "tp2"), ("latent", "pp2")]
on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with contextlib.ExitStack() as opened:

        @functools.cache
        def make(kind, device="cpu"):
            one = Alone(write_model(tmp_path_factory.mktemp(kind), kind, device), device)
            opened.enter_context(one.llm)
            return one

        yield make


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(kind, layout) for kind in MODELS for layout in LAYOUTS if (kind, layout) != ("dense", "ep2")],
)
def test_ranks_match_one_with_adapters_drafts_and_reuse(alone, kind, layout):
    with alone(kind).open(**LAYOUTS[layout]) as llm:
        alone(kind).assert_matched_by(llm)
        processes = processes_of(llm)
        assert len(set(processes)) == (4 if layout == "tp2_pp2" else 2)
    assert_all_end(processes, seconds=0)


@on_gpu
@pytest.mark.timeout(90, method="thread")
@pytest.mark.parametrize(("kind", "layout"), ON_A_GPU)
def test_nccl_ranks_match_one(alone, device, kind, layout):
    with alone(kind, device).open(gpus_per_node=1, **LAYOUTS[layout]) as llm:
        alone(kind, device).assert_matched_by(llm)


@on_gpu
@pytest.mark.timeout(90, method="thread")
def test_a_ray_actor_on_a_gpu_matches_one_rank(alone, device, monkeypatch, tmp_path_factory):
    """Ray gives each actor a whole GPU, so one card holds one."""
    pytest.importorskip("ray")
    keep_ray_local(monkeypatch, tmp_path_factory)
    with alone("dense", device).open(orchestrator_type="ray") as llm:
        alone("dense", device).assert_matched_by(llm)
        [gpu] = llm.collective_rpc("report_device_id")
        assert gpu in _core.gpu_ids()


@pytest.mark.timeout(90, method="thread")
def test_ranks_that_no_launcher_started_need_no_mpi(alone, device, monkeypatch):
    one = alone("dense", device)
    rendezvous = _core.Rendezvous("")
    config = {"tensor": 2, "gpus_per_node": 1, "rendezvous": rendezvous}
    monkeypatch.setattr(engine_config, "parallel_config", lambda args: config)
    program = "from tokenmill import _core; _core.serve_rank(input(), int(input()), None)"
    with contextlib.ExitStack() as stack:
        for rank in range(2):
            child = stack.enter_context(python_process("-c", program, stdout=None, stderr=None))
            print(rendezvous.ticket(), rank, sep="\n", file=child.stdin, flush=True)
        with one.open() as llm:
            one.assert_matched_by(llm)
            for process in processes_of(llm):
                libraries = " ".join(part.path for part in process.memory_maps())
                assert "libmpi" not in libraries
                assert ("libnccl" in libraries) == (device == "cuda")
        assert child.wait(10) == 0


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mixtral", {"tensor_parallel_size": 6, "moe_expert_parallel_size": 2}),
        ("glm4_moe", LAYOUTS["tp2"]),
        ("deepseek_v2", {"tensor_parallel_size": 3}),
        ("mamba2", LAYOUTS["tp2_pp2"]),
        ("nemotron_3", LAYOUTS["tp2_pp2"]),
        ("qwen3_5_moe", LAYOUTS["tp2"]),
    ],
)
def test_the_other_families_and_odd_sizes(tmp_path, capfd, family, sizes):
    folder = write_checkpoint(tmp_path, FAMILIES[family])
    with open_model(folder) as one, open_model(folder, **sizes) as llm:
        assert_same_logprobs(one, llm.generate(prompt_of(40, 1), settings_for(llm)), None)
        ranks = len(llm.info["ranks"])
        assert llm.info["weight_bytes"] < 1.7 / ranks * one.info["weight_bytes"]
    assert ".experts." not in capfd.readouterr().err  # Other ranks' are not reported as unused.


def test_each_rank_reads_only_its_part_of_the_checkpoint(tmp_path):
    write_checkpoint(tmp_path, make_config(intermediate_size=2048, num_hidden_layers=2))

    def bytes_read(load_format):
        with open_model(tmp_path, load_format=load_format, **LAYOUTS["tp2_pp2"]) as llm:
            return [process.io_counters().read_chars for process in processes_of(llm)]

    stored = (tmp_path / "model.safetensors").stat().st_size
    pairs = zip(bytes_read("auto"), bytes_read("dummy"), strict=True)
    assert [(real - none) / stored for real, none in pairs] == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        ("dense", {"tensor_parallel_size": 4}, "6 attention heads. These do: 1, 2, 3, 6$"),
        ("mamba", {"tensor_parallel_size": 3}, "8 recurrent heads. These do: 1, 2$"),
        ("dense", {"tensor_parallel_size": 3, "device": "cuda", "deterministic": True}, "most 2"),
        ("dense", {"pipeline_parallel_size": 4}, "sizes from 1 to 3"),
        ("dense", {"moe_expert_parallel_size": 2}, "has no routed experts"),
        ("moe", {"tensor_parallel_size": 2, "moe_expert_parallel_size": 3}, "must divide"),
        ("moe", {"tensor_parallel_size": 6, "moe_tensor_parallel_size": 6}, "these do: 2, 3, 6$"),
        ("moe", {"tensor_parallel_size": 2, "moe_tensor_parallel_size": 4}, "must be tensor_par"),
        ("moe", {"ray_worker_extension_cls": "a.B"}, "needs orchestrator_type='ray'"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_before_anything_starts(
    alone, monkeypatch, kind, sizes, message
):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ValueError, match=message):
        open_model(alone(kind).model.folder, **sizes)


def test_an_eagle3_head_narrows_the_sizes_that_fit(alone, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    head = make_config(num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=1)
    (tmp_path / "config.json").write_text(json.dumps(head | {"draft_vocab_size": 150}))
    (tmp_path / "model.safetensors").touch()
    drafter = {"decoding_type": "Eagle3", "speculative_model": tmp_path}
    drafter["eagle3_layers_to_capture"] = [0, 1]
    with pytest.raises(ValueError, match=r"3 attention heads\. These do: 1, 3$"):
        open_model(alone("dense").model.folder, tensor_parallel_size=2, speculative_config=drafter)


def test_the_sizes_for_experts_make_the_tensor_size_if_it_is_not_given():
    args = LlmArgs(model=".", moe_expert_parallel_size=2, moe_tensor_parallel_size=3)
    assert parallel_config(args).items() >= {"tensor": 6, "experts": 2}.items()
