"""What keeps one request from holding up the others. benchmarks/isolation.py has the timings."""

import contextlib
import json
import random
import threading

import pydantic_core
import pytest

from serving import HELLO, eventually
from test_server import served as served
from tiny import Gate
from tokenmill._guided.trial import Trials
from tokenmill._server import body_json, responses
from tokenmill._server.errors import ApiError
from tokenmill._server.settings import MAX_CONTAINERS, MAX_VALUES

WIDE = {"messages": HELLO, "n": 8, "max_tokens": 12, "seed": 1, "ignore_eos": True}
WIDE |= {"logprobs": True, "top_logprobs": 20}


@contextlib.contextmanager
def holding(monkeypatch, owner, name, applies):
    """Calls of the function that it `applies` to wait inside the block. Gives those that came."""
    held, released, original = [], threading.Event(), getattr(owner, name)

    def wait(*arguments):
        if applies(*arguments):
            held.append(arguments)
            released.wait()
        return original(*arguments)

    monkeypatch.setattr(owner, name, wait)
    try:
        yield held
    finally:
        released.set()


def test_a_wide_reply_goes_out_in_small_pieces_that_add_up(served, monkeypatch):
    def body(data, more, original=responses._body):
        writes.append(data.count(b'"logprob"'))
        return original(data, more)

    writes = []
    monkeypatch.setattr(responses, "_body", body)
    monkeypatch.setattr(responses, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(responses, "_ONE_WRITE", 100)
    whole = served.fetch("/v1/chat/completions", WIDE)[1]["choices"]
    assert max(writes) == 12 * 21

    writes.clear()
    _, stream = served.fetch("/v1/chat/completions", WIDE | {"stream": True})
    *events, last, _ = stream.split("\n\n")
    assert (last, max(writes) <= 64) == ("data: [DONE]", True)
    streamed = [[] for _ in whole]
    for [choice] in (json.loads(event.removeprefix("data: "))["choices"] for event in events):
        streamed[choice["index"]] += choice["logprobs"]["content"]
    tokens = [[one["token"] for one in entries] for entries in streamed]
    assert tokens == [[one["token"] for one in choice["logprobs"]["content"]] for choice in whole]


def test_a_body_with_too_many_values_is_refused_before_it_is_parsed():
    with pytest.raises(ApiError, match="arrays and objects"):
        body_json.read_json(b'{"a": [' + b"[]," * MAX_CONTAINERS)
    with pytest.raises(ApiError, match="values"):
        body_json.read_json(b'{"a": [' + b"1," * MAX_VALUES)
    text = "\\" + '[{\\"' * MAX_CONTAINERS + "\\"
    body = {"a": text, "b": text}
    assert body_json.read_json(json.dumps(body).encode()) == body


def test_a_large_body_is_parsed_in_pieces(monkeypatch):
    def from_json(text, original=pydantic_core.from_json, **options):
        sizes.append(len(text))
        return original(text, **options)

    sizes = []
    monkeypatch.setattr(pydantic_core, "from_json", from_json)
    body = {"prompt": [[1], list(range(50_000))], "bias": dict.fromkeys(map(str, range(20_000)))}
    assert body_json.read_json(json.dumps(body).encode()) == body
    assert max(sizes) <= body_json._PIECE + 2


def test_a_body_in_pieces_is_read_or_refused_as_it_would_be_whole(monkeypatch):
    def value(depth):
        members = [value(depth - 1) for _ in range(draw.randint(0, 4) if depth else 0)]
        pairs = (f"{draw.choice(strings)} :{one}" for one in members)
        forms = [f"[{', '.join(members)}]", f" {{{','.join(pairs)}}}\n"]
        return draw.choice([*forms * depth, *draw.sample([*strings, "1", "null", "[     ]"], 1)])

    def outcome(read, data):
        try:
            return json.dumps(read(data))
        except (ValueError, ApiError):
            return None

    draw = random.Random(0)
    strings = [json.dumps(text, ensure_ascii=False) for text in ("", "é", '",]}:[{', "a\\")]
    for _ in range(1500):
        monkeypatch.setattr(body_json, "_PIECE", draw.choice([1, 4, 16, 64]))
        text = f'"a": {value(3)}'
        for _ in range(draw.randint(0, 2)):
            at = draw.randrange(len(text))
            text = text[:at] + draw.choice(["", *'[]{},:"\\ \f']) + text[at + draw.randint(0, 1) :]
        data = f"{{{text}}}".encode()
        assert outcome(body_json.read_json, data) == outcome(pydantic_core.from_json, data), data


def test_huge_bodies_are_checked_one_at_a_time_and_others_pass_them(served, monkeypatch):
    huge = json.dumps({"prompt": "red"}).ljust(3 * 2**20)
    with holding(monkeypatch, body_json, "read_json", lambda data: len(data) > 2**21) as held:
        first, abandoned = served.send("/tokenize", huge), served.send("/tokenize", huge)
        eventually(lambda: held and served.server._service.intake._held == 2 * len(huge))
        assert served.fetch("/tokenize", huge[: 2**20])[0] == 200
        abandoned.close()
        eventually(lambda: served.server._service.intake._held == len(huge))
    with contextlib.closing(first):
        assert first.getresponse().status == 200
    assert len(held) == 1


def test_a_known_grammar_passes_those_that_are_being_compiled(served, monkeypatch):
    def body(regex):
        return {"prompt": "red", "response_format": {"type": "regex", "regex": regex}}

    served.fetch("/v1/completions", body("known"))
    with holding(monkeypatch, Trials, "run", lambda *unused: True) as held:
        waiting = [served.send("/v1/completions", body("(")) for _ in range(5)]
        eventually(lambda: len(held) == 5)
        assert served.fetch("/v1/completions", body("known"))[1]["choices"][0]["text"] == "known"
    for connection in waiting:
        with contextlib.closing(connection):
            assert connection.getresponse().status == 400


def test_a_probe_whose_monitor_gives_up_is_cancelled(served):
    requests = served.llm._dispatcher._open.by_id
    with served.processing(Gate()) as gate, gate:
        probe = served.send("/health_generate")
        gate.reached.wait()
        [request] = requests.values()
        probe.close()
        eventually(request.aborted)
