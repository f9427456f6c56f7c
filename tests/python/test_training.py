"""What a trainer does between rollouts. The engine's own tests cover families, FP8 and ranks."""

import asyncio
import contextlib
import http.client
import re
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import uvicorn
from safetensors.torch import save, save_file

import tiny
from checkpoints import SHARDS, make_tensors, write_checkpoint
from conftest import open_tiny
from serving import HELLO, Endpoint, Served, eventually
from tiny import Gate, exactly, fix_logits, prompt_of
from tokenmill import AsyncLLM
from tokenmill._server.server import bind
from tokenmill.errors import EngineNotReadyError, RequestError
from tokenmill.llmapi import ExecutorMemoryType, SleepConfig
from tokenmill.serve import OpenAIServer

PROMPT = prompt_of(40)  # Two whole blocks, which the cache keeps.
HEAD, NORM = "lm_head.weight", "model.norm.weight"
SMALL = {"device": "cpu", "cpu_threads": 1, "kv_cache_config": {"max_tokens": 4096}}
OPERATOR = "operator"


def reply(llm):
    [output] = llm.generate(PROMPT, exactly(6, logprobs=2), use_tqdm=False).outputs
    return output.token_ids, output.logprobs


class Policy:
    def __init__(self, folder, tensors):
        self.folder = write_checkpoint(tiny.write_model(folder), tiny.CONFIG, tensors, SHARDS)
        self.tensors = tensors
        with self.open() as llm:
            self.reply = reply(llm)

    def open(self, **arguments):
        return open_tiny(self.folder, "cpu", load_format="auto", **arguments)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    tensors = {name: it.bfloat16() for name, it in make_tensors(tiny.CONFIG).items()}
    return Policy(tmp_path_factory.mktemp("old"), tensors)


@pytest.fixture(scope="module")
def new(tmp_path_factory, old):
    policy = Policy(tmp_path_factory.mktemp("new"), {n: t.flip(0) for n, t in old.tensors.items()})
    assert policy.reply[0] != old.reply[0]
    return policy


@pytest.fixture
def llm(old):
    """It has cached the prompt."""
    with old.open() as opened:
        assert reply(opened) == old.reply
        yield opened


def through_one_buffer(tensors):
    buffer = torch.empty(max(map(torch.numel, tensors.values())))
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


def each(convert):
    return lambda policy: {name: convert(tensor) for name, tensor in policy.tensors.items()}


FORMS = {
    "bfloat16": each(lambda tensor: tensor),
    "parameters": each(lambda tensor: torch.nn.Parameter(tensor.float())),
    "strided float64": each(lambda tensor: tensor.double().t().contiguous().t()),
    "numpy": each(lambda tensor: tensor.float().numpy()),
    "strided numpy float64": each(lambda tensor: np.asfortranarray(tensor.double().numpy())),
    "pairs": lambda policy: list(policy.tensors.items()),
    "generator": lambda policy: through_one_buffer(policy.tensors),
    "folder": lambda policy: policy.folder,
}


@pytest.mark.parametrize("form", FORMS)
def test_an_update_gives_the_bits_of_a_new_engine(llm, new, form):
    llm.update_weights(FORMS[form](new))
    assert (reply(llm), llm.weights_version) == (new.reply, 1)


def test_nothing_is_served_between_buckets(llm, new):
    for shard in SHARDS:
        llm.update_weights(str(new.folder / shard), more=True)
        with pytest.raises(EngineNotReadyError):
            reply(llm)
    llm.update_weights(None)
    assert (reply(llm), llm.weights_version) == (new.reply, 1)


def test_a_refused_update_changes_nothing(llm, old, new, tmp_path):
    (cut := tmp_path / "cut").write_bytes(save(new.tensors)[:-1])
    torch.save(new.tensors, pickled := tmp_path / "pickled")
    for weights, message in [
        (new.tensors | {HEAD: torch.zeros(3, 3)}, HEAD),
        (new.tensors | {"head": torch.zeros(3, 3)}, "head"),
        (new.tensors | {NORM: [1.0] * 128}, "torch or numpy tensor, not a list"),
        ({"GPU-5d2c": "gASVAAAA"}, "unpickling"),
        (list(new.tensors.values()), "pairs"),
        (torch.nn.Linear(1, 1), "not a Linear"),
        (cut, "cut short"),
        (pickled, "not in the safetensors format"),
        (tmp_path, "all its shards"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            llm.update_weights(weights)
        assert (reply(llm), llm.weights_version) == (old.reply, 0)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, TypeError])
