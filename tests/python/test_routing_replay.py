"""Recording a run's routing, and making another run follow it."""

import json
from pathlib import Path

import numpy as np
import pytest

from conftest import open_tiny
from families import FAMILIES
from test_cli import cli as cli
from tiny import exactly
from tokenmill._bench import routing
from tokenmill._bench.layers import profiled_llm

DEEPSEEK = FAMILIES["deepseek_v3"]  # 2 layers with 12 experts in groups, 3 a token, and a bias
FEW_ROWS = FAMILIES["qwen2_moe"] | {
    "hidden_size": 192,
    "moe_intermediate_size": 64,
    "mlp_only_layers": [],
}
PROMPTS = [[5, 6, 7], [8, 9, 10]]


def write_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def open_replaying(folder, device, routes):
    cache = {"max_tokens": 256}
    return profiled_llm(routes)(folder, device=device, load_format="dummy", kv_cache_config=cache)


@pytest.mark.parametrize("config", [DEEPSEEK, FEW_ROWS], ids=["groups", "softmax"])
def test_other_prompts_take_the_recorded_experts(tmp_path, device, config):
    folder = write_config(tmp_path / "model", config)
    with open_tiny(folder, device) as llm:
        steps = routing.collect(llm, [[20, 21, 22, 23]], 4)
    recorded = np.concatenate(steps[1:], axis=1)
    with open_replaying(folder, device, recorded) as llm:
        params = exactly(5, return_routed_experts=True)
        taken = llm.generate([40, 41, 42, 43], params).outputs[0].routed_experts
    assert np.array_equal(taken[4:].transpose(1, 0, 2), recorded)


def test_a_routing_that_does_not_fit_the_model_is_refused(tmp_path, tiny_folder):
    folder = write_config(tmp_path / "model", DEEPSEEK)
    for model, routes, words in [
        (folder, np.zeros((3, 1, 3), np.int32), "has 3 layers, and the model has 2"),
        (folder, np.full((2, 1, 3), 12, np.int32), "3 of its 12 experts"),
        (tiny_folder, np.zeros((1, 1, 3), np.int32), "the model has 0 with experts"),
    ]:
        with pytest.raises(ValueError, match=words):
            open_replaying(model, "cpu", routes)


def test_the_commands_write_and_replay_a_file(cli, tmp_path):
    write_config(tmp_path / "model", DEEPSEEK)
    lines = [{"task_id": i, "input_ids": p, "output_tokens": 1} for i, p in enumerate(PROMPTS)]
    Path("data").write_text("".join(json.dumps(line) + "\n" for line in lines))
    bench = "bench -m ./model {} --config small.yaml --batch-size 2 --steps 3 "
    cli(bench.format("routing") + "--dataset data --calibration-file-path routes")
    Path("routes").write_text("\ufeff" + Path("routes").read_text(), newline="\r\n")
    steps = routing.read_calibration(Path("routes"), 12)
    assert [step.shape for step in steps.values()] == [(2, 6, 3)] + 3 * [(2, 2, 3)]

    layers = bench.format("layers")
    for flags in ("--replay-file-path routes", "--routing-skew 1"):
        said = cli(f"{layers} --context 1 {flags}").out
        assert "experts gate_up" in said
        assert "replay" not in said
    cli(f"{layers} --phase prompt --context 3 --replay-file-path routes --replay-stop-iter 0")
    for flags, words in [
        ("--replay-file-path routes --replay-start-iter 0", "2 tokens, and the iterations"),
        ("--replay-file-path data", "no routing file"),
        ("--replay-stop-iter 1", "need --replay-file-path"),
        ("--replay-file-path routes --routing-skew 1", "either"),
    ]:
        assert words in cli(layers + flags, status=1).err


def test_a_zipf_draw_is_as_skewed_as_its_exponent_says():
    (drawn,) = routing.draw_zipf(1, 20_000, 4, 2)
    assert (drawn[:, 0] != drawn[:, 1]).all()
    shares = np.sort(np.bincount(drawn[:, 0]))[::-1] / len(drawn)
    assert shares == pytest.approx(np.array([12, 6, 4, 3]) / 25, abs=0.01)
