"""The front's decisions, without processes."""

import asyncio
import json
from types import SimpleNamespace

import prometheus_client as prometheus
import pytest

from tokenmill import _core
from tokenmill._server.errors import ApiError
from tokenmill._server.replicas.balancing import Load, choose, demand_of
from tokenmill._server.replicas.devices import divide
from tokenmill._server.replicas.relay import _failure_event, _whole_events
from tokenmill._server.replicas.totals import Totals


def send(loads, body, identity=b""):
    demand = demand_of(body, identity)
    loads[place := choose(loads, demand)].begin(demand)
    return place, demand


def test_conversations_spread_and_then_stay():
    loads, places = [Load(10**6, 256) for _ in range(4)], {}
    histories = [[{"role": "system", "content": "Be brief. " * 300}] for _ in range(64)]
    for turn in range(4):
        running = []
        for number, history in enumerate(histories[:: -1 if turn % 2 else 1]):
            history.append({"role": "user", "content": f"{id(history)} {turn}. " * 200})
            place, demand = send(loads, {"seed": number, "messages": history})
            assert places.setdefault(id(history), place) == place
            running.append((place, demand))
        assert max(load.sequences for load in loads) <= 18
        for place, demand in running:
            loads[place].end(demand)


def test_a_prefix_does_not_make_a_request_queue():
    loads = [Load(10**6, 2) for _ in range(2)]
    places = [send(loads, {"prompt": "red " * 9000})[0] for _ in range(4)]
    assert places == [0, 0, 1, 1]


def test_a_request_weighs_as_many_sequences_as_it_has():
    bodies = [{"prompt": [1, 2], "n": 3}, {"prompt": [[1], [2]], "n": 3}, {"input": ["a", "b"]}]
    bodies += [{"input": [{"role": "user"}] * 5}, {"n": 10**30}, {"n": -1, "documents": 7}]
    bodies += [{"documents": [{"text": "a"}] * 4}, {"text_1": "a", "text_2": ["b"] * 5}]
    assert [demand_of(body, b"").sequences for body in bodies] == [3, 6, 2, 1, 128, 1, 4, 5]


def test_a_query_is_a_prefix_under_each_of_its_names():
    marks = [demand_of({name: "red " * 50}, b"").marks for name in ("query", "queries", "text_1")]
    assert marks[0] == marks[1] == marks[2] != []


def test_what_agents_change_between_turns_is_no_part_of_the_prefix():
    def marks(stamp, content, identity=b"", **fields):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {stamp}"}]
        body = {"system": system, "messages": [{"role": "user", "content": content}], **fields}
        return demand_of(body, identity).marks

    text = "red " * 100
    parts = [{"type": "text", "text": text, "cache_control": {"ttl": "1h"}}]
    assert marks(1, text) == marks(22, parts) != []
    others = [marks(1, text, b"bob"), marks(1, text, cache_salt="s"), marks(1, text, model="a")]
    assert not set(marks(1, text)) & {mark for other in others for mark in other}


def test_no_more_is_remembered_than_the_cache_holds():
    load = Load(cache_tokens=64, max_batch_size=1)
    old, new = (demand_of({"prompt": letter * 192}, b"") for letter in "ab")
    load.begin(old)
    load.begin(new)
    assert (load.known_bytes(old), load.known_bytes(new)) == (64, 192)


@pytest.mark.parametrize(
    ("visible", "arguments", "expected"),
    [
        (None, {}, ["0", "1"]),
        (None, {"tensor_parallel_size": 2}, ["0,1", "2,3"]),
        ("7,GPU-a,5,4,nonsense", {"pipeline_parallel_size": 2}, ["7,GPU-a", "5,4"]),
        (None, {"tensor_parallel_size": 4, "gpus_per_node": 1}, ["0", "1"]),
        (None, {"device": "cpu"}, [None, None]),
        (None, {"tensor_parallel_size": 4}, "needs 8 GPUs, 4 for each replica, and .* sees 4"),
    ],
)
def test_each_replica_has_its_own_gpus(monkeypatch, visible, arguments, expected):
    monkeypatch.setattr(_core, "gpu_ids", lambda: ["GPU"] * 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            divide(arguments, 2)
    else:
        shares = divide(arguments, 2)
        assert [share.environment.get("CUDA_VISIBLE_DEVICES") for share in shares] == expected


def test_replicas_share_the_cores(monkeypatch):
    monkeypatch.setattr(_core, "cpu_cores", lambda: 13)
    cases = [{}, {"tensor_parallel_size": 2}, {"tensor_parallel_size": 8}, {"cpu_threads": 5}]
    shares = [divide({"device": "cpu"} | case, 2)[1] for case in cases]
    assert [share.arguments["cpu_threads"] for share in shares] == [6, 3, 1, 5]


def test_totals_add_up_and_never_fall():
    def scrape(tokens, waiting, share):
        registry = prometheus.CollectorRegistry()
        prometheus.Counter("tokens", "", ["name"], registry=registry).labels("a b\n#").inc(tokens)
        prometheus.Gauge("waiting", "", registry=registry).set(waiting)
        prometheus.Gauge("vllm:kv_cache_usage_perc", "", registry=registry).set(share)
        return prometheus.generate_latest(registry)

    def total(scraped, running):
        lines = totals.text(scraped, running).decode().splitlines()
        return [float(line.split()[-1]) for line in lines if not line.startswith("#")]

    totals = Totals()
    assert total({"a": scrape(10, 1, 0.5), "b": scrape(20, 2, 0)}, "ab") == [30, 3, 0.25]
    assert total({"a": scrape(11, 1, 0.5)}, "ab") == [31, 3, 0.25]
    assert total({"a": scrape(12, 1, 0.5)}, "a") == [32, 1, 0.5]
    assert total({"a": scrape(12, 0, 0), "c": scrape(1, 0, 0)}, "ac") == [33, 0, 0]


def test_only_whole_events_are_passed_on():
    stream = b"data: 1\n\nevent: a\ndata: 2\n\ndata: cut"

    async def passed(size):
        async def pieces():
            for start in range(0, len(stream), size):
                yield stream[start : start + size]

        answer = SimpleNamespace(content=SimpleNamespace(iter_any=pieces))
        return [run async for run in _whole_events(answer)]

    for size in range(1, len(stream)):
        runs = asyncio.run(passed(size))
        assert b"".join(runs) + b"data: cut" == stream
        assert all(run.endswith(b"\n\n") for run in runs)


def test_a_broken_stream_ends_in_its_own_protocol():
    def ending(path, *sent):
        name, _, data = _failure_event(path, ApiError(503, "died"), *sent).partition(b"data: ")
        return name, json.loads(data)

    first = b'event: response.created\ndata: {"response":{"id":"r"},"sequence_number":0}\n\n'
    last = b'data: {"sequence_number":4}\n\nevent: a\ndata: {"d":"data: ","sequence_number":5}\n\n'
    name, event = ending("/v1/responses", first, last)
    assert (name, event["sequence_number"]) == (b"event: response.failed\n", 6)
    assert (event["response"]["id"], event["response"]["error"]["message"]) == ("r", "died")
    assert ending("/v1/responses", first, first)[1]["sequence_number"] == 1
    name, event = ending("/v1/messages", b"", b"")
    assert (name, event["error"]["type"]) == (b"event: error\n", "overloaded_error")