def test_an_interrupted_update_serves_no_mixture(llm, new, fault):
    def pairs():
        yield HEAD, new.tensors[HEAD]
        if fault is KeyboardInterrupt:
            raise KeyboardInterrupt
        yield NORM, None

    with pytest.raises(fault):
        llm.update_weights(pairs())
    llm.update_weights({NORM: new.tensors[NORM]})
    with pytest.raises(EngineNotReadyError, match=HEAD):
        reply(llm)
    llm.update_weights(new.tensors)
    assert reply(llm) == new.reply


def test_each_request_runs_on_one_version(llm, old, new):
    during = []

    def pairs():
        for pair in new.tensors.items():
            yield pair
            during.append(llm.generate_async(PROMPT, exactly(6)))

    with Gate(free=2) as gate:
        before = llm.generate_async(PROMPT, exactly(6, logits_processor=gate))
        gate.reached.wait()
        updating = threading.Thread(target=llm.update_weights, args=[pairs()])
        updating.start()
    updating.join()
    assert before.result().outputs[0].token_ids == old.reply[0]
    assert {tuple(one.result().outputs[0].token_ids) for one in during} == {tuple(new.reply[0])}
    assert not llm.is_paused()


def test_sleep_keeps_or_drops_the_weights(llm, old, new):
    llm.sleep()
    with pytest.raises(EngineNotReadyError):
        reply(llm)
    llm.wake_up()
    assert llm.generate(PROMPT).cached_tokens == 0
    assert reply(llm) == old.reply

    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    llm.update_weights({HEAD: new.tensors[HEAD]})
    assert llm.is_sleeping()
    llm.wake_up(["kv_cache"])
    with pytest.raises(EngineNotReadyError):
        reply(llm)
    llm.update_weights(new.tensors)
    assert (reply(llm), llm.is_sleeping()) == (new.reply, False)


