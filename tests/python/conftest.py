"""Fixtures for every test: the devices, real models, and tiny models with random weights."""

import functools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tiny import write_model
from tokenmill import LLM
from tokenmill._files import find_model
from tokenmill.errors import DeviceError

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def open_tiny(folder, device, **arguments):
    """Small pools, so that several can share a GPU."""
    cache = {"max_tokens": 4096, "tokens_per_block": 16} | arguments.pop("kv_cache_config", {})
    defaults = {"max_batch_size": 64, "max_num_tokens": 512, "load_format": "dummy"}
    if device == "cpu":
        defaults |= {"cpu_threads": 1, "dtype": "float32"}
    return LLM(folder, device=device, kv_cache_config=cache, **(defaults | arguments))


def keep_ray_local(patch, tmp_path_factory):
    """A cluster of the test's own, which asks no cloud's metadata service where it runs."""
    patch.setenv("RAY_ADDRESS", "local")
    home = tmp_path_factory.getbasetemp()  # One for all, as Ray saves its token there only once.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    patch.setenv("HOME", str(home))


@functools.cache
def why_no_gpu():
    with tempfile.TemporaryDirectory() as folder:
        try:
            open_tiny(write_model(Path(folder)), "cuda").shutdown()
        except DeviceError as error:
            return str(error)
    return None


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """Without a GPU "cuda" is skipped, or fails under TOKENMILL_REQUIRE_GPU=1."""
    if request.param == "cuda" and (reason := why_no_gpu()):
        if os.environ.get("TOKENMILL_REQUIRE_GPU", "0") not in ("", "0"):
            pytest.fail(f"TOKENMILL_REQUIRE_GPU is set: {reason}")
        pytest.skip(reason)
    return request.param


def hub_model(name):
    """The folder of a real model. One that cannot be fetched fails the test, and never skips it."""
    copy = os.environ.get("TOKENMILL_TEST_MODEL") if name == SMOLLM2 else None
    return find_model(copy or name, None, weights=True)


@pytest.fixture(scope="session")
def smollm2():
    return hub_model(SMOLLM2)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def llm(tiny_folder, device):
    """Shared, so a test that counts cached tokens uses a salt of its own or `make_llm`."""
    with open_tiny(tiny_folder, device) as opened:
        yield opened


@pytest.fixture(scope="session")
def cpu_llm(tiny_folder):
    """For what Python alone decides, and for comparisons that are exact only on the CPU."""
    with open_tiny(tiny_folder, "cpu") as opened:
        yield opened


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """Gives a tiny family's folder and transformers' model, which are made once."""
    from image_models import write_image_model

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, write_image_model(folder, name)

    return make


@pytest.fixture
def make_llm(tiny_folder):
    """Opens tiny models with the given arguments, and shuts them down after the test."""
    opened = []

    def make(device="cpu", folder=tiny_folder, **arguments):
        opened.append(open_tiny(folder, device, **arguments))
        return opened[-1]

    yield make
    for one in opened:
        one.shutdown()
