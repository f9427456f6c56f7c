"""Adapters through `LLM` and the server: their forms, their limits, and what is refused."""

import gc
import json
import tempfile

import huggingface_hub.constants
import numpy as np
import pytest

from checkpoints import save_adapter
from serving import Served
from test_cli import cli as cli
from test_cli import read_json
from tiny import exactly
from tokenmill.errors import CheckpointError, RequestError
from tokenmill.llmapi import LoRARequest

CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
DOWN = "base_model.model.model.layers.0.mlp.down_proj"
A, B = f"{DOWN}.lora_A.weight", f"{DOWN}.lora_B.weight"


def make_tensors(seed=0, deviation=1):
    random = np.random.default_rng(seed)
    return {A: random.normal(0, deviation, (4, 192)), B: random.normal(0, deviation, (128, 4))}


def write_adapter(folder, seed=0):
    return save_adapter(folder, make_tensors(seed), CONFIG)


def answer(llm, request=None, prompt="red"):
    return llm.generate(prompt, exactly(6), False, request).outputs[0].token_ids


def test_a_folder_a_hub_id_tensors_and_an_id_agree(make_llm, tmp_path, monkeypatch):
    folder = write_adapter(tmp_path / "models--owner--adapter/snapshots" / ("a" * 40))
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    llm = make_llm()
    expected = answer(llm, LoRARequest("folder", 1, folder))
    assert expected != answer(llm)
    assert answer(llm, LoRARequest("hub", 2, "owner/adapter")) == expected
    llm.load_lora_adapter(LoRARequest("memory", 3, tensors=make_tensors(), config=CONFIG))
    listed = [(one["id"], one["path"], one["on_device"]) for one in llm.list_lora_adapters()]
    assert listed == [(1, str(folder), True), (2, str(folder), True), (3, "", False)]
    later = llm.generate_async("red", exactly(6), LoRARequest("id", 3))
    llm.unload_lora_adapter(3)
    assert later.result().outputs[0].token_ids == expected
    with pytest.raises(ValueError, match="adapter 3 is not known"):
        answer(llm, LoRARequest("id", 3))
    with pytest.raises(ValueError, match="adapter 3 is not loaded"):
        llm.unload_lora_adapter(3)


def test_the_first_pattern_that_matches_wins(cpu_llm):
    def with_config(**options):
        request = LoRARequest("", 1, tensors=make_tensors(), config=CONFIG | options)
        return answer(cpu_llm, request)

    patterned = with_config(alpha_pattern={r"mlp\.\w+": 0.001, "down_proj": 8})
    assert patterned == with_config(lora_alpha=0.001) != with_config()


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"bias": "all"}, {}, "bias is"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"target_parameters": "experts.down_proj"}, {}, "target_parameters"),
        ({"an_option_of_next_year": 3}, {}, "an_option_of_next_year"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"rank_pattern": {"(q_proj": 2}}, {}, "regular expression"),
        ({"use_dora": True}, {}, "no lora_magnitude_vector"),
        ({"r": 5}, {}, r"is \[4, 192\], .* \[5, 192\]"),
        ({"r": 65}, {}, "max_lora_rank is 64"),
        ({}, {B: None}, "needs both"),
        ({}, {A: None, B: None}, "no LoRA tensors"),
        ({}, {A.replace(".0.", ".9."): np.ones((4, 192))}, "layers.9.mlp.down_proj, which is not"),
        ({}, {f"{DOWN}.lora_B.bias": np.ones(128)}, "lora_B.bias is not"),
        ({}, {f"{DOWN}.base_layer.weight": np.ones((128, 192))}, "differs from the model's"),
        ({}, {A: np.full((4, 192), np.nan)}, "not finite"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(cpu_llm, options, tensors, message):
    kept = {name: one for name, one in (make_tensors() | tensors).items() if one is not None}
    with pytest.raises((CheckpointError, RequestError), match=message):
        answer(cpu_llm, LoRARequest("bad", 9, tensors=kept, config=CONFIG | options))
    assert 9 not in [one["id"] for one in cpu_llm.list_lora_adapters()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lora_config": {"max_lora_rank": 3}}, "max_lora_rank is 3"),
        ({"lora_config": {"lora_target_modules": ["attn_qkv"]}}, "lora_target_modules leaves out"),
        ({"lora_config": {"lora_target_modules": ["moe_gate"]}}, "experts.up_proj, .* down_proj"),
        ({"peft_cache_config": {"host_cache_size": 100}}, "raise host_cache_size"),
        ({"peft_cache_config": {"device_cache_percent": 1e-12}}, "raise device_cache_percent"),
    ],
)
def test_limits_take_effect(make_llm, tmp_path, arguments, message):
    with pytest.raises((CheckpointError, ValueError), match=message):
        answer(make_llm(**arguments), LoRARequest("", 1, write_adapter(tmp_path)))


def test_the_counts_of_both_caches_take_effect(make_llm, tmp_path):
    llm = make_llm(lora_config={"max_loras": 1, "max_cpu_loras": 2})
    for number in range(3):
        answer(llm, LoRARequest("", number, write_adapter(tmp_path / str(number), number)))
    places = [(one["on_host"], one["on_device"]) for one in llm.list_lora_adapters()]
    assert places == [(False, False), (True, False), (True, True)]