@pytest.mark.parametrize(("mode", "is_kept"), [("NONE", False), ("PINNED", True)])
def test_sleep_config_decides_what_release_keeps(old, mode, is_kept):
    config = SleepConfig(restore_modes={ExecutorMemoryType.MODEL_WEIGHTS_MAIN: mode})
    with old.open(sleep_config=config) as llm:
        llm.release(["sampler", ExecutorMemoryType.KV_CACHE])
        llm.resume()
        assert reply(llm) == old.reply
        llm.release(list(ExecutorMemoryType))
        llm.resume(["model", "kv_cache"])
        if not is_kept:
            with pytest.raises(EngineNotReadyError):
                reply(llm)
            llm.update_weights(old.folder)
        assert reply(llm) == old.reply


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda llm: llm.sleep(3), "level must be"),
        (lambda llm: llm.release(["kv"]), "no tag 'kv'"),
        (lambda llm: llm.wake_up("weights"), "must be a list"),
        (lambda llm: llm.pause_generation("keep"), "not built"),
        (lambda llm: llm.pause_generation("stop"), "mode must be"),
        (lambda llm: llm.collective_rpc("sleep", target_ranks=0), "target_ranks"),
        (lambda _: SleepConfig(restore_modes={"kv_cache": "CPU"}), "cannot keep the KV cache"),
        (lambda _: SleepConfig(restore_modes={"model": "DISK"}), "not 'DISK'"),
        (lambda _: AsyncLLM("a", placement_groups=[1]), "one list for each"),
        (lambda _: AsyncLLM("a", per_worker_gpu_share=0.5, orchestrator_type="mpi"), "needs orch"),
        (lambda llm: OpenAIServer(llm, tool_parser="other"), "tool_parser must be"),
        (lambda llm: OpenAIServer(llm, "a", None, "CONTEXT"), "server_role is not built"),
    ],
)
def test_a_wrong_call_is_refused_by_name(cpu_llm, action, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        action(cpu_llm)
    assert (cpu_llm.is_sleeping(), cpu_llm.is_paused()) == (False, False)


def test_a_processor_cannot_wait_for_its_own_request(cpu_llm):
    with pytest.raises(RequestError, match="cannot put the LLM to sleep"):
        cpu_llm.generate([7], exactly(1, logits_processor=lambda *_: cpu_llm.sleep()))


def test_a_pause_that_holds_outlasts_sleep_and_updates(llm, old, new):
    before = llm.generate_async(PROMPT, exactly(6))
    llm.pause_generation("wait", hold=True)
    held = llm.generate_async(PROMPT, exactly(6))
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(iter(new.tensors.items()))
    assert (llm.is_paused(), held.finished) == (True, False)
    llm.resume_generation()
    replies = [one.result().outputs[0].token_ids for one in (before, held)]
    assert replies == [old.reply[0], new.reply[0]]


def test_an_async_llm_under_tensorrt_llms_names(old, new):
    async def train():
        llm = AsyncLLM(model=old.folder, dtype="float32", enable_sleep=True, **SMALL)
        with pytest.raises(AttributeError, match="await AsyncLLM"):
            llm.generate_async(PROMPT)
        async with await llm:
            with Gate(free=3) as gate:
                partial = llm.generate_async(PROMPT, exactly(2000, logits_processor=gate))
                await asyncio.to_thread(gate.reached.wait)
                pausing = asyncio.create_task(llm.pause_generation())
                await asyncio.to_thread(eventually, partial.aborted)
            await pausing
            [output] = (await partial).outputs
            assert (output.finish_reason, output.token_ids[:3]) == ("cancelled", old.reply[0][:3])
            with pytest.raises(EngineNotReadyError, match="paused"):
                llm.generate_async(PROMPT)
            await llm.release(tags=["kv_cache"])
            await llm.collective_rpc("update_weights", (new.tensors,))
            await llm.update_weights(None)
            await llm.resume(tags=["kv_cache"])
            await llm.resume_generation()
            first = llm.generate_async(PROMPT, exactly(6))
            assert await llm.collective_rpc("wait_for_engine_idle") == [None]
            assert first.outputs[0].token_ids == new.reply[0]
            assert (await llm.generate_async(PROMPT)).cached_tokens > 0
            await llm.collective_rpc("reset_prefix_cache")
            assert (await llm.generate_async(PROMPT)).cached_tokens == 0

    asyncio.run(train())


def tokens(served):
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    status, answer = served.fetch("/v1/completions", body | {"return_token_ids": True})
    return answer["choices"][0]["token_ids"] if status == 200 else (status, answer["error"]["code"])


def upload(served, data, query="", key=OPERATOR):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/octet-stream"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", served.port)) as connection:
        connection.request("POST", f"/update_weights{query}", data, headers)
        return connection.getresponse().status


NOT_READY = (503, "engine_not_ready")


def test_the_routes(llm, old, new, tmp_path):
    def post(path, body=b""):
        status, answer = served.fetch(path, body, OPERATOR)
        return answer if status == 200 else (status, answer["error"]["message"])

    with Served(llm, api_keys=("user",), operator_key=OPERATOR, max_body_bytes=4096) as served:
        for path in (
            *("/update_weights", "/reset_prefix_cache", "/release_memory", "/resume_memory"),
            *("/sleep", "/wake_up", "/pause", "/resume"),
        ):
            assert served.fetch(path, {})[0] == 403
            assert post(path, {"other": 1}) == (400, "other is not a known field")
        assert (served.fetch("/is_sleeping")[0], upload(served, b"", key="user")) == (403, 403)
        assert "unpickling" in post("/update_weights", {"weights": {"GPU-5d2c": "gASV"}})[1]
        assert post("/update_weights", {"path": str(tmp_path)})[0] == 400
        assert [upload(served, data) for data in (b"", save({HEAD: torch.ones(1)}))] == [400] * 2
        assert tokens(served) == old.reply[0]

        assert post("/sleep?level=2")["is_sleeping"]
        assert (tokens(served), served.fetch("/health")[0]) == (NOT_READY, 200)
        assert post("/wake_up?tags=weights&tags=sampler")["is_sleeping"]
        assert not post("/resume_memory", {"tags": ["kv_cache"]})["is_sleeping"]
        for shard in SHARDS:
            assert upload(served, (new.folder / shard).read_bytes(), "?more=true") == 200
            assert tokens(served) == NOT_READY
        assert post("/update_weights", {"weights": None})["weights_version"] == 1
        assert tokens(served) == new.reply[0]

        # A bucket that is cut short spoils the update, though the trainer goes on to end it.
        save_file({HEAD: old.tensors[HEAD]}, tmp_path / "head")
        assert post("/update_weights", {"path": str(tmp_path / "head"), "more": True})["status"]
        assert upload(served, save(old.tensors)[:-1], "?more=true") == 400
        post("/update_weights")
        assert tokens(served) == NOT_READY
        post("/update_weights", {"path": str(old.folder)})
        assert tokens(served) == old.reply[0]
        assert post("/pause")["is_paused"]
        assert post("/release_memory")["is_sleeping"]  # The server can stop in this state.
        with ThreadPoolExecutor() as pool:
            held = pool.submit(tokens, served)
            eventually(llm._dispatcher.open_requests)
            post("/resume")
            assert held.result() == NOT_READY


