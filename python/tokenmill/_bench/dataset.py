"""Workloads: trtllm-bench's JSON lines, and random ones."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill._files import read_text
from tokenmill._settings import refuse
from tokenmill.executor import LoRARequest

Encode = Callable[[str], list[int]]
_ADAPTER_KEYS = ("lora_name", "lora_int_id", "lora_path")


@dataclass(slots=True)
class Task:
    task_id: Any
    input_ids: list[int]
    output_tokens: int
    adapter: LoRARequest | None = None
    source: str = "a request"  # the words that name it in an error


def random_tasks(lengths: Iterable[tuple[int, int]], vocab_size: int, seed: int) -> list[Task]:
    """One task of random ids for each pair of input and output lengths."""
    import numpy as np

    random = np.random.default_rng(seed)
    return [
        Task(index, random.integers(vocab_size, size=inputs).tolist(), outputs)
        for index, (inputs, outputs) in enumerate(lengths)
    ]


def json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, after the words that name its line."""
    # Only a line feed ends a line: a prompt may hold U+2028.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (line := line.removeprefix("\ufeff")).strip():
            continue
        where = f"{path}, line {number}"
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise ValueError(f"{where}: expected one JSON object a line ({problem})") from None
        if not isinstance(entry, dict):
            raise ValueError(f"{where}: expected one JSON object a line")
        yield where, entry


def read_tasks(path: Path, vocab_size: int, encode: Encode, limit: int | None) -> list[Task]:
    tasks: list[Task] = []
    for where, entry in json_lines(path):
        try:
            tasks.append(_task(entry, len(tasks), vocab_size, encode))
            tasks[-1].source = where
        except (ValueError, NotImplementedError) as error:
            raise ValueError(f"{where}: {error}") from None
        if len(tasks) == limit:
            break
    if not tasks:
        raise ValueError(f"{path} holds no requests")
    if limit and len(tasks) < limit:
        raise ValueError(f"{path} holds {len(tasks)} requests, fewer than the {limit} asked for")
    return tasks


def _task(entry: dict[str, Any], index: int, vocab_size: int, encode: Encode) -> Task:
    if entry.get("media_paths"):
        refuse("media_paths")
    if "output_tokens" not in entry:
        raise ValueError('"output_tokens" is missing')
    outputs = _whole(entry["output_tokens"])
    if outputs is None or outputs < 1:
        raise ValueError(
            f'"output_tokens" must be a whole number above 0, not {entry["output_tokens"]!r}'
        )
    ids = entry.get("input_ids") or entry.get("logits")
    if not ids:
        if not (isinstance(entry.get("prompt"), str) and entry["prompt"]):
            raise ValueError('it needs "input_ids", or text in "prompt"')
        ids = encode(entry["prompt"])
    if not isinstance(ids, list):
        raise ValueError('"input_ids" must be a list of token ids')
    if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= vocab_size:
        for token in ids:
            if (whole := _whole(token)) is None or not 0 <= whole < vocab_size:
                raise ValueError(f"{token!r} is not a token id from 0 to {vocab_size - 1}")
        ids = list(map(_whole, ids))
    return Task(entry.get("task_id", index), ids, outputs, _adapter(entry.get("lora_request")))


def _adapter(fields: Any) -> LoRARequest | None:
    if not fields:
        return None
    if not isinstance(fields, dict) or set(fields) != set(_ADAPTER_KEYS):
        raise ValueError(f'"lora_request" must be an object of {", ".join(_ADAPTER_KEYS)}')
    return LoRARequest(**fields)


def _whole(value: Any) -> int | None:
    """Data frames write 128 as 128.0."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    return None


def format_tasks(tasks: Iterable[Task]) -> Iterator[str]:
    for task in tasks:
        entry = {
            "task_id": task.task_id,
            "input_ids": task.input_ids,
            "output_tokens": task.output_tokens,
        }
        if task.adapter:
            entry["lora_request"] = {key: getattr(task.adapter, key) for key in _ADAPTER_KEYS}
        yield json.dumps(entry, separators=(",", ":")) + "\n"
