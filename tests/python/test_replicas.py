"""`--data-parallel-size`, with real processes. The tests of one server run in order."""

import contextlib
import os
import re
import select
import shutil
import signal
import subprocess

import numpy as np
import openai
import psutil
import pytest
from safetensors.numpy import save

from processes import assert_all_end, python_process
from serving import HELLO, Endpoint, eventually, strict_json
from test_lora import write_adapter
from tiny import VOCAB, prompt_of, write_model
from tokenmill._cli.main import run

TINY = "--load-format dummy --device cpu --cpu-threads 1 --served-model-name tiny --port 0"
ENDLESS = {"max_tokens": 30000, "ignore_eos": True}


class Replicas(Endpoint):
    def __init__(self, process, log):
        self.process, self._log = process, log
        eventually(lambda: "serving" in self.log or process.poll() is not None)
        ready = re.search(r"serving .* at http://.*:(\d+)/v1", self.log)
        assert ready, self.log
        super().__init__(int(ready[1]), "ann")
        self.operator_key = "root"

    @property
    def log(self):
        return self._log.read_text()

    def replica(self, number):
        pids = re.findall(rf"replica {number} starts as process (\d+)", self.log)
        return psutil.Process(int(pids[-1]))

    def each(self, name):
        values = self.samples()
        return [values[f"tokenmill_replica_{name} {number}"] for number in range(2)]

    def ask(self, prompt, **fields):
        """The replica that answered, and its reply."""
        reply = self.complete(prompt, max_tokens=3, temperature=0, logprobs=0, **fields)
        line = rf"id={reply._request_id} .* replica=(\d)"
        eventually(lambda: re.search(line, self.log))
        return int(re.search(line, self.log)[1]), reply

    def scores_of_each(self, model="tiny"):
        """Prompts too short to have a prefix take turns."""
        replies = dict(self.ask("red", model=model) for _ in range(2))
        return {at: reply.choices[0].logprobs.token_logprobs for at, reply in replies.items()}

    def operate(self, path, body=b"", **options):
        status, answer = self.fetch(path, body, "root", **options)
        assert status == 200, answer
        return answer

    @contextlib.contextmanager
    def streaming(self, path="/v1/completions", **body):
        """Gives the answer after its first line."""
        body = (body or ENDLESS | {"prompt": "red"}) | {"stream": True}
        with contextlib.closing(self.send(path, body)) as connection:
            answer = connection.getresponse()
            assert answer.status == 200, answer.read()
            answer.readline()
            yield answer


@contextlib.contextmanager
def started(model, scratch, flags):
    log, private = scratch / "log", scratch / "tmp"
    private.mkdir()
    words = f"serve {model} {TINY} --api-key ann --operator-key root -dp 2 {flags}".split()
    options = {"env": os.environ | {"TMPDIR": str(private)}, "stdout": subprocess.DEVNULL}
    with (
        log.open("w") as file,
        python_process("-m", "tokenmill", *words, stderr=file, **options) as process,
    ):
        served = Replicas(process, log)
        served.private = private
        with served.client:
            yield served


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("long"), config={"max_position_embeddings": 32768})


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("r")
    (scratch / "a.yaml").write_text(
        "kv_cache_config: {max_tokens: 100000, event_buffer_max_size: 99, tokens_per_block: 16}"
    )
    first = write_adapter(scratch / "first", seed=5)
    flags = f"--config {scratch}/a.yaml --max-body-bytes 300000 --lora-modules first={first}"
    flags += " --max-stored-response-bytes 99999"
    with started(model, scratch, flags) as running:
        yield running


def last_event(answer):
    events = answer.read().decode().split("\n\n")
    assert events.pop() == ""
    return [strict_json(event.partition("data: ")[2]) for event in events[-2:]]


def test_replicas_answer_alike_on_every_kind_of_route(served):
    first, second = served.scores_of_each().values()
    assert first == second
    fields = {"temperature": 0, "max_tokens": 20}
    pieces = [chunk.choices[0].delta.content or "" for chunk in served.chat(stream=True, **fields)]
    assert "".join(pieces) == served.chat(**fields).choices[0].message.content
    asked, previous = {"model": "tiny", "input": "red", "max_output_tokens": 16}, None
    for _ in range(3):  # Replicas would otherwise take turns.
        previous = served.client.responses.create(**asked, previous_response_id=previous).id
    assert served.fetch("/v1/messages?beta=true", {"messages": HELLO, "max_tokens": 2})[0] == 200
    assert served.fetch("/tokenize", {"prompt": "red " * 30000})[1]["count"] > 30000
    assert served.client.models.retrieve("tiny").max_model_len == 32768
    assert {served.fetch(path, key="eve")[0] for path in ("/health", "/version")} == {200}
    assert served.fetch("/health_generate")[0] == 200
    for path, body in ("/metrics", None), ("/kv_cache_events", {}):
        assert {item["replica"] for item in served.fetch(path, body, "root")[1]} == {0, 1}


