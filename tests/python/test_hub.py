"""Hub ids, against a cache and a download that the test supplies."""

import fnmatch
import itertools
import json
import shutil
import threading

import huggingface_hub.constants
import pytest
import torch

import tiny
from checkpoints import make_tensors, write_checkpoint
from conftest import open_tiny
from encoder_records import dense, pooled, random_tensors, write_files
from tokenmill import LLM
from tokenmill._files import find_adapter, find_model
from tokenmill.errors import CheckpointError
from tokenmill.llmapi import DraftTargetDecodingConfig

COMMIT = "a" * 40


class Hub:
    """Offers the folders under `root`, by the names owner/FOLDER."""

    def __init__(self, root):
        self.root = root
        self.sent = []
        self.revisions = []
        self.is_down = False

    def snapshot(self, name):
        return self.root / "cache" / f"models--owner--{name}" / "snapshots" / COMMIT

    def download(self, repository, *, revision=None, allow_patterns):
        self.revisions.append(revision)
        if self.is_down:
            raise ConnectionError("no\nnetwork")
        name = repository.removeprefix("owner/")
        snapshot = self.snapshot(name)
        snapshot.mkdir(parents=True, exist_ok=True)
        (snapshot.parents[1] / "refs").mkdir(exist_ok=True)
        (snapshot.parents[1] / "refs/main").write_text(COMMIT)
        for file in self.files(name):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                assert not file.endswith(".safetensors"), "Ctrl-C would wait for these weights"
                self.send(name, file)
        return str(snapshot)

    def files(self, name):
        folder = self.root / name
        return [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]

    def send(self, name, file):
        self.sent.append(file)
        (self.snapshot(name) / file).parent.mkdir(exist_ok=True)
        shutil.copy(self.root / name / file, self.snapshot(name) / file)

    def list(self, repository, *, revision):
        self.download(repository, revision=revision, allow_patterns=[])
        return self.files(repository.removeprefix("owner/"))

    def download_file(self, repository, file, *, revision):
        # Python waits for a pool's threads, even after Ctrl-C.
        assert threading.current_thread() is threading.main_thread()
        self.revisions.append(revision)
        self.send(repository.removeprefix("owner/"), file)

    def publish(self, name, shards=("model.safetensors",), **config):
        folder = tiny.write_model(self.root / name, generation_config={})
        write_checkpoint(folder, tiny.CONFIG | config, make_tensors(tiny.CONFIG), shards)
        (folder / "consolidated.safetensors").write_text("the same weights in another layout")

    @property
    def weights_sent(self):
        return sorted(name for name in self.sent if name.endswith(".safetensors"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download_file)
    return hub


def generate(name, **arguments):
    with open_tiny(f"owner/{name}", "cpu", **{"load_format": "auto"} | arguments) as llm:
        assert llm.generate("red", tiny.exactly(2)).outputs[0].length == 2


@pytest.mark.parametrize(
    "shards", [["model.safetensors"], ["layers[0].safetensors", "outside.safetensors"]]
)
def test_the_weights_that_the_index_names_come_once_and_from_one_commit(hub, shards):
    hub.publish("tiny", shards)
    generate("tiny", load_format="dummy")
    assert hub.weights_sent == []
    generate("tiny")
    assert (hub.weights_sent, hub.revisions[-1]) == (shards, COMMIT)
    hub.revisions.clear()
    generate("tiny")
    assert hub.revisions == []


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "t5"}, "t5.* nearest family that it knows is llama.* model_spec"),
        ({"hidden_act": "mish"}, "mish"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "3-bit"),
    ],
)
def test_an_unsupported_model_or_drafter_is_refused_before_any_weights_come(hub, config, named):
    hub.publish("tiny")
    hub.publish("other", **config)
    drafter = DraftTargetDecodingConfig(max_draft_len=2, speculative_model="owner/other")
    for name, arguments in [("other", {}), ("tiny", {"speculative_config": drafter})]:
        with pytest.raises(CheckpointError, match=named):
            generate(name, **arguments)
    assert hub.weights_sent == []


