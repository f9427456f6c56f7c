"""Workloads: trtllm-bench's JSON lines, and random ones."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill._files import read_text
from tokenmill._options.settings import refuse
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


class Entry(NamedTuple):
    """A line of a dataset: a task whose prompt may still be text."""

    task_id: Any
    prompt: str | list[int]
    output_tokens: int
    adapter: LoRARequest | None
    source: str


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


def read_entries(path: Path, limit: int | None) -> list[Entry]:
    """The first `limit` requests of a dataset, or all."""
    entries: list[Entry] = []
    for where, fields in itertools.islice(json_lines(path), limit):
        with _naming(where):
            entries.append(_entry(fields, len(entries), where))
    if not entries:
        raise ValueError(f"{path} holds no requests")
    if limit and len(entries) < limit:
        raise ValueError(f"{path} holds {len(entries)} requests, fewer than the {limit} asked for")
    return entries


def read_prompts(path: Path) -> Iterator[str | list[int]]:
    """For an encoder, which needs nothing else of a request."""
    for where, fields in json_lines(path):
        with _naming(where):
            prompt = _prompt(fields)
        yield prompt


def read_tasks(path: Path, vocab_size: int, encode: Encode, limit: int | None) -> list[Task]:
    tasks = []
    for task_id, prompt, output_tokens, adapter, source in read_entries(path, limit):
        with _naming(source):
            ids = encode(prompt) if isinstance(prompt, str) else prompt
            if (top := max(ids, default=0)) >= vocab_size:
                raise ValueError(f"{top} is not a token id from 0 to {vocab_size - 1}")
        tasks.append(Task(task_id, ids, output_tokens, adapter, source))
    return tasks


@contextlib.contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise ValueError(f"{where}: {error}") from None


def _entry(fields: dict[str, Any], index: int, where: str) -> Entry:
    if fields.get("media_paths"):
        refuse("media_paths")
    if "output_tokens" not in fields:
        raise ValueError('"output_tokens" is missing')
    outputs = _whole(fields["output_tokens"])
    if outputs is None or outputs < 1:
        raise ValueError(
            f'"output_tokens" must be a whole number above 0, not {fields["output_tokens"]!r}'
        )
    adapter = _adapter(fields.get("lora_request"))
    task_id = fields.get("task_id", index)
    if not (task_id is None or isinstance(task_id, str) or _whole(task_id) is not None):
        raise ValueError(f'"task_id" must be a whole number or text, not {task_id!r}')
    return Entry(task_id, _prompt(fields), outputs, adapter, where)


def _prompt(fields: dict[str, Any]) -> str | list[int]:
    ids = fields.get("input_ids") or fields.get("logits")
    if not ids:
        if not (isinstance(text := fields.get("prompt"), str) and text):
            raise ValueError('it needs "input_ids", or text in "prompt"')
        return text
    if not isinstance(ids, list):
        raise ValueError('"input_ids" must be a list of token ids')
    if set(map(type, ids)) == {int} and min(ids) >= 0:
        return ids
    for token in ids:
        if _whole(token) is None or token < 0:
            raise ValueError(f"{token!r} is not a token id")
    return list(map(int, ids))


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
