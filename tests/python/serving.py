"""A real server on a thread of the test's process, on a free port of the loopback interface."""

import contextlib
import http.client
import json
import socket
import threading
import time

import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from tiny import EOS
from tokenmill._server.server import Server, bind
from tokenmill._server.settings import ServerSettings

HELLO = [{"role": "user", "content": "red"}]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Endpoint:
    def __init__(self, port, key=None):
        self.port = port
        self.key = key
        self.operator_key = None
        self.url = f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key=key or "none", max_retries=0)

    def complete(self, prompt="red", model="tiny", **fields):
        return self.client.completions.create(model=model, prompt=prompt, **fields)

    def chat(self, messages=HELLO, model="tiny", **fields):
        return self.client.chat.completions.create(model=model, messages=messages, **fields)

    def send(self, path, body=None, key=None, headers=()):
        """Posts a body, or gets without one. Returns the connection, with its answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        bearer = {"Authorization": f"Bearer {key}"} if (key := key or self.key) else {}
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, bearer | dict(headers))
        return connection

    def fetch(self, path, body=None, key=None, headers=()):
        """The status and the answer, parsed if it is JSON."""
        with contextlib.closing(self.send(path, body, key, headers)) as connection:
            answer = connection.getresponse()
            text = answer.read().decode()
        is_json = answer.getheader("content-type") == "application/json"
        return answer.status, strict_json(text) if is_json else text

    def metric(self, name):
        lines = self.fetch("/prometheus/metrics", key=self.operator_key)[1].splitlines()
        return float(dict(line.rsplit(" ", 1) for line in lines)[f"tokenmill_{name}"])

    def samples(self):
        """By name, and then the values of the labels other than `model_name`."""
        families = text_string_to_metric_families(
            self.fetch("/prometheus/metrics", key=self.operator_key)[1]
        )
        found = {}
        for sample in (sample for family in families for sample in family.samples):
            labels = [value for name, value in sample.labels.items() if name != "model_name"]
            found[" ".join([sample.name, *labels])] = sample.value
        return found

    def ended(self, outcome):
        return self.metric(f'http_ended_total{{outcome="{outcome}"}}')

    def wait_until_idle(self):
        """Every accepted request has ended once, and holds nothing."""
        held = ("queued_requests", "active_requests", "used_blocks")
        outcomes = ("answered", "failed", "abandoned")
        eventually(lambda: not any(self.samples().get(f"tokenmill_{name}") for name in held))
        eventually(lambda: sum(map(self.ended, outcomes)) == self.metric("http_accepted_total"))


class Served(Endpoint):
    def __init__(self, llm, **settings):
        self.llm = llm
        settings.setdefault("log_requests", False)
        [listener] = bind("127.0.0.1", 0)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**15)  # Stalls show early.
        self.server = Server(llm, ServerSettings(model_names=("tiny",), **settings), [listener])
        super().__init__(listener.getsockname()[1], next(iter(settings.get("api_keys", ())), None))
        self.operator_key = settings.get("operator_key")
        self._thread = threading.Thread(target=self.server.serve_until_stopped)
        self._thread.start()
        eventually(lambda: self.server.started)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.server.should_exit = True
        self._thread.join()

    @contextlib.contextmanager
    def processing(self, processor):
        """Gives every request a logits processor, which HTTP cannot."""
        defaults = self.llm._model.sampling_defaults
        defaults["logits_processor"] = processor
        try:
            yield processor
        finally:
            del defaults["logits_processor"]

    def saying(self, reply):
        """The model prefers this text or these ids, then its end token. A grammar can overrule."""
        tokens = self.llm.tokenizer.encode(reply, False) if isinstance(reply, str) else reply
        starts = {}

        def prefer(request, logits, token_ids, *unused):
            position = len(token_ids[0]) - starts.setdefault(request, len(token_ids[0]))
            logits[...] = np.random.default_rng(position).normal(size=logits.shape)
            logits[..., tokens[position] if position < len(tokens) else EOS] = 100

        return self.processing(prefer)
