"""What an operator sees of a server: metrics, request ids and the log."""

import contextlib
import os
import re
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from serving import HELLO, Served, eventually
from tiny import Gate
from tokenmill._server.job import Job
from tokenmill._server.metrics import Metrics

LONG = {"max_tokens": 10, "extra_body": {"ignore_eos": True}}
PROMETHEUS = "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*"


@pytest.fixture(scope="module")
def served(cpu_llm):
    with Served(cpu_llm, api_keys=("ann-key",), operator_key="root", log_requests=True) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
def test_dashboards_read_what_was_served(served, stream, n):
    before = served.samples()
    for _ in range(2):
        reply = served.complete([7] * 40, n=n, stream=stream, **LONG)
        assert not stream or list(reply)
    served.wait_until_idle()
    after = served.samples()
    gains = {name: after[name] - before[name] for name in after}
    timed = ["time_to_first_token", "e2e_request_latency"]
    timed += [f"request_{phase}_time" for phase in ("queue", "prefill", "decode", "inference")]
    for family in ("vllm:", "trtllm_"):
        assert {gains[f"{family}{name}_seconds_count"] for name in timed} == {2}
        _, whole, queue, prefill, decode, _ = (gains[f"{family}{n}_seconds_sum"] for n in timed)
        assert whole == pytest.approx(queue + prefill + decode)
        assert gains[f"{family}generation_tokens_total"] == 20 * n
        assert gains[f"{family}request_success_total length"] == 2 * n
    assert gains["vllm:prompt_tokens_total"] == gains["vllm:request_prompt_tokens_sum"] == 80
    assert gains["vllm:prefix_cache_hits_total"] == gains["trtllm_prompt_cached_tokens_total"] >= 32
    assert gains["vllm:inter_token_latency_seconds_count"] == 2 * 9
    assert gains["vllm:inter_token_latency_seconds_sum"] == pytest.approx(decode)
    assert gains["trtllm_time_per_output_token_seconds_sum"] == pytest.approx(decode / 9)


def test_a_stall_in_a_stream_is_not_averaged_away(cpu_llm):
    class Request(SimpleNamespace):
        __hash__ = object.__hash__
        prompt_token_ids = (7,)

    metrics, request = Metrics(cpu_llm, 'a "name"\n', dict), Request()
    for steps, last in enumerate([2, 2.004, 2.008, 4], 1):
        request._metrics = (1, 1.5, 2, last, 0, steps, steps, 0, 0)
        metrics.record_progress(Job([request]))
    families = {one.name: one for one in text_string_to_metric_families(metrics.text().decode())}
    samples = families["vllm:inter_token_latency_seconds"].samples
    below = {sample.labels.get("le"): sample.value for sample in samples}
    assert [below[bound] for bound in ("0.0025", "0.005", "1.0", "2.5")] == [0, 2, 2, 3]
    assert samples[0].labels["model_name"] == 'a "name"\n'


def test_gateways_read_the_load(make_llm):
    body = {"prompt": ["a"] * 3, "max_tokens": 9, "ignore_eos": True, "stream": True}
    with Served(make_llm(max_batch_size=1)) as served:
        with served.processing(Gate(free=2)) as gate, gate:
            with contextlib.closing(served.send("/v1/completions", body)):
                gate.reached.wait()
                values = served.samples()
            [job] = served.server._service._jobs
            eventually(job.requests[-1].aborted)
        served.wait_until_idle()
        assert values["vllm:num_requests_running"] == values["trtllm_num_requests_running"] == 1
        assert values["vllm:num_requests_waiting"] == values["trtllm_num_requests_waiting"] == 2
        assert (
            values["vllm:kv_cache_usage_perc"] == values["trtllm_kv_cache_utilization"] == 1 / 256
        )
        assert values["vllm:cache_config_info 16 256"] == 1
        assert served.samples()["vllm:request_success_total abort"] == 3


