"""What HTTP and grammars cost, on random weights and a generated tokenizer.

    python benchmarks/serving.py [streams] [guided] [agents] [--model llama-3.1-8b-fp8] [--tiny]

streams  streaming clients in other processes, against the same concurrency in process
guided   replies under a JSON schema, against free ones of the same length
agents   streaming clients of /v1/responses and /v1/messages, against those of chat
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

from local_server import NARROW, TOKENMILL, change_config, serving, write_tokenizer

from tokenmill._bench.presets import preset_folder

PARTS = ("streams", "guided", "agents")
_MOST_IN_WORDS = 1024  # tokens of a chat of 128 words
# No reply can finish it, so all have the length that is asked for. Its fields are bounded, because
# random weights would stay in the first string, where masks are cheapest.
_RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "writer", "owner"]},
    "active": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 3},
}
_ITEM = {"type": "object", "properties": _RECORD, "required": list(_RECORD)}
SCHEMA = {"type": "array", "minItems": 10_000, "items": _ITEM | {"additionalProperties": False}}


def bench(folder: Path, command: str, *more: str) -> tuple[float, float]:
    """Output tokens a second, and their mean number."""
    report = folder / "report.json"
    words = [*TOKENMILL, "bench", *command.split(), *more, "--report-json", str(report)]
    subprocess.run(words, check=True)
    print(flush=True)
    figures = json.loads(report.read_text())
    speed = figures["performance"]["system_output_throughput_tok_s"]
    return speed, figures["dataset"]["osl_stats"]["average"]


def compare(what: str, measured: tuple[float, float], baseline: tuple[float, float]) -> None:
    if measured[1] != baseline[1]:
        raise SystemExit(
            f"{what}: outputs of {measured[1]} and {baseline[1]} tokens do not compare"
        )
    share = measured[0] / baseline[0]
    print(
        f"{what}: {measured[0]:,.0f} against {baseline[0]:,.0f} tokens/s, {share:.1%}", flush=True
    )


def workload(options: argparse.Namespace, concurrency: int, isl: int) -> str:
    count = options.rounds * concurrency
    return f"--isl {isl} --osl {options.osl} --concurrency {concurrency} --num-requests {count}"


def compare_agents(folder: Path, address: str, options: argparse.Namespace) -> None:
    """The routes take turns, and each one's median counts."""
    talk = f"serve --base-url {address}/v1 {workload(options, options.clients, 128)} --endpoint"
    bench(folder, talk, "chat", "--osl", "16")  # This captures the graphs.
    routes = ("chat", "responses", "messages")
    turns = [[bench(folder, talk, route) for route in routes] for _ in range(options.repeats)]
    chat, *others = (
        (statistics.median(speed for speed, _ in runs), runs[0][1])
        for runs in zip(*turns, strict=True)
    )
    for route, measured in zip(routes[1:], others, strict=True):
        compare(f"/v1/{route}", measured, chat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="streams, guided, agents; default: all")
    parser.add_argument("--model", default="llama-3.1-8b-fp8")
    parser.add_argument("--isl", type=int, default=1000, help="for streams; the others take 128")
    parser.add_argument("--osl", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--guided-clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=1, help="requests for each client")
    parser.add_argument("--repeats", type=int, default=3, help="of each run of agents")
    parser.add_argument("--tiny", action="store_true", help="one narrow layer, for a try on a CPU")
    options = parser.parse_args()
    parts = options.parts or PARTS
    if not set(parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")

    with preset_folder(options.model) as folder:
        if options.tiny:
            change_config(folder, **NARROW)
        ids = f"--vocab-size {write_tokenizer(folder)}"
        prompt = max(options.isl, _MOST_IN_WORDS if "agents" in parts else 128)
        longest = f"--max-seq-len={prompt + options.osl}"
        streams = workload(options, options.clients, options.isl)
        if "streams" in parts:
            direct = bench(
                folder, f"-m {folder} throughput {streams} {longest} --load-format=dummy"
            )
        with serving(folder, longest) as address:
            client = f"serve --base-url {address}/v1 {ids}"
            if "streams" in parts:
                compare("HTTP", bench(folder, f"{client} {streams}"), direct)
            if "agents" in parts:
                compare_agents(folder, address, options)
            if "guided" in parts:
                client += f" {workload(options, options.guided_clients, 128)} --extra-body"
                fields: dict[str, Any] = {"temperature": 1}
                free = bench(folder, client, json.dumps(fields))
                fields["response_format"] = {"type": "json", "schema": SCHEMA}
                guided = bench(folder, client, json.dumps(fields), "--no-ignore-eos")
                compare("JSON schema", guided, free)


if __name__ == "__main__":
    main()
