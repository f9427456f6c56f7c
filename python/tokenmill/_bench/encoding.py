"""An encoder's workload and its figures."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from tokenmill import LLM
from tokenmill._bench.dataset import read_prompts
from tokenmill._bench.report import Report, figure, percentiles, table
from tokenmill._text.tokenizer import Tokenizer

_SAMPLED_WORDS = 8192


def random_texts(tokenizer: Tokenizer, lengths: Sequence[int], seed: int) -> list[str]:
    """Of words that are one token each. A length counts the special tokens too."""
    random = np.random.default_rng(seed)
    tokens = random.permutation(tokenizer.vocab_size)[:_SAMPLED_WORDS].tolist()
    spelt = [word for token in tokens if (word := tokenizer.decode([token]).strip()).isalpha()]
    # Twice, since some tokenizers read a text's first word differently.
    twice = tokenizer._encode_all([f"{word} {word}" for word in spelt], add_special_tokens=False)
    if not (words := [word for word, ids in zip(spelt, twice, strict=True) if len(ids) == 2]):
        raise ValueError("the tokenizer has no whole words to make texts of: give --dataset")
    added = len(tokenizer.encode(""))
    picks = (random.integers(len(words), size=max(length - added, 1)) for length in lengths)
    return [" ".join(words[index] for index in picked.tolist()) for picked in picks]


def random_inputs(llm: LLM, lengths: Sequence[int], seed: int) -> list[Any]:
    """Texts, or token ids if there is no tokenizer."""
    if llm.tokenizer is not None:
        return list(random_texts(llm.tokenizer, lengths, seed))
    random, size = np.random.default_rng(seed), llm.info["vocab_size"]
    return [random.integers(size, size=length).tolist() for length in lengths]


def mixed_lengths(count: int, least: int, most: int, seed: int) -> list[int]:
    return list(np.random.default_rng(seed).integers(least, most + 1, count).tolist())


def dataset_inputs(path: Path, count: int) -> list[Any]:
    """A `count` of 0 is all of them."""
    if not (inputs := list(itertools.islice(read_prompts(path), count or None))):
        raise ValueError(f"{path} holds no requests")
    if len(inputs) < count:
        raise ValueError(f"{path} holds {len(inputs)} requests, fewer than the {count} asked for")
    return inputs


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(llm: LLM, inputs: list[Any], queries: list[Any], rounds: int) -> Report:
    """All the inputs in one call, `rounds` times, and then the queries one at a time."""
    salts = map(str, itertools.count())  # No call reuses another's prefixes.

    def encode(given: Any) -> Any:
        return llm.encode(given, use_tqdm=False, truncate_prompt_tokens=-1, cache_salt=next(salts))

    outputs: list[Any] = []

    def encode_all() -> None:
        outputs[:] = encode(inputs)

    encode(inputs[:32])
    seconds = median(seconds_of(encode_all) for _ in range(rounds))
    lengths = [len(output.prompt_token_ids) for output in outputs]
    query_lengths = [len(encode(query).prompt_token_ids) for query in queries[:8]]
    latencies = [1000 * seconds_of(lambda: encode(query)) for query in queries]  # noqa: B023
    return {
        "request_info": {
            "num_requests": len(inputs),
            "avg_input_length": fmean(lengths),
            "text_in": isinstance(inputs[0], str),
            "rounds": rounds,
        },
        "dataset": {"isl_stats": percentiles(lengths)},
        "performance": {
            "total_latency_ms": 1000 * seconds,
            "request_throughput_req_s": len(inputs) / seconds,
            "system_total_throughput_tok_s": sum(lengths) / seconds,
        },
        "query": {
            "length": max(query_lengths, default=None),
            "latency_percentiles_ms": percentiles(latencies),
        },
    }


def format_encoding(report: Report) -> str:
    engine, requests, speed = report["engine"], report["request_info"], report["performance"]
    traits = [
        engine["dtype"],
        engine["quantization"],
        engine["random_weights"] and "random weights",
    ]
    rows = [
        ("Sequences/s", figure(speed["request_throughput_req_s"])),
        ("Tokens/s", figure(speed["system_total_throughput_tok_s"], 0)),
        ("Total time, s", figure(speed["total_latency_ms"] / 1000, 2)),
    ]
    if spread := report["query"]["latency_percentiles_ms"]:
        name = f"One query of {report['query']['length']} tokens"
        rows += [(f"{name}, {rank}, ms", figure(spread[rank], 2)) for rank in ("p50", "p99")]
    return (
        f"{engine['model']} ({', '.join(filter(None, traits))}) on {engine['device_name']}\n"
        f"{requests['num_requests']:,} inputs of {requests['avg_input_length']:,.0f} tokens on "
        f"average, given as {'text' if requests['text_in'] else 'token ids'}\n\n{table(rows)}"
    )