@pytest.mark.parametrize("route", ["completions", "chat/completions", "messages"])
def test_a_pause_gives_a_client_its_partial_reply(llm, route):
    body = {"prompt": "red"} if route == "completions" else {"messages": HELLO}
    body |= {"model": "tiny", "max_tokens": 1900}
    [red] = llm.tokenizer.encode("red", False)
    with Served(llm, operator_key=OPERATOR) as served, ThreadPoolExecutor() as pool:
        with Gate(free=3) as gate, served.processing([fix_logits({red: 0}), gate]):
            asking = pool.submit(served.fetch, f"/v1/{route}", body)
            gate.reached.wait()
            pausing = pool.submit(served.fetch, "/pause", b"", OPERATOR)
            eventually(llm.is_paused)
        assert pausing.result()[1]["is_paused"]
        status, answer = asking.result()
        if route == "messages":  # It has no word for this, and its clients try again.
            assert status == 503
        else:
            [choice] = answer["choices"]
            assert choice["finish_reason"] == "abort"
            assert (
                choice.get("message", {"content": choice.get("text")})["content"][:9] == "red" * 3
            )
        held = pool.submit(served.complete, max_tokens=1)
        eventually(llm._dispatcher.open_requests)
        assert not served.fetch("/resume", b"", OPERATOR)[1]["is_paused"]
        assert held.result().usage.completion_tokens == 1


@pytest.mark.parametrize("is_own_server", [True, False])
def test_an_openai_server_serves_the_programs_llm(old, new, monkeypatch, is_own_server):
    [listener] = bind("127.0.0.1", 0)
    listener.listen()
    bound = mock.Mock(return_value=[listener])
    monkeypatch.setattr("tokenmill.serve.bind", bound)
    monkeypatch.setenv("TOKENMILL_OPERATOR_KEY", OPERATOR)

    def update():
        served, body = Endpoint(listener.getsockname()[1]), {"path": str(new.folder)}
        statuses = [served.fetch("/update_weights", body, key)[0] for key in (None, OPERATOR)]
        assert (statuses, tokens(served)) == ([403, 200], new.reply[0])

    async def train():
        async with AsyncLLM(old.folder, dtype="float32", **SMALL) as llm:
            server = OpenAIServer(llm=llm, model="tiny", tool_parser=None, server_role=None)
            if is_own_server:
                own = uvicorn.Server(uvicorn.Config(server.app, ws="none", log_config=None))
                serving = asyncio.create_task(own.serve([listener]))
                await asyncio.to_thread(update)
                own.should_exit = True
            else:
                serving = asyncio.create_task(server("127.0.0.1", 0))
                await asyncio.to_thread(update)
                bound.assert_called_once_with("127.0.0.1", 0, beyond_loopback=False)
                serving.cancel()
            await asyncio.wait([serving])
            assert (serving.cancelled(), listener.fileno()) == (not is_own_server, -1)

    asyncio.run(train())


def test_the_grpo_example_keeps_the_engine_in_step_with_the_trainer(old, monkeypatch, capsys):
    """Its learning rate moves the log-probabilities far more than the gap that is allowed."""
    flags = f"--model {old.folder} --device cpu --steps 3 --prompts 2 --learning-rate 0.01"
    monkeypatch.setattr(sys, "argv", ["grpo.py", *flags.split()])
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/grpo.py"))
    # Random weights earn no reward, so this one is for low ids.
    example["main"].__globals__["reward"] = lambda reply, _: -np.mean(reply.token_ids) / tiny.VOCAB
    example["main"]()
    steps = re.findall(r"reward (\S+), logprob gap (\S+),", capsys.readouterr().out)
    rewards, gaps = np.array(steps, float).T
    assert len(gaps) == 3
    assert max(gaps) < 1e-3
    assert rewards[-1] > rewards[0]