@pytest.mark.parametrize(
    ("path", "body", "key", "status", "words"),
    [
        ("/v1/completions", {"prompt": "red"}, "eve", 401, "wrong"),
        ("/v1/load_lora_adapter", {}, "ann", 403, "operator's key"),
        ("/prometheus/metrics", None, "ann", 403, "operator's key"),
        ("/v1/load_lora_adapter", b"[", "root", 400, "not valid JSON"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "\0"}, "root", 400, ""),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "~no one"}, "root", 400, "~no"),
        ("/update_weights", {"path": "~no one/w"}, "root", 400, "~no one/w is neither"),
        ("/is_paused", None, "ann", 403, "operator's key"),
        ("/v1/load_lora_adapter", None, "root", 405, "no route"),
        ("/v1/unload_lora_adapter", {"lora_name": "b"}, "root", 404, "no adapter"),
        ("/completions", {}, "eve", 404, "ends in /v1"),
        ("/v1/completions", b"{", "ann", 400, "not valid JSON"),
        ("/v1/completions", {"prompt": [[], 1.5], "n": "x", "model": {}}, "ann", 400, ""),
        ("/v1/completions", {"prompt": "red " * 50000}, "ann", 400, "too long"),
        ("/v1/messages", {"prompt": "a" * 300000}, "ann", 413, "limit"),
    ],
)
def test_refusals_are_those_of_one_server(served, path, body, key, status, words):
    errors = f"tokenmill_http_errors_total {status}"
    before = served.samples().get(errors, 0)
    given, answer = served.fetch(path, body, key)
    assert (given, words in answer["error"]["message"]) == (status, True), answer
    assert served.samples()[errors] - before in (1, 2)  # Both refuse an operator's change.


def test_a_prompt_goes_where_its_prefix_is_cached(served):
    prompts = [prompt_of(65, seed) for seed in range(3)]
    places = [served.ask(prompt)[0] for prompt in prompts]
    assert set(places) == {0, 1}
    for prompt, place in [*zip(prompts, places, strict=True)][::-1] * 2:
        again, reply = served.ask([*prompt, 7, 8])
        assert again == place
        assert reply.usage.prompt_tokens_details.cached_tokens >= 64


@pytest.mark.parametrize(
    ("path", "history", "limit"),
    [("/v1/messages", "messages", "max_tokens"), ("/v1/responses", "input", "max_output_tokens")],
)
def test_an_agents_cache_is_its_own_and_its_text_is_not_logged(served, path, history, limit):
    def cached(key, model):
        body = {"model": model, history: [{"role": "user", "content": "secret " * 20}]}
        body |= {limit: 1, "cache_salt": path}
        usage = served.fetch(path, body, "eve", {"x-api-key": key})[1]["usage"]
        if path == "/v1/messages":
            return usage["cache_read_input_tokens"]
        return usage["input_tokens_details"]["cached_tokens"]

    callers = [("ann", "tiny"), ("root", "tiny"), ("ann", "first")]
    assert [bool(cached(*caller)) for caller in callers * 2] == [False] * 3 + [True] * 3
    eventually(lambda: served.log.count(f"route={path} status=200") >= 6)
    assert not re.search(r"secret|\b(ann|eve)\b", served.log)


@pytest.mark.parametrize("stream", [False, True])
def test_a_busy_replica_is_passed_over_until_its_client_leaves(served, stream):
    before = served.ended("abandoned")
    body = ENDLESS | {"prompt": "red", "stream": stream}
    with contextlib.closing(served.send("/v1/completions", body)):
        eventually(lambda: served.samples()["vllm:num_requests_running"] == 1)
        assert list(served.scores_of_each()) == [served.each("sequences").index(0)]
    served.wait_until_idle()
    assert (served.ended("abandoned"), served.each("sequences")) == (before + 1, [0, 0])


