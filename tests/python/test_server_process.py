"""`tokenmill serve` as a process: flags, signals, a dead engine, a real model, `bench serve`."""

import contextlib
import errno
import json
import re
import signal
import socket
from pathlib import Path

import jsonschema
import openai
import psutil
import pytest
import uvicorn

from processes import python_process
from schemas import SCHEMAS, closed
from serving import Endpoint, Served, eventually
from tiny import VOCAB
from tokenmill._cli.main import run
from tokenmill._server.server import Server

TINY = "--load-format dummy --device cpu --cpu-threads 1 --served_model_name tiny"
# Each line of standard input lets one step pass, or makes the engine die.
STEERED = """
import sys
from tokenmill._cli.main import main
from tokenmill._request_output import RequestOutput
from tokenmill._server.server import Server

def step(*unused):
    if sys.stdin.readline() == "die\\n":
        RequestOutput._deliver = lambda *unused: 1 / 0

def steered(self, original=Server.serve_until_stopped):
    self._service.llm._model.sampling_defaults["logits_processor"] = step
    original(self)

Server.serve_until_stopped = steered
main()
"""


@contextlib.contextmanager
def started(model, flags, program=("-m", "tokenmill"), key=None):
    with python_process(*program, "serve", model, "--port", 0, *flags.split()) as process:
        log = ""
        while not (ready := re.search(r"serving .* at http://.*:(\d+)/v1", log)):
            log += (line := process.stderr.readline())
            assert line, log
        endpoint = Endpoint(int(ready[1]), key)
        with endpoint.client:
            yield process, endpoint, log


def steer(process, lines):
    process.stdin.write(lines)
    process.stdin.flush()


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_flags_outrank_the_file_and_sigterm_drains(tiny_folder, tmp_path):
    (tmp_path / "a.yaml").write_text("\ufeffmax_seq_len: 100\r\n\r\nmax_input_len: 9\r\n")
    (tmp_path / "keys").write_text("\ufeff# team\r\n\r\n ann \r\n")
    flags = f"{TINY} --config {tmp_path}/a.yaml --max_seq_len 64 --api-key-file {tmp_path}/keys"
    with started(tiny_folder, flags, ("-c", STEERED), "ann") as (process, served, log):
        assert "using 64 from the command line" in log
        assert served.client.models.retrieve("tiny").max_model_len == 64
        assert served.fetch("/v1/models", key="# team")[0] == 401
        with pytest.raises(openai.BadRequestError, match="max_input_len"):
            served.complete([7] * 10)
        fields = {"stream": True, "extra_body": {"ignore_eos": True}}
        short, long = (served.complete(max_tokens=count, **fields) for count in (3, 60))
        process.send_signal(signal.SIGTERM)
        eventually(lambda: refuses_connections(served.port))
        steer(process, "\n" * 8)
        assert list(short)[-1].choices[0].finish_reason == "length"

        process.send_signal(signal.SIGTERM)  # ends the drain
        assert "cancelling 1 open" in next(line for line in process.stderr if "cancelling" in line)
        process.stdin.close()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(long)
        assert process.wait() == 0


def test_a_dead_engine_fails_its_clients_and_the_process(tiny_folder):
    with started(tiny_folder, TINY, ("-c", STEERED)) as (process, served, _):
        stream = served.complete(stream=True)
        steer(process, "die\n")
        process.stdin.close()
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(stream)
        assert process.wait() == 1
        assert "tokenmill: error: handling a response failed" in process.stderr.read()


def test_a_dead_rank_fails_the_clients_and_the_process(tiny_folder):
    with started(tiny_folder, f"{TINY} --tp_size 2", ("-c", STEERED)) as (process, served, _):
        stream = served.complete(stream=True)
        killed, other = psutil.Process(process.pid).children()
        killed.kill()
        process.stdin.close()
        with pytest.raises(openai.APIError, match=r"rank \d died"):
            list(stream)
        assert process.wait(10) == 1
        assert not other.is_running()


