"""How much one heavy request slows the others.

Beside each load, a monitor polls /health and a client sends one short request after another. The
server runs SmolLM2-135M's shape on random weights, under a cap on its memory. The script fails if
/health ever takes a second, or if the short request's median exceeds three times its median
on the idle server.
"""

import argparse
import contextlib
import http.client
import json
import multiprocessing
import multiprocessing.synchronize
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from local_server import NARROW, change_config, serving, write_tokenizer

from tokenmill._bench.presets import preset_folder

VOCAB = 49152
MIB = 2**20
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "Hello", "max_tokens": 32, "temperature": 0, "ignore_eos": True}


class Load(NamedTuple):
    path: str
    body: dict[str, Any]


def loads() -> dict[str, Load]:
    chat = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
    wide = chat | {"n": 128, "logprobs": True, "top_logprobs": 20}
    # Random weights seldom write what would end it.
    ambiguous = {"type": "ebnf", "ebnf": 'start: s "\u9f9c\u9f9c"\ns: s s | /[a-z ]/'}
    long = {"prompt": "Hi", "max_tokens": 1500}
    bias = {str(token): 0.01 for token in range(VOCAB)}
    return {
        "wide stream": Load(CHAT, wide | {"stream": True, "max_tokens": 1500}),
        "wide reply": Load(CHAT, wide | {"max_tokens": 50}),
        "8 MiB of text": Load("/tokenize", {"prompt": "1 " * (4 * MIB - 64)}),
        "8 MiB of ids": Load(TEXT, {"prompt": [999] * (2 * MIB - 64)}),
        "8 MiB of arrays": Load(TEXT, {"prompt": [[]] * (8 * MIB // 3 - 64)}),
        "8 MiB of messages": Load(CHAT, {"messages": [{"role": "user", "content": "a"}] * 250_000}),
        "ambiguous grammar": Load(TEXT, long | {"response_format": ambiguous}),
        "large logit_bias": Load(TEXT, long | {"n": 64, "ignore_eos": True, "logit_bias": bias}),
    }


def call(address: str, path: str, body: bytes | None = None) -> tuple[int, float]:
    """The status, and the seconds until the answer's last byte."""
    started = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        answer = connection.getresponse()
        while answer.read(MIB):
            pass
    return answer.status, time.perf_counter() - started


def keep_sending(address: str, load: Load, sending: multiprocessing.synchronize.Event) -> None:
    body = json.dumps(load.body, separators=(",", ":")).encode()
    sending.set()
    while call(address, load.path, body)[0] in (200, 400, 500):
        pass


def times(address: str, path: str, body: bytes | None, seconds: float) -> list[float]:
    found, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        status, taken = call(address, path, body)
        if status != 200:
            sys.exit(f"{path} gave status {status}")
        found.append(taken)
        time.sleep(0.02)
    return found


def measure(address: str, load: Load | None, seconds: float) -> tuple[list[float], list[float]]:
    """The times of /health and of the short request."""
    with contextlib.ExitStack() as stack:
        if load:
            sending = multiprocessing.Event()
            sender = multiprocessing.Process(target=keep_sending, args=(address, load, sending))
            sender.start()
            stack.callback(sender.join)
            stack.callback(sender.terminate)
            sending.wait()
        with ThreadPoolExecutor(1) as monitor:
            health = monitor.submit(times, address, "/health", None, seconds)
            short = times(address, TEXT, json.dumps(SHORT).encode(), seconds)
            return health.result(), short


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--narrow", action="store_true", help="one layer, 64 wide")
    parser.add_argument("--seconds", type=float, default=10, help="for each load")
    parser.add_argument("--spare-mib", type=int, default=1024, help="beyond the idle server's")
    parser.add_argument("--only", default="", help="the loads whose names hold this")
    options = parser.parse_args()

    failed = False
    print("load                /health, worst   short: usual  median   worst   peak memory")
    with preset_folder("smollm2-135m") as folder:
        if options.narrow:
            change_config(folder, **NARROW)
        write_tokenizer(folder)
        cache_tokens = 2**18 if options.narrow else 2**14
        (folder / "engine.yaml").write_text(f"kv_cache_config: {{max_tokens: {cache_tokens}}}")
        flags = ["--device", options.device, "--cpu-threads", "1"]
        for name, load in loads().items():
            if options.only not in name:
                continue
            with serving(folder, *flags, "--config", str(folder / "engine.yaml")) as url:
                [server] = [one for one in psutil.Process().children() if "serve" in one.cmdline()]
                address = url.removeprefix("http://")
                cap = server.memory_info().data + options.spare_mib * MIB
                server.rlimit(resource.RLIMIT_DATA, (cap, cap))
                usual = statistics.median(measure(address, None, options.seconds / 2)[1])
                health, short = measure(address, load, options.seconds)
                status = Path(f"/proc/{server.pid}/status").read_text()
                peak = int(status.partition("VmHWM:")[2].split()[0]) // 1024
            median = statistics.median(short)
            shown = (f"{1000 * one:7.0f}" for one in (max(health), usual, median, max(short)))
            print("{:<20}{} ms       {} {} {} ms".format(name, *shown), f"{peak:6} MiB", flush=True)
            failed |= max(health) > 1 or median > 3 * usual
    sys.exit(failed)


if __name__ == "__main__":
    main()