def test_the_operator_loads_adapters_and_clients_name_them_as_models(make_llm, tmp_path):
    llm = make_llm()
    with Served(llm, api_keys=("user",), operator_key="operator") as served:

        def manage(action, key="operator", **body):
            return served.fetch(f"/v1/{action}_lora_adapter", body, key)[0]

        def ask(model):
            fields = {"model": model, "temperature": 0, "max_tokens": 6}
            text, chat = served.complete(**fields), served.chat(**fields)
            assert text.model == chat.model == model
            return text.choices[0].text, chat.choices[0].message.content

        first, second = (str(write_adapter(tmp_path / str(seed), seed)) for seed in (0, 1))
        assert manage("load", "user", lora_name="a", lora_path=first) == 403
        assert manage("load", lora_name="tiny", lora_path=first) == 400
        assert manage("load", lora_name="a", lora_path=str(tmp_path)) == 400
        assert manage("load", lora_name="a", lora_path=first) == 200
        assert [model.id for model in served.client.models.list()] == ["tiny", "a"]
        assert served.client.models.retrieve("a").parent == "tiny"
        before = ask("a")
        assert manage("load", lora_name="a", lora_path=second) == 200
        for replies in zip(before, ask("a"), ask("tiny"), strict=True):
            assert len(set(replies)) == 3
        assert manage("unload", "user", lora_name="a") == 403
        assert [manage("unload", lora_name="a") for _ in range(2)] == [200, 404]
        assert served.fetch("/v1/completions", {"model": "a", "prompt": "red"})[0] == 404
        assert llm.list_lora_adapters() == []


def test_a_served_adapter_outlasts_changes_to_its_files(make_llm, tmp_path, monkeypatch):
    copies = tmp_path / "copies"
    copies.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(copies))
    folders = [write_adapter(tmp_path / name, seed) for seed, name in enumerate("ab")]
    llm = make_llm(lora_config={"max_loras": 1, "max_cpu_loras": 1, "lora_dir": folders})
    with Served(llm, operator_key="operator") as served:

        def ask(model):
            return served.complete(model=model, temperature=0, max_tokens=6).choices[0].text

        first = ask("a")
        write_adapter(folders[0], seed=1)
        assert ask("a") == first != ask("b")
        assert not llm.list_lora_adapters()[0]["on_host"]
        assert ask("a") == first

        body = {"lora_name": "a", "lora_path": str(folders[0])}
        assert served.fetch("/v1/load_lora_adapter", body, "operator")[0] == 200
        assert ask("a") == ask("b")
        (folders[0] / "adapter_config.json").write_text("{")
        refusal = served.fetch("/v1/load_lora_adapter", body, "operator")[1]["error"]
        assert str(folders[0]) in refusal["message"]
        gc.collect()
        assert len(list(copies.iterdir())) == 2


def test_lora_dir_loads_adapters_under_their_indices(make_llm, tmp_path):
    folders = [write_adapter(tmp_path / str(seed), seed) for seed in (0, 1)]
    llm = make_llm(lora_config={"lora_dir": [str(folder) for folder in folders]})
    loaded = answer(llm, LoRARequest("", 1))
    assert loaded == answer(llm, LoRARequest("", 7, folders[1])) != answer(llm, LoRARequest("", 0))
    with pytest.raises(CheckpointError, match="no adapter folder"):
        make_llm(lora_config={"lora_dir": tmp_path / "missing"})


def test_tensors_that_text_never_passes_through_are_left_out(cpu_llm):
    def with_tensors(*names):
        tensors = make_tensors() | {f"base_model.model.{name}": np.ones((4, 9)) for name in names}
        return answer(cpu_llm, LoRARequest("", 1, tensors=tensors, config=CONFIG))

    towers = ["model.visual.blocks.0.attn.qkv", "vision_tower.fc1", "multi_modal_projector.linear"]
    assert with_tensors(*(f"{tower}.lora_A.weight" for tower in towers)) == with_tensors()


@pytest.mark.parametrize("source", ["", "--random-lora-rank 16"], ids=["own", "random"])
def test_bench_gives_each_request_its_adapter(cli, make_llm, tmp_path, source):
    llm = make_llm()
    for number in (0, 1):
        write_adapter(tmp_path / str(number), seed=number)
    cli(
        f"bench -m DIR prepare-dataset --output data --rand-task-id 0 1 --lora-dir {tmp_path} "
        f"{source} token-norm-dist --num-requests 8 --input-mean 5 --output-mean 6"
    )
    cli("bench throughput TINY --dataset data --output-json outputs")
    lines = [json.loads(line) for line in (tmp_path / "data").read_text().splitlines()]
    assert {line["lora_request"]["lora_int_id"] for line in lines} == {0, 1}
    for record in read_json("outputs"):
        line = lines[record["task_id"]]
        alone = answer(llm, LoRARequest(**line["lora_request"]), line["input_ids"])
        assert record["output_ids"] == [alone]
    assert [one["rank"] == 16 for one in llm.list_lora_adapters()] == [bool(source)] * 2