@pytest.mark.parametrize(
    ("accept", "is_text"),
    [
        (None, False),
        ("*/*", False),
        ("application/json, text/plain, */*", False),
        ("text/plain;q=0, text/html", False),
        ("text/plain;q=many", False),
        ("Text/Plain", True),
        (PROMETHEUS, True),
    ],
)
def test_the_accept_header_chooses_the_format(served, accept, is_text):
    headers = {"Accept": accept} if accept else {}
    status, answer = served.fetch("/metrics", key="root", headers=headers)
    if is_text:
        assert 'vllm:num_requests_running{model_name="tiny"} 0.0' in answer
    else:  # This engine keeps no statistics of steps.
        assert (status, "enable_iter_perf_stats" in answer["error"]["message"]) == (404, True)
    assert served.fetch("/metrics", headers=headers)[0] == 403


def test_a_key_can_come_as_anthropics_clients_send_it(served):
    def status(bearer, header, path="/v1/models"):
        headers = {"Authorization": bearer, "x-api-key": header}
        return served.fetch(path, headers=headers)[0]

    assert [status("", "ann-key"), status("Bearer x", "ann-key")] == [200, 200]
    assert [status("Bearer ann-key", "x"), status("", "x"), status("", "")] == [200, 401, 401]
    assert status("Bearer ann-key", "root", "/prometheus/metrics") == 200


def id_of(served, path, body=None, sent=None):
    headers = {"X-Request-Id": sent} if sent else {}
    with contextlib.closing(served.send(path, body, headers=headers)) as connection:
        answer = connection.getresponse()
        answer.read()
    assert answer.headers.get_all("x-request-id") == answer.headers.get_all("request-id")
    return answer.getheader("x-request-id")


def test_every_answer_has_an_id(served):
    chat = {"messages": HELLO, "max_tokens": 1}
    calls = [("/v1/chat/completions", body) for body in (chat, chat | {"stream": True}, {})]
    calls += [("/health", None), ("/nowhere", None)]
    assert len({id_of(served, *call) for call in calls} - {None}) == len(calls)
    assert {id_of(served, *call, "trace-17") for call in calls} == {"trace-17"}
    for unfit in ("a status=500", "x" * 129, "caf\xe9"):
        assert id_of(served, "/health", sent=unfit).startswith("req_")


def test_the_log_has_a_line_for_a_request_and_none_of_its_text(served, capfd):
    served.fetch("/health")  # Earlier requests have been logged by now.
    capfd.readouterr()
    body = {"prompt": "PRIVATE", "max_tokens": 3, "ignore_eos": True, "stream": True}
    id_of(served, "/v1/completions?key=PRIVATE", body, "one")
    id_of(served, "/health")
    id_of(served, "/v1/completions", {"PRIVATE": 1}, "two")
    id_of(served, "/v1/models/PRIVATE", None, "three")
    id_of(served, "/PRIVATE", None, "four")
    id_of(served, "/health")
    log = capfd.readouterr().err
    assert not re.search("PRIVATE|ann-key", log)
    lines = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in log.splitlines()]
    assert [(line["id"], line["route"], line["status"]) for line in lines] == [
        ("one", "/v1/completions", "200"),
        ("two", "/v1/completions", "400"),
        ("three", "/v1/models/{name:path}", "404"),
        ("four", "-", "404"),
    ]
    assert (lines[0]["outcome"], lines[0]["output_tokens"]) == ("answered", "3")
    assert int(lines[0]["prompt_tokens"]) == len(served.llm.tokenizer.encode("PRIVATE"))


def test_a_log_that_nobody_reads_holds_up_no_request(served, capfd):
    read, write = os.pipe2(os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while os.write(write, bytes(4096)):
            pass
    os.set_blocking(write, True)
    served.fetch("/health")  # Earlier requests have been logged by now.
    capfd.readouterr()
    usual = os.dup(2)
    try:
        os.dup2(write, 2)
        assert [served.fetch(path)[0] for path in ("/v1/models", "/health")] == [200, 200]
    finally:
        os.dup2(usual, 2)
        for descriptor in (read, write, usual):
            os.close(descriptor)
    assert [served.fetch(path)[0] for path in ("/v1/models", "/health")] == [200, 200]
    assert "1 requests were not logged" in capfd.readouterr().err


def test_the_log_can_be_off(cpu_llm, capfd):
    with Served(cpu_llm, log_requests=False) as served:
        assert id_of(served, "/v1/models")
    assert "/v1/models" not in capfd.readouterr().err
