"""Ranks as processes: faults, mpirun, the command line, and what one rank never loads."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from processes import assert_all_end, processes_of, python_process
from tiny import exactly, write_model
from tokenmill._options import engine_config
from tokenmill.errors import EngineStoppedError, Error, OutOfMemoryError, RequestError

LIMIT = 10  # seconds from a fault to its errors, and to the end of every process
SCRIPT = """
import json, sys
from tokenmill import LLM, SamplingParams

settings = {"device": "cpu", "dtype": "float32", "load_format": "dummy", "cpu_threads": 1}
tensor, pipeline = map(int, sys.argv[2:])
llm = LLM(sys.argv[1], tensor_parallel_size=tensor, pipeline_parallel_size=pipeline, **settings)
output = llm.generate([7, 8], SamplingParams(max_tokens=6, ignore_eos=True), use_tqdm=False)
loaded = open("/proc/self/maps").read() + " ".join(f"<{name}>" for name in sys.modules)
found = [name for name in ("libmpi", "libnccl", "<ray>") if name in loaded]
print(json.dumps([output.outputs[0].token_ids, llm.info["ranks"], found]), flush=True)
sys.stdin.read()
llm.generate([7], use_tqdm=False)
"""


@pytest.fixture
def new_children():
    """Lists the descendants that the test has started."""
    before = set(psutil.Process().children(recursive=True))
    return lambda: set(psutil.Process().children(recursive=True)) - before


def run_script(folder, stages, launcher=()):
    command = [*launcher, sys.executable, "-c", SCRIPT, str(folder), "1", str(stages)]
    return json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=60))


@pytest.mark.timeout(90, method="thread")
def test_a_rank_that_dies_ends_every_request_and_process(make_llm, device, new_children):
    llm = make_llm(device, tensor_parallel_size=2, gpus_per_node=1, max_num_tokens=8)
    started = new_children()
    streams = [llm.generate_async([7], exactly(2000), streaming=True) for _ in range(20)]
    next(iter(streams[0]))
    processes_of(llm)[1].kill()
    deadline = time.monotonic() + LIMIT
    for stream in streams:
        with pytest.raises(RequestError, match=r"rank 1|nccl"):
            stream.result(deadline - time.monotonic())
    assert len(started) == 2
    assert_all_end(started, deadline - time.monotonic())


def test_a_rank_that_is_stopped_is_named_and_ended(make_llm, new_children):
    llm = make_llm(tensor_parallel_size=2)
    started = new_children()
    processes_of(llm)[1].suspend()
    with pytest.raises(RequestError, match=r"^rank 1 hung: no answer for 8 s"):
        llm.generate_async([7]).result(60)
    assert_all_end(started, LIMIT)


def test_an_idle_engine_notices_too(make_llm, new_children):
    llm = make_llm(pipeline_parallel_size=2)
    started = new_children()
    processes_of(llm)[0].kill()
    assert_all_end(started, LIMIT)
    llm._dispatcher._thread.join(LIMIT)
    with pytest.raises(EngineStoppedError, match="rank 0 died"):
        llm.generate([7])


@pytest.mark.parametrize("killed", [1, 2])
def test_an_engine_that_wakes_late_names_the_rank_that_died_first(tiny_folder, killed):
    """By then the others have died too."""
    with python_process("-c", SCRIPT, tiny_folder, 2, 2) as parent:
        ranks = [psutil.Process(one["process"]) for one in json.loads(parent.stdout.readline())[1]]
        parent.send_signal(signal.SIGSTOP)
        os.waitpid(parent.pid, os.WUNTRACED)
        for rank in (ranks[killed], ranks[0], ranks[3]):
            rank.kill()
            assert_all_end([rank], LIMIT)
        parent.send_signal(signal.SIGCONT)
        errors = parent.communicate(timeout=30)[1]
    assert set(re.findall(r"rank (\d) died", errors)) == {str(killed)}


def test_a_failure_on_one_rank_while_loading_is_raised_as_itself(make_llm, tmp_path, new_children):
    # Only the last stage loads the drafter.
    other = write_model(tmp_path, config={"vocab_size": 400})
    drafter = {"decoding_type": "Draft_Target", "max_draft_len": 2, "speculative_model": other}
    with pytest.raises(Error, match=r"^rank 1: .*vocab_size of 400") as raised:
        make_llm(pipeline_parallel_size=2, speculative_config=drafter)
    assert raised.typename == "CheckpointError"
    assert not new_children()


def test_a_failure_in_the_engine_ends_its_ranks(make_llm, new_children):
    with pytest.raises(OutOfMemoryError, match="KV cache"):
        make_llm(tensor_parallel_size=2, kv_cache_config={"max_gpu_total_bytes": 1})
    assert not new_children()


def test_ranks_that_end_before_they_join_are_an_error(make_llm, monkeypatch, new_children):
    config = {"tensor": 2, "rank_command": ["false"]}
    monkeypatch.setattr(engine_config, "parallel_config", lambda args: config)
    with pytest.raises(Error, match="before the ranks had joined"):
        make_llm()
    assert not new_children()


def test_ranks_use_loopback_alone_and_end_with_their_parent(tiny_folder):
    with python_process("-c", SCRIPT, tiny_folder, 1, 2) as parent:
        assert json.loads(parent.stdout.readline())[2] == []
        started = psutil.Process(parent.pid).children(recursive=True)
        # Nothing listens for ranks any more.
        family = [psutil.Process(parent.pid), *started]
        sockets = {(it.status, it.laddr.ip) for one in family for it in one.net_connections()}
        assert sockets == {(psutil.CONN_ESTABLISHED, "127.0.0.1")}
        started[0].suspend()
    assert len(started) == 2
    assert_all_end(started, LIMIT)


def test_a_script_joins_the_processes_of_mpirun_and_one_rank_loads_nothing(tiny_folder):
    tokens, _, loaded = run_script(tiny_folder, 1)
    assert loaded == []
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    mpirun += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    joined, ranks, loaded = run_script(tiny_folder, 2, mpirun)
    assert (joined, len(ranks), loaded) == (tokens, 2, ["libmpi"])