def test_a_stopped_engine_fails_health(make_llm, monkeypatch):
    monkeypatch.setattr(Server, "on_tick", uvicorn.Server.on_tick)  # It would close the port.
    monkeypatch.setattr(Server, "serve_until_stopped", lambda self: self.run(self._sockets))
    with Served(make_llm()) as served:
        served.llm.shutdown()
        assert {served.fetch(path)[0] for path in ("/health", "/health_generate")} == {503}
        assert served.fetch("/v1/completions", {"prompt": "red", "stream": True})[0] == 503


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--max_batchsize 2", 2, "--max-batch-size"),
        ("--config typo.yaml", 1, "did you mean 'max_batch_size'"),
        ("--tp_size 3", 1, "tensor_parallel_size 3 does not divide the model"),
        ("--config cp.yaml", 1, "cp.yaml: context_parallel_size=2 is not built"),
        ("--tool_parser other", 2, "hermes"),
        ("--api-key=", 1, "--api-key: a key is"),
        ("--api-key-file empty", 1, "holds no key"),
        ("--chat_template broken.jinja", 1, "broken.jinja, line 2"),
        ("--chat_template empty", 1, "empty holds no Jinja template"),
        ("--port TAKEN", 1, "cannot listen on 127.0.0.1"),
    ],
)
def test_a_mistake_takes_one_line(
    tiny_folder, tmp_path, monkeypatch, capfd, flags, status, message
):
    monkeypatch.chdir(tmp_path)
    files = {"typo.yaml": "max_batchsize: 2", "cp.yaml": "context_parallel_size: 2", "empty": "\n"}
    for name, text in (files | {"broken.jinja": "a\n{% if %}"}).items():
        Path(name).write_text(text)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = flags.replace("TAKEN", str(taken.getsockname()[1]))
        words = f"serve {tiny_folder} --host 127.0.0.1 --port 0 {flags}".split()
        assert run(words) == status
    [line] = capfd.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [
        ("--host 0.0.0.0", False),
        ("--host :: --operator-key root", False),
        ("--host 0.0.0.0 --api-key ann", True),
        ("--host 0.0.0.0 --allow-unauthenticated", True),
        ("--host 127.0.0.2", True),
    ],
)
def test_other_machines_are_let_in_only_with_keys_or_on_purpose(monkeypatch, capfd, flags, allowed):
    def never_bind(*unused):
        raise OSError(errno.EACCES, "it was about to bind")

    monkeypatch.setattr("tokenmill._server.server._bound", never_bind)
    assert run(f"serve model {flags}".split()) == 1
    assert ("about to bind" if allowed else "--allow-unauthenticated") in capfd.readouterr().err


def test_bench_serve(cpu_llm, tmp_path, capfd):
    report, dataset = tmp_path / "report.json", tmp_path / "data.jsonl"
    lines = [{"prompt": "red", "output_tokens": 3}, {"input_ids": [VOCAB], "output_tokens": 3.0}]
    dataset.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)))
    with Served(cpu_llm, api_keys=("ann",)) as served:

        def bench(flags, status=0):
            common = f"bench serve --base-url {served.url} --api-key ann --report-json {report}"
            assert run(f"{common} {flags}".split()) == status
            return json.loads(report.read_text())

        figures = bench("--vocab-size 300 --isl 20 --osl 9 --num-requests 7 --processes 2")
        assert figures["request_info"]["num_requests"] == 7
        assert [lengths["average"] for lengths in figures["dataset"].values()] == [20, 9]
        assert served.metric("http_accepted_total") == 2 + 7
        assert "7 requests of 20 tokens in and 9 out" in capfd.readouterr().out

        figures = bench('--endpoint chat --isl 4 --osl 5 --num-requests 3 --extra-body {"n":2}')
        assert figures["dataset"]["osl_stats"]["average"] == 10
        for route in ("responses", "messages"):
            lengths = bench(f"--endpoint {route} --isl 4 --osl 5 --num-requests 2")["dataset"]
            assert lengths["osl_stats"]["average"] == 5 < lengths["isl_stats"]["average"]
        counts = bench(f"--dataset {dataset} --request-rate 1000", status=1)["request_info"]
        assert (counts["num_requests"], counts["num_failed"]) == (1, 1)
        assert "1 of 2 requests failed, one with status 400" in capfd.readouterr().err


def test_a_real_model_chats_scores_and_follows_schemas(smollm2):
    with started(smollm2, "--device cpu --served-model-name tiny") as (_, served, _):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = served.chat(question, temperature=0, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert text == "The capital of France is Paris."

        def score(city):
            prompt = f"The capital of France is {city}"
            [choice] = served.complete(prompt, echo=True, max_tokens=0, logprobs=1).choices
            assert "".join(choice.logprobs.tokens) == prompt
            return choice.logprobs.token_logprobs[-1]

        assert score("Paris") > score("Rome") + 2

        for schema in (SCHEMAS[0], closed(capital={"enum": ["Rome", "Paris"]})):
            wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
            for choice in served.chat(question, response_format=wanted, n=4, seed=0).choices:
                jsonschema.validate(json.loads(choice.message.content), schema)
