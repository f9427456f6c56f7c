"""Mixed, abandoned and malformed requests against a server of its own, on loopback.

    python benchmarks/soak.py [--seconds 300] [--clients 32] [--model llama-3.1-8b-fp8]

The default model is tiny, so that the server sees many requests. It fails unless every accepted
request ends once, memory stays flat, no page stays held, and the scheduler's audit is clean.
"""

import argparse
import asyncio
import collections
import json
import random
import statistics
import time
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from local_server import NARROW, change_config, serving, write_tokenizer

from tokenmill._bench.presets import preset_folder

ALLOWED_GROWTH = 16 * 2**20  # bytes, from the second quarter of the run to the last
WARM_UPS = 1  # requests that the server makes itself
MALFORMED = [
    b"{",
    b"[" * 5000,
    b'{"prompt": [-1]}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "a", "n": 100000}',
    b'{"prompt": "a", "temperatur": 1}',
    b'{"prompt": "a", "response_format": {"type": "regex", "regex": "("}}',
    json.dumps({"prompt": [7] * 5000, "stream": True}).encode(),
]


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise RuntimeError(fault)


class Soak:
    def __init__(self, address: str, session: aiohttp.ClientSession) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._address = address
        self._session = session
        self._draw = random.Random(0)

    def _body(self) -> dict[str, Any]:
        draw = self._draw
        shared = [draw.randrange(3, 8)] * draw.choice([0, 70, 200])
        options = [
            {"stop": ["e", "at"]},
            {"logprobs": 3, "echo": True},
            {"response_format": {"type": "regex", "regex": f"[a-z]{{{draw.randrange(1, 200)}}}"}},
            {"response_format": {"type": "json_object"}},
            {"cache_salt": str(draw.random())},
            {},
        ]
        return {
            "prompt": shared + draw.choices(range(3, 1000), k=draw.randint(1, 50)),
            "max_tokens": draw.randint(1, 100),
            "n": draw.choice([1, 1, 3]),
            "stream": draw.random() < 0.6,
        } | draw.choice(options)

    async def complete(self) -> None:
        body = self._body()
        async with self._session.post("/v1/completions", json=body) as answer:
            text = await answer.text()
        require(answer.status == 200, f"status {answer.status}: {text}")
        if body["stream"]:
            *events, done, _ = text.split("\n\n")
            require(done == "data: [DONE]", f"a stream ended with {done}")
            chunks = [json.loads(event.removeprefix("data: ")) for event in events]
        else:
            chunks = [json.loads(text)]
        ended = [
            one["index"] for chunk in chunks for one in chunk["choices"] if one["finish_reason"]
        ]
        require(sorted(ended) == list(range(body["n"])), f"of {body['n']} choices, {ended} ended")

    async def malformed(self) -> None:
        body = self._draw.choice(MALFORMED)
        async with self._session.post("/v1/completions", data=body) as answer:
            refused = answer.status == 400 and "error" in await answer.json()
        require(refused, f"{body[:80]!r} got status {answer.status}")

    async def abandoned(self) -> None:
        """Leaves within the request, right after it, or some way into the answer."""
        body = json.dumps(self._body() | {"max_tokens": 500}).encode()
        sent = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        address = urlsplit(self._address)
        _, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(sent[: self._draw.choice([self._draw.randrange(len(sent)), None, None])])
        await asyncio.sleep(self._draw.choice([0, 0.02, 0.3]))
        self._draw.choice([writer.close, writer.transport.abort])()

    async def client(self, end: float) -> None:
        while time.monotonic() < end:
            [act] = self._draw.choices([self.complete, self.malformed, self.abandoned], [6, 2, 2])
            await act()
            self.counts[act.__name__] += 1

    async def metrics(self) -> dict[str, float]:
        async with self._session.get("/prometheus/metrics") as answer:
            lines = [line for line in (await answer.text()).splitlines() if line[0] != "#"]
        return {
            name.removeprefix("tokenmill_"): float(value)
            for name, value in (line.rsplit(" ", 1) for line in lines)
        }

    async def memory(self, end: float, interval: float) -> list[float]:
        samples = []
        while time.monotonic() < end:
            samples.append((await self.metrics())["process_resident_memory_bytes"])
            await asyncio.sleep(interval)
        return samples


async def run(address: str, seconds: float, clients: int) -> None:
    timeout = aiohttp.ClientTimeout(total=120)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(address, timeout=timeout, connector=connector) as session:
        soak, end = Soak(address, session), time.monotonic() + seconds
        sampling = asyncio.create_task(soak.memory(end, seconds / 100))
        await asyncio.gather(*(soak.client(end) for _ in range(clients)))
        memory = await sampling
        await asyncio.sleep(2)  # for the last cancellations
        totals = await soak.metrics()

    ended = {
        outcome: int(totals[f'http_ended_total{{outcome="{outcome}"}}'])
        for outcome in ("answered", "abandoned", "failed")
    }
    accepted = int(totals["http_accepted_total"])
    held = {
        name: int(totals[name]) for name in ("queued_requests", "active_requests", "used_blocks")
    }
    size = len(memory) // 4
    quarters = [statistics.median(memory[at * size : (at + 1) * size]) for at in range(4)]
    print(f"sent: {dict(soak.counts)}")
    print(f"accepted: {accepted}; ended: {ended}; preemptions: {totals['preemptions_total']:.0f}")
    print(f"held at the end: {held}")
    print("resident MiB by quarter:", *(f"{value / 2**20:.1f}" for value in quarters))
    require(sum(ended.values()) == accepted, "requests did not end once each")
    require(totals["finished_requests_total"] == accepted + WARM_UPS, "the engine counts otherwise")
    require(ended["failed"] == 0, "requests failed")
    require('http_errors_total{status="500"}' not in totals, "the server met an error of its own")
    require(not any(held.values()), "something is still held")
    require(quarters[3] - quarters[1] <= ALLOWED_GROWTH, "memory grew")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--model", help="a shape that tokenmill bench knows")
    options = parser.parse_args()
    with preset_folder(options.model or "smollm2-135m") as folder:
        flags = ["--max-seq-len=1024", f"--config={folder / 'soak.yaml'}"]
        if options.model is None:
            change_config(folder, **NARROW, vocab_size=2000)
            flags.append("--cpu-threads=1")
        # A small cache fills at once, and then evicts and preempts.
        (folder / "soak.yaml").write_text("kv_cache_config: {max_tokens: 4096}")
        write_tokenizer(folder)
        with serving(folder, *flags) as address:
            asyncio.run(run(address, options.seconds, options.clients))
    print("passed, with a clean audit")


if __name__ == "__main__":
    main()
