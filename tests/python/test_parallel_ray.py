"""Ranks as actors of one real local Ray cluster, which the first LLM starts."""

import asyncio
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from conftest import keep_ray_local, open_tiny
from parallel_models import LAYOUTS, Alone, write_model
from processes import assert_all_end, processes_of, python_process
from tiny import VOCAB, exactly
from tokenmill import AsyncLLM
from tokenmill.errors import DeviceError, EngineStoppedError, RequestError

ray = pytest.importorskip("ray")
RAY = {"orchestrator_type": "ray"}
LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Each of Ray's Python processes notes and refuses any address beyond loopback. It also notes
# the reading of the file that `keep_ray_local` writes, without which Ray asks the metadata address.
WATCH = """
import os, sys

def watch(event, arguments):
    host = None
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    leaves = host not in (None, "localhost", "127.0.0.1", "::1")
    if leaves or event == "open" and str(arguments[0]).endswith("ray_bootstrap_config.yaml"):
        with open(os.environ["WATCH_LOG"], "a") as log:
            print(sys.argv[0], event, arguments, file=log)
    if leaves:
        raise OSError(f"{host} is beyond loopback")

sys.addaudithook(watch)
open(os.environ["WATCH_LOG"], "a").close()
"""


@pytest.fixture(scope="module", autouse=True)
def first(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    (folder / "extension.py").write_text(
        "import os\n"
        "class Extension:\n"
        "    def describe(self, first, second=0):\n"
        "        return self.rank, os.getpid(), first + second\n"
        "class Clashing:\n"
        "    def report_device_id(self): ...\n"
    )
    (folder / "sitecustomize.py").write_text(WATCH)
    before = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        keep_ray_local(patch, tmp_path_factory)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("WATCH_LOG", str(folder / "watch.log"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        extended = RAY | {"ray_worker_extension_cls": "extension.Extension"}
        with open_tiny(tiny_folder, "cpu", tensor_parallel_size=2, **extended) as llm:
            yield llm
            started = set(psutil.Process().children(recursive=True)) - before
    assert not ray.is_initialized()
    assert_all_end(started)


def test_a_cluster_that_starts_here_listens_on_loopback_alone():
    listening = {
        one.laddr.ip.removeprefix("::ffff:")
        for process in psutil.Process().children(recursive=True)
        for one in process.net_connections()
        if one.status == psutil.CONN_LISTEN
    }
    assert listening - {"::1"} == {"127.0.0.1"}
    assert LOOPBACK not in os.environ


def test_a_cluster_that_starts_here_asks_no_other_address():
    assert Path(os.environ["WATCH_LOG"]).read_text() == ""


@pytest.mark.parametrize(
    ("kind", "layout"), [("latent", "tp2"), ("mamba", "pp2"), ("moe", "ep2"), ("dense", "tp2_pp2")]
)
def test_actors_match_one_rank_without_mpi(tmp_path, kind, layout):
    alone = Alone(write_model(tmp_path, kind), "cpu")
    with alone.llm, alone.open(**RAY, **LAYOUTS[layout]) as llm:
        alone.assert_matched_by(llm)
        actors = processes_of(llm)
        assert not any("libmpi" in part.path for one in actors for part in one.memory_maps())
    assert_all_end(actors)


def test_collective_rpc_reaches_the_workers_while_they_serve(first):
    stream = first.generate_async([7], exactly(200))
    processes = [rank["process"] for rank in first.info["ranks"]]
    assert os.getpid() not in processes
    expected = [(rank, process, 3) for rank, process in enumerate(processes)]
    assert first.collective_rpc("describe", (1,), {"second": 2}) == expected
    assert first._collective_rpc("describe", (3,), unique_reply_rank=1) == expected[1:]
    assert first.collective_rpc("describe", (3,), target_ranks=[1, 0]) == expected[::-1]
    assert ray.get(first.collective_rpc("describe", (3,), non_block=True)) == expected
    assert first.collective_rpc("report_device_id") == [None, None]
    with pytest.raises(TypeError, match="first"):
        first.collective_rpc("describe")
    with pytest.raises(ValueError, match="no method 'other'"):
        first.collective_rpc("other")
    with pytest.raises(ValueError, match="no rank 2"):
        first.collective_rpc("describe", target_ranks=2)
    assert len(stream.result(60).outputs[0].token_ids) == 200


def test_an_async_llm_runs_in_a_trainers_placement_group(tiny_folder):
    group = ray.util.placement_group([{"CPU": 0.01}] * 2)
    small = {"device": "cpu", "load_format": "dummy", "kv_cache_config": {"max_tokens": 4096}}

    async def favourite(bundles):
        placement = {"placement_groups": [group], "placement_bundle_indices": [bundles]}
        async with AsyncLLM(tiny_folder, per_worker_gpu_share=0.5, **small, **placement) as llm:
            assert await llm.collective_rpc("report_device_id", unique_reply_rank=0) == [None]
            await llm.release()
            await llm.resume()
            await llm.update_weights({"lm_head.weight": np.zeros((VOCAB, 128))})
            return (await llm.generate_async([7], exactly(1, logprobs=0))).outputs[0]

    assert asyncio.run(favourite([1])).cumulative_logprob == pytest.approx(-np.log(VOCAB))
    assert ray.util.placement_group_table(group)["state"] == "CREATED"  # It stays the trainer's.
    for bundles, message in (([0, 1], "2 bundles for 1 ranks"), ([2], "no bundle 2")):
        with pytest.raises(ValueError, match=message):
            asyncio.run(favourite(bundles))
    ray.util.remove_placement_group(group)


@pytest.mark.parametrize(
    ("visible", "given", "expected"), [("5", 5, "a"), ("3,5", 5, "b"), (None, 1, "b")]
)
def test_report_device_id_counts_among_the_visible_gpus(monkeypatch, visible, given, expected):
    from tokenmill import _core
    from tokenmill._launch.ray import Worker

    monkeypatch.setattr(_core, "gpu_ids", lambda: ["a", "b"])
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [given])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Worker().report_device_id() == expected


def test_what_cannot_work_is_refused(make_llm, cpu_llm):
    with pytest.raises(ValueError, match=r"These do: 1, 2$"):
        make_llm(tensor_parallel_size=3, **RAY)
    with pytest.raises(ValueError, match="may not define report_device_id"):
        make_llm(ray_worker_extension_cls="extension.Clashing", **RAY)
    with pytest.raises(ValueError, match="must name a class"):
        make_llm(ray_worker_extension_cls="extension.Missing", **RAY)
    with pytest.raises(DeviceError, match="cluster has 0"):
        make_llm("cuda", tensor_parallel_size=2, **RAY)
    with pytest.raises(ValueError, match="needs orchestrator_type='ray'"):
        cpu_llm.collective_rpc("report_device_id")


def test_killing_a_script_on_a_running_cluster_ends_its_actors(tiny_folder):
    script = (
        "import sys, tokenmill\n"
        "llm = tokenmill.LLM(sys.argv[1], load_format='dummy', orchestrator_type='ray')\n"
        "print('process', llm.info['ranks'][0]['process'], flush=True)\n"
        "sys.stdin.read()"
    )
    joining = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, LOOPBACK: "0"}
    with python_process("-c", script, tiny_folder, env=joining, stderr=None) as parent:
        line = next(line for line in parent.stdout if line.startswith("process"))
        actor = psutil.Process(int(line.split()[1]))
        assert actor not in psutil.Process(parent.pid).children(recursive=True)
    assert_all_end([actor])


def test_an_actor_that_dies_ends_every_request_and_actor(first):
    """Last, because it leaves the cluster's first LLM dead."""
    actors = processes_of(first)
    stream = first.generate_async([7], exactly(2000), streaming=True)
    next(iter(stream))
    actors[0].kill()
    deadline = time.monotonic() + 10
    with pytest.raises(RequestError, match="rank 0"):
        stream.result(10)
    assert_all_end(actors, deadline - time.monotonic())
    with pytest.raises(EngineStoppedError):
        first.collective_rpc("report_device_id")