def test_a_dead_replica_fails_only_its_own_and_returns_with_the_adapters(served, tmp_path):
    folder = write_adapter(tmp_path / "a", seed=1)
    served.operate("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(folder)})
    served.operate("/v1/unload_lora_adapter", {"lora_name": "first"})
    scores = served.scores_of_each("a")
    assert scores[0] == scores[1] != served.scores_of_each()[0]
    (folder / "adapter_model.safetensors").write_text("overwritten")
    refusal = served.fetch(
        "/v1/load_lora_adapter", {"lora_name": "a", "lora_path": str(folder)}, "root"
    )
    assert (refusal[0], str(folder) in refusal[1]["error"]["message"]) == (400, True)
    shutil.rmtree(folder)

    with served.streaming() as doomed:
        victim = served.each("sequences").index(1)
        with served.streaming() as spared:
            tokens = served.metric("generated_tokens_total")
            served.replica(victim).suspend()
            body = {"prompt": "red", "max_tokens": 1}
            with contextlib.ExitStack() as stack:  # It is sent one of these, and never reads it.
                late = [served.send("/v1/completions", body) for _ in range(2)]
                for connection in late:
                    stack.callback(connection.close)
                assert select.select([one.sock for one in late], [], [], 60)[0]
                served.replica(victim).kill()
                assert [one.getresponse().status for one in late] == [200, 200]
            assert last_event(doomed)[-1]["error"]["message"] == f"replica {victim} has died"
            assert list(served.scores_of_each("a")) == [1 - victim]
            assert served.fetch("/health")[0] == 200
            assert served.metric("generated_tokens_total") >= tokens
            assert served.each("sequences")[1 - victim] == 1
            assert b"choices" in spared.read(1000)
    eventually(lambda: f"status=200 outcome=failed replica={victim}" in served.log)

    eventually(lambda: served.each("up") == [1, 1])
    assert served.each("restarts_total")[victim] == 1
    assert served.scores_of_each("a") == scores
    for _ in range(2):
        assert [card.id for card in served.client.models.list()] == ["tiny", "a"]


def test_a_restarted_replica_never_serves_older_weights(served, tmp_path):
    def upload(tensors, query=""):
        headers = {"Content-Type": "application/octet-stream"}
        body = save(tensors, {"beyond the limit for bodies": " " * 400000})
        return served.operate(f"/update_weights{query}", body, headers=headers)

    def statuses():
        return {served.fetch("/v1/completions", {"prompt": "red"})[0] for _ in range(2)}

    random = np.random.default_rng(0)
    head = {"lm_head.weight": random.normal(size=(VOCAB, 128)).astype(np.float32)}
    norm = {"model.norm.weight": random.normal(size=128).astype(np.float32)}
    old = served.scores_of_each()
    upload(head, "?more=true")
    assert statuses() == {503}
    # An upload that breaks off at the front spoils the update on every replica.
    broken = {"Content-Type": "application/octet-stream", "Content-Length": "99"}
    refused = served.log.count(refusal := "route=/update_weights status=400")
    served.send("/update_weights", b"1", "root", broken).close()
    eventually(lambda: served.log.count(refusal) == refused + 3)
    served.operate("/update_weights")
    assert statuses() == {503}
    upload(head | norm)
    new = served.scores_of_each()
    assert new[0] == new[1] != old[0]

    assert served.operate("/pause")["is_paused"]
    assert served.operate("/sleep?level=1")["is_sleeping"]
    served.replica(0).kill()
    eventually(lambda: served.each("up") == [0, 1])
    assert not served.operate("/wake_up")["is_sleeping"]
    eventually(lambda: "the 2 updated tensors" in served.log)
    eventually(lambda: served.log.count("route=/pause status=200 replica=0") == 2)
    served.operate("/resume")
    upload(head)
    assert served.scores_of_each() == {1: new[1]}
    (tmp_path / "norm").write_bytes(save(norm))
    served.operate("/update_weights", {"path": str(tmp_path / "norm")})
    assert served.each("up") == [1, 1]
    assert served.scores_of_each() == new
    states = [served.operate("/is_paused", None) for _ in range(2)]
    assert [state["weights_version"] for state in states] == [3, 3]


def test_a_stop_drains_and_leaves_nothing(served):
    children = psutil.Process(served.process.pid).children(recursive=True)
    with served.streaming() as answer:
        served.process.send_signal(signal.SIGINT)
        eventually(lambda: "stopping" in served.log)
        with pytest.raises(openai.APIConnectionError):
            eventually(lambda: not served.complete(max_tokens=1))
        assert b"choices" in answer.read(1000)
        served.process.send_signal(signal.SIGTERM)
        assert last_event(answer)[-1]["error"]["code"] == "shutting_down"
    assert served.process.wait(30) == 0
    assert not [child for child in children if child.is_running()]
    assert not list(served.private.iterdir())
    assert "Traceback" not in served.log


def test_replicas_of_several_ranks_end_with_a_killed_front(model, tmp_path_factory):
    with started(model, tmp_path_factory.mktemp("r"), "--tp-size 2") as served:
        first, second = served.scores_of_each().values()
        assert first == second
        children = psutil.Process(served.process.pid).children(recursive=True)
        assert len(children) == 2 + 2 * 2
        served.process.kill()
        assert_all_end(children)
        assert not list(served.private.iterdir())


def test_a_replica_that_cannot_start_stops_the_server(model, capfd):
    assert run(f"serve {model} {TINY} -dp 2 --tp-size 3".split()) == 1
    [line] = [line for line in capfd.readouterr().err.splitlines() if "starts as" not in line]
    assert re.search(r"error: replica \d: .*tensor_parallel_size 3 does not divide", line)