@pytest.mark.parametrize("files", [["pytorch_model.bin"], ["first.bin", "second.bin"]])
def test_pickled_weights_come_only_where_there_are_no_others(hub, files):
    tensors = make_tensors(tiny.CONFIG)
    places = dict(zip(tensors, itertools.cycle(files)))
    for name in ("both", "pickled"):
        hub.publish(name)
        for file in files:
            part = {key: it for key, it in tensors.items() if places[key] == file}
            torch.save(part, hub.root / name / file)
        if len(files) > 1:
            index = hub.root / name / "pytorch_model.bin.index.json"
            index.write_text(json.dumps({"weight_map": places}))
    (hub.root / "pickled" / "model.safetensors").unlink()
    for name, expected in [("both", []), ("pickled", files), ("pickled", files)]:
        generate(name)
        assert [file for file in hub.sent if file.endswith(".bin")] == expected


def test_a_drafters_weights_come_too(hub):
    hub.publish("tiny")
    hub.publish("small")
    drafter = DraftTargetDecodingConfig(max_draft_len=2, speculative_model="owner/small")
    generate("tiny", speculative_config=drafter)
    assert hub.weights_sent == ["model.safetensors"] * 2


def test_an_adapters_weights_come_from_the_commit_of_its_config(hub):
    files = ["adapter_config.json", "adapter_model.safetensors"]
    (hub.root / "tuned").mkdir()
    for file in [*files, "optimizer.pt"]:
        (hub.root / "tuned" / file).touch()
    assert find_adapter("owner/tuned") == hub.snapshot("tuned")
    assert (hub.sent, hub.revisions[-1]) == (files, COMMIT)


def test_image_settings_come_into_a_copy_that_was_made_for_text(hub):
    hub.publish("tiny", vision_config={})
    folder = find_model("owner/tiny", None, weights=True)
    (hub.root / "tiny" / "preprocessor_config.json").write_text("{}")
    assert find_model("owner/tiny", None, weights=True) == folder
    assert (folder / "preprocessor_config.json").exists()
    hub.revisions.clear()
    find_model("owner/tiny", None, weights=True)
    assert hub.revisions == []


def test_an_encoders_modules_come_too_even_into_a_copy_that_transformers_made(hub):
    hub.publish("tiny")
    generate("tiny")
    files = pooled(dense(128, 8, "activation.Tanh")) | {
        "2_Dense/model.safetensors": random_tensors(linear_weight=(8, 128), linear_bias=8)
    }
    write_files(hub.root / "tiny", files)
    for hub.is_down in (False, True):
        with open_tiny("owner/tiny", "cpu", load_format="auto", encode_only=True) as llm:
            assert llm.encode("red").logits.shape == (8,)
    assert hub.weights_sent == ["2_Dense/model.safetensors", "model.safetensors"]


def test_a_copy_that_may_lack_end_tokens_is_completed_if_it_can_be(hub):
    hub.publish("tiny")
    generate("tiny")
    lacking = hub.snapshot("tiny") / "generation_config.json"
    lacking.unlink()
    for hub.is_down in (True, False):
        generate("tiny")
        assert (hub.revisions[-1], lacking.exists()) == (COMMIT, not hub.is_down)


@pytest.mark.parametrize(
    ("arguments", "revision"),
    [
        ({"model": "owner/tiny"}, COMMIT),
        ({"model": "owner/other", "load_format": "dummy"}, None),
        ({"model": "owner/tiny", "revision": "v2"}, "v2"),
    ],
)
def test_what_the_cache_lacks_is_asked_for(hub, arguments, revision):
    hub.publish("tiny")
    generate("tiny", load_format="dummy")
    hub.is_down = True
    with pytest.raises(CheckpointError, match=r"is not a folder, .* no network"):
        LLM(**arguments, device="cpu")
    assert hub.revisions[-1] == revision
