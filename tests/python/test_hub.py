"""Hub ids, against a cache and a download that the test supplies."""

import huggingface_hub.constants
import pytest

import tiny
from tokenmill import LLM
from tokenmill.errors import CheckpointError


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The cache has owner/tiny without its weights. Every download is noted, and fails."""
    repository = tmp_path / "models--owner--tiny"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    snapshot = tiny.write_model(repository / "snapshots" / ("a" * 40))
    (snapshot / "generation_config.json").write_text("{}")
    asked = []

    def download(name, *, revision, allow_patterns, ignore_patterns):
        asked.append((name, revision, any("safetensors" in part for part in allow_patterns)))
        raise ConnectionError("no\nnetwork")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return asked


def test_a_cached_copy_needs_no_network(downloads, make_llm):
    assert make_llm(folder="owner/tiny").generate("red", tiny.exactly(2)).outputs[0].length == 2
    assert downloads == []


def test_a_copy_that_may_lack_end_tokens_is_completed_if_it_can_be(downloads, make_llm, tmp_path):
    next(tmp_path.rglob("generation_config.json")).unlink()
    assert make_llm(folder="owner/tiny").generate("red", tiny.exactly(2)).outputs[0].length == 2
    assert downloads == [("owner/tiny", "a" * 40, False)]


@pytest.mark.parametrize(
    ("arguments", "asked"),
    [
        ({"model": "owner/tiny"}, ("owner/tiny", None, True)),
        ({"model": "owner/other", "load_format": "dummy"}, ("owner/other", None, False)),
        ({"model": "owner/tiny", "revision": "v2"}, ("owner/tiny", "v2", True)),
    ],
)
def test_what_the_cache_lacks_is_asked_for(downloads, arguments, asked):
    with pytest.raises(CheckpointError, match=r"is not a folder, .* no network"):
        LLM(**arguments)
    assert downloads == [asked]
