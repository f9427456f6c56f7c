"""Sends streamed requests to an OpenAI-style endpoint from several processes, and times each."""

import asyncio
import json
import multiprocessing
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import aiohttp
from pydantic_core import from_json


@dataclass(frozen=True)
class Target:
    base_url: str
    route: str
    key: str | None = field(repr=False)
    timeout: float  # seconds without a byte

    def session(self) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json"}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=headers | ({"Authorization": f"Bearer {self.key}"} if self.key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout),
        )


class Call(NamedTuple):
    due: float  # seconds after the start
    body: bytes


@dataclass(slots=True)
class Outcome:
    """On the clock of time.monotonic(), which processes share."""

    sent: float
    first_token: float = 0
    ended: float = 0
    choices: int = 1
    usage: dict[str, Any] | None = None
    told: dict[str, Any] = field(default_factory=dict)  # Anthropic's usage, which comes in parts
    error: str | None = None


def first_model(target: Target) -> str:
    async def ask() -> str:
        async with target.session() as session, session.get(f"{target.base_url}/models") as answer:
            if answer.status != 200:
                raise ValueError(await _refusal(answer))
            return str(json.loads(await answer.read())["data"][0]["id"])

    try:
        return asyncio.run(ask())
    except (aiohttp.ClientError, asyncio.TimeoutError, ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{target.base_url}/models names no model: {_describe(error)}") from None


def send(target: Target, calls: Sequence[Call], concurrency: int, processes: int) -> list[Outcome]:
    """Each process takes an equal share of the calls and of the concurrency."""
    processes = min(processes, concurrency, len(calls))
    if processes == 1:
        return asyncio.run(_send_all(target, calls, concurrency, time.monotonic()))
    context = multiprocessing.get_context("spawn")
    workers, pipes = [], []
    try:
        for _ in range(processes):
            ours, theirs = context.Pipe()
            workers.append(context.Process(target=_work, args=(theirs,), daemon=True))
            workers[-1].start()
            theirs.close()
            pipes.append(ours)
        for index, pipe in enumerate(pipes):
            pipe.send((target, calls[index::processes], len(range(index, concurrency, processes))))
            pipe.recv()
        start = time.monotonic()
        for pipe in pipes:
            pipe.send(start)
        return [outcome for pipe in pipes for outcome in pipe.recv()]
    except EOFError:
        raise ChildProcessError("a client process has died") from None
    finally:
        for worker in workers:
            worker.terminate()
            worker.join()


def _work(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    target, calls, concurrency = pipe.recv()
    pipe.send("ready")
    pipe.send(asyncio.run(_send_all(target, calls, concurrency, pipe.recv())))


async def _send_all(
    target: Target, calls: Sequence[Call], concurrency: int, start: float
) -> list[Outcome]:
    outcomes = []

    async def client(session: aiohttp.ClientSession, waiting: Iterator[Call]) -> None:
        for call in waiting:
            await asyncio.sleep(start + call.due - time.monotonic())
            outcome = Outcome(time.monotonic())
            try:
                await _stream(session, f"{target.base_url}/{target.route}", call.body, outcome)
            except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
                outcome.error = _describe(error)
            outcome.ended = time.monotonic()
            outcomes.append(outcome)

    async with target.session() as session:
        waiting = iter(calls)
        await asyncio.gather(*(client(session, waiting) for _ in range(concurrency)))
    return outcomes


async def _stream(session: aiohttp.ClientSession, url: str, body: bytes, outcome: Outcome) -> None:
    async with session.post(url, data=body, allow_redirects=False) as answer:
        if answer.status != 200:
            raise ValueError(await _refusal(answer))
        rest = b""
        async for piece in answer.content.iter_any():
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    _read_event(data, outcome)
    if outcome.usage is None:
        raise ValueError("the stream ended without its usage, so its tokens cannot be counted")
    outcome.first_token = outcome.first_token or time.monotonic()


def _read_event(data: bytes, outcome: Outcome) -> None:
    event = from_json(data)
    try:
        if event.get("error"):
            raise ValueError(f"the stream failed: {event['error']}")
        if "type" in event and "choices" not in event:
            return _read_typed_event(event, outcome)
        for choice in event.get("choices") or ():
            outcome.choices = max(outcome.choices, choice.get("index", 0) + 1)
            if not outcome.first_token and _has_token(choice):
                outcome.first_token = time.monotonic()
        if usage := event.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            outcome.usage = _counts(usage["prompt_tokens"], usage["completion_tokens"], cached)
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"an event is not in OpenAI's shape: {data[:200]!r}") from None


def _read_typed_event(event: dict[str, Any], outcome: Outcome) -> None:
    """Of /v1/responses or /v1/messages."""
    kind = event["type"]
    if kind == "content_block_delta" or kind.endswith(".delta"):
        outcome.first_token = outcome.first_token or time.monotonic()
    elif kind in ("error", "response.failed"):
        raise ValueError(f"the stream failed: {event.get('response', {}).get('error', event)}")
    elif kind in ("response.completed", "response.incomplete"):
        usage = event["response"]["usage"]
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens") or 0
        outcome.usage = _counts(usage["input_tokens"], usage["output_tokens"], cached)
    elif kind in ("message_start", "message_delta"):
        usage = event.get("message", event)["usage"]
        outcome.told |= {name: count for name, count in usage.items() if count is not None}
    elif kind == "message_stop":
        told = outcome.told
        cached = told.get("cache_read_input_tokens", 0)
        prompt = told["input_tokens"] + cached + told.get("cache_creation_input_tokens", 0)
        outcome.usage = _counts(prompt, told["output_tokens"], cached)


def _counts(prompt: int, output: int, cached: int) -> dict[str, int]:
    return {"prompt_tokens": int(prompt), "completion_tokens": int(output), "cached_tokens": cached}


def _has_token(choice: dict[str, Any]) -> bool:
    """Some servers send the role before the model has begun."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(delta[name] for name in delta if name != "role")


async def _refusal(answer: aiohttp.ClientResponse) -> str:
    return f"status {answer.status}: {(await answer.content.read(500)).decode(errors='replace')}"


def _describe(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
