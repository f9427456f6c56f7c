"""Bad requests, keys, full queues, and clients that leave or stall."""

import contextlib
import http.client
import json
import socket

import openai
import pytest

from conftest import open_tiny
from serving import HELLO, Served, eventually, strict_json
from tiny import MAX_SEQ_LEN, VOCAB, Gate, prompt_of

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
LONG = {"prompt": "red", "max_tokens": 2000, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def served(tiny_folder):
    arguments = {
        "max_batch_size": 4,
        "enable_iter_perf_stats": True,
        "scheduler_config": {"max_queued_requests": 2},
        "kv_cache_config": {"event_buffer_max_size": 64, "max_tokens": 8192},
    }
    settings = {"api_keys": ("ann", "bob"), "operator_key": "root", "max_body_bytes": 100_000}
    with open_tiny(tiny_folder, "cpu", **arguments) as llm, Served(llm, **settings) as running:
        yield running
        running.wait_until_idle()


def text(**fields):
    return TEXT, {"prompt": "red"} | fields


def chat(**fields):
    return CHAT, {"messages": HELLO} | fields


def say(**message):
    return chat(messages=[{"role": "user"} | message])


REFUSALS = [
    (TEXT, b"{", 400, "not valid JSON"),
    (TEXT, b"[]", 400, "must be a JSON object"),
    (TEXT, b'{"prompt": "\xff"}', 400, "UTF-8"),
    (TEXT, rb'{"prompt": "\ud800"}', 400, "not valid JSON"),
    (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
    (TEXT, b'{"prompt": "a", "temperature": 1e999}', 400, "temperature"),
    (TEXT, b'{"prompt": ' + b"[" * 100 + b"]" * 100 + b"}", 400, "more than 100 levels"),
    (TEXT, b"[" * 50_000, 400, "more than 100 levels"),
    (TEXT, {}, 400, "prompt is required"),
    (*text(prompt="x" * 100_000), 413, "limit of 100000 bytes"),
    (*text(prompt=""), 400, "prompt is empty"),
    (*text(prompt=[7, "a"]), 400, "prompt must be text"),
    (*text(prompt=[-1]), 400, "-1"),
    (*text(prompt=[[7], [VOCAB]]), 400, "prompt 1: "),
    (*text(prompt=[2**70]), 400, "not a token id"),
    (*text(prompt=[7] * MAX_SEQ_LEN, stream=True), 400, "maximum context length is 2048"),
    (*text(prompt="x" * 90_000), 400, "maximum context length is 2048"),
    (*text(logit_bias={"-1": 1}), 400, "logit_bias"),
    (*text(logit_bias={str(VOCAB): 1}), 400, "logit_bias"),
    (*text(logit_bias={"7": 101}), 400, "logit_bias.7"),
    (*text(logit_bias={"7": "1"}), 400, "logit_bias.7"),
    (*text(max_token=3), 400, "did you mean 'max_tokens'?"),
    (*text(max_tokens=-1), 400, "max_tokens"),
    (*text(max_tokens="3"), 400, "max_tokens"),
    (*text(top_p=2), 400, "top_p must be at most 1"),
    (*text(seed=2**70), 400, "seed"),
    (*text(n=129), 400, "the limit is 128"),
    (*text(prompt=["a", "b"], n=65), 400, "the limit is 128"),
    (*text(best_of=2, stream=True), 400, "best_of"),
    (*text(stop=[""]), 400, "stop[0]"),
    (*text(stop=["a"] * 65), 400, "at most 64"),
    (*text(stream_options={"include_usage": True}), 400, "needs stream"),
    (*text(suffix="pie"), 400, "suffix is not supported"),
    (*text(lora_request={"lora_path": "adapter"}), 400, "lora_request is not supported"),
    (*text(model="other"), 404, "this server has 'tiny'"),
    (*text(response_format={"type": "json_schema"}), 400, "json_schema is required"),
    (*text(response_format={"type": "text", "regex": "a"}), 400, "does not go with"),
    (*text(response_format={"type": "regex", "regex": "(a"}, stream=True), 400, "unclosed"),
    (*chat(messages=[]), 400, "messages"),
    (*say(role="robot", content="a"), 400, "messages[0].role"),
    (*say(content=3), 400, "messages[0].content"),
    (*say(content=[{"type": "image_url", "image_url": {"url": "a.png"}}]), 400, "takes only text"),
    (*say(role="assistant", tool_calls=[3]), 400, "messages[0].tool_calls"),
    (*chat(chat_template="{{ 1 }}"), 400, "chat_template is not supported"),
    (*chat(chat_template_kwargs={"chat_template": "a"}), 400, "cannot set chat_template"),
    (*chat(logprobs=True, top_logprobs=20, n=128), 400, "the limit is 4194304"),
    (*chat(top_logprobs=2), 400, "needs logprobs"),
    (*chat(tools=[TOOL]), 400, "needs a --tool-parser"),
    (*chat(tools=[TOOL, TOOL]), 400, "two functions"),
    (*chat(tools=[{"type": "function", "function": {}}]), 400, "tools[0].function.name is req"),
    (*chat(tool_choice="required"), 400, "not in tools"),
    (*chat(tool_choice="always"), 400, "'none', 'auto' or 'required'"),
    ("/v1/load_lora_adapter", {}, 403, "needs the operator's key"),
    ("/completions", {}, 404, "ends in /v1"),
    (TEXT, None, 405, "no route GET"),
]


def test_bad_requests_are_refused_by_name_and_harm_no_stream(served):
    fields = {"max_tokens": 30, "temperature": 0, "extra_body": {"ignore_eos": True}}
    expected = served.complete(**fields).choices[0].text
    with served.processing(Gate(free=3)) as gate, gate:
        stream = served.complete(**fields, stream=True)
        gate.reached.wait()
        for path, body, status, message in REFUSALS:
            found, answer = served.fetch(path, body)
            assert (found, set(answer["error"])) == (status, {"message", "type", "param", "code"})
            assert message in answer["error"]["message"]
    assert "".join(chunk.choices[0].text for chunk in stream) == expected


def test_nulls_a_byte_order_mark_and_crlf_change_nothing(served):
    body = {"prompt": "red", "seed": 1}
    saved = json.dumps(body | {"n": None, "suffix": None}, indent=1).replace("\n", "\r\n")
    replies = [served.fetch(TEXT, one)[1] for one in (body, saved.encode("utf-8-sig"))]
    assert replies[0]["choices"] == replies[1]["choices"]


def test_a_body_of_unstated_length_is_limited_too(served):
    assert served.fetch(TEXT, iter([b" " * 60_000] * 2))[0] == 413


def test_a_schema_cannot_make_the_server_fetch_or_read(served, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as trap:
        trap.setblocking(False)
        url = f"http://127.0.0.1:{trap.getsockname()[1]}/schema.json"
        for place in (url, (tmp_path / "schema.json").as_uri()):
            wanted = {"type": "json", "schema": {"$ref": place}}
            assert served.fetch(*text(response_format=wanted))[0] == 400
        with pytest.raises(BlockingIOError):
            trap.accept()


@pytest.mark.parametrize(
    ("sent", "status"),
    [(b"hello\r\n\r\n", 400), (b"GET / HTTP/1.1\r\nX: ".ljust(2**16, b"a"), 431)],
    ids=["not HTTP", "long header"],
)
def test_broken_http_is_answered_in_the_same_shape(served, sent, status):
    with socket.create_connection(("127.0.0.1", served.port)) as client:
        client.sendall(sent)
        answer = http.client.HTTPResponse(client)
        answer.begin()
        assert (answer.status, set(strict_json(answer.read()))) == (status, {"error"})


def test_keys(served):
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="eve").models.list()
    closed = ["/v1/models", "/metrics", "/prometheus/metrics", "/health_generate"]
    assert {served.fetch(path, key="eve")[0] for path in closed} == {401}
    closed = [TEXT, CHAT, "/tokenize", "/detokenize", "/kv_cache_events"]
    assert {served.fetch(path, {}, key="eve")[0] for path in closed} == {401}
    assert {served.fetch(path, key="eve")[0] for path in ("/health", "/version")} == {200}
    assert served.fetch("/kv_cache_events", {})[0] == 403
    served.complete(prompt_of(40, seed=8))
    events = served.fetch("/kv_cache_events", {}, key="root")[1]
    assert "stored" in {event["data"]["type"] for event in events}
    assert {served.fetch(path)[0] for path in ("/metrics", "/prometheus/metrics")} == {403}
    assert served.fetch("/metrics", key="root")[1][-1]["kvCacheStats"]["tokensPerBlock"] == 16


def test_a_key_that_is_the_only_one_may_read_the_metrics(cpu_llm):
    with Served(cpu_llm, api_keys=("ann",)) as served:
        assert served.metric("queued_requests") == 0
    with Served(cpu_llm, api_keys=("ann", "bob")) as served:
        assert "--operator-key" in served.fetch("/prometheus/metrics")[1]["error"]["message"]


def test_different_keys_never_share_a_prefix(served):
    def cached(key, **fields):
        usage = served.fetch(*text(prompt=prompt_of(33), max_tokens=1, **fields), key)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("ann", "bob", "root", "ann")] == [0, 0, 0, 32]
    assert [cached(key, cache_salt="s") for key in ("ann", "bob", "bob")] == [0, 0, 32]


def test_a_full_queue_gives_503_at_once(served):
    with served.processing(Gate()) as gate, gate:
        waiting = [served.send(*text())]
        gate.reached.wait()
        waiting += [served.send(*text()) for _ in range(2)]
        eventually(lambda: served.metric("queued_requests") == 2)
        with pytest.raises(openai.InternalServerError, match="max_queued_requests") as refusal:
            served.complete(stream=True)
    assert (refusal.value.status_code, refusal.value.response.headers["retry-after"]) == (503, "1")
    for connection in waiting:
        with contextlib.closing(connection):
            assert connection.getresponse().status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(served, stream):
    served.wait_until_idle()
    abandoned, tokens = served.ended("abandoned"), served.metric("generated_tokens_total")
    with served.processing(Gate(free=3)) as gate, gate:
        connection = served.send(TEXT, LONG | {"stream": stream})
        gate.reached.wait()
        [request] = served.llm._dispatcher._open.by_id.values()
        connection.close()
        eventually(request.aborted)
    served.wait_until_idle()
    assert served.ended("abandoned") == abandoned + 1
    assert served.metric("generated_tokens_total") <= tokens + 5


def test_clients_that_stall_are_dropped(cpu_llm):
    with Served(cpu_llm, client_timeout=1) as served, contextlib.ExitStack() as stack:

        def connect(sent):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", served.port))
            client.sendall(sent)
            return client

        head = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n"
        silent, half_head, half_body = connect(b""), connect(head[:20]), connect(head % 9 + b"{")
        fields = {"stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
        body = json.dumps(chat(**fields)[1]).encode()
        with served.processing(Gate(free=1500)) as gate, gate:  # It cannot just finish.
            connect(head % len(body) + body)
            eventually(lambda: served.metric("http_accepted_total") == 1)
            [request] = cpu_llm._dispatcher._open.by_id.values()
            eventually(request.aborted)
        served.wait_until_idle()
        assert served.ended("abandoned") == 1
        assert half_body.recv(12) == b"HTTP/1.1 408"
        assert silent.recv(1) == half_head.recv(1) == b""
