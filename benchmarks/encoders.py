"""tokenmill against sentence-transformers at its best settings: the same weights, text in.

    python benchmarks/encoders.py gpu     # BERT-base and XLM-R-large shapes, in 16 bits
    python benchmarks/encoders.py query   # one query of 16 tokens, BERT-base, in 16 bits
    python benchmarks/encoders.py cpu     # all-MiniLM-L6-v2, in FP32

It needs sentence-transformers. The shapes get random weights and a made-up vocabulary, so only
`cpu` downloads anything. sentence-transformers tries each batch size with each back end that is
installed (FlashAttention 2; ONNX Runtime and OpenVINO, through optimum), and its fastest counts.
"""

import argparse
import importlib.util
import json
import os
import statistics
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from tokenmill import LLM
from tokenmill._bench.encoding import mixed_lengths, random_texts, seconds_of
from tokenmill._bench.presets import ENCODERS
from tokenmill._bench.report import table
from tokenmill._files import find_model

COMPARISONS = {
    "gpu": {"models": [*ENCODERS], "device": "cuda", "dtype": "float16", "count": 4096},
    "query": {"models": ["bert-base"], "device": "cuda", "dtype": "float16", "count": 200},
    "cpu": {
        "models": ["sentence-transformers/all-MiniLM-L6-v2"],
        "device": "cpu",
        "dtype": "float32",
        "count": 256,
    },
}
BATCH_SIZES = {"cuda": [32, 64, 128, 256, 512], "cpu": [1, 2, 4, 8, 16, 32]}
QUERY_LENGTH = 16
VOCABULARY = 30_000  # made-up words; the embedding table keeps its own size
COMPARED = 512  # texts whose embeddings are compared, which also warms up


def write_shape(name: str, folder: Path, options: argparse.Namespace) -> Path:
    """With mean pooling, which both libraries give a bare encoder."""
    config = ENCODERS[name]
    random = np.random.default_rng(0)
    letters = random.choice(list(string.ascii_lowercase), (VOCABULARY, 8))
    spelt = zip(
        letters.view("U8").ravel().tolist(), random.integers(4, 9, len(letters)), strict=True
    )
    words = list(dict.fromkeys(word[:length] for word, length in spelt))[:-5]
    if config["model_type"] == "bert":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
        tokenizer = transformers.BertTokenizer({token: at for at, token in enumerate(tokens)})
    else:
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *(f"▁{word}" for word in words)]
        tokenizer = transformers.XLMRobertaTokenizer([(token, -1.0) for token in tokens])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(options.device):
        shape = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModel.from_config(shape, dtype=getattr(torch, options.dtype))
    model.save_pretrained(folder)
    return folder


def peers(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, SentenceTransformer]]:
    dtype = {"dtype": getattr(torch, options.dtype)}
    ways: dict[str, dict[str, Any]] = {"SDPA": {"model_kwargs": dtype}}
    if options.device == "cuda" and importlib.util.find_spec("flash_attn"):
        flash = dtype | {"attn_implementation": "flash_attention_2"}
        ways["FlashAttention 2"] = {"model_kwargs": flash}
    if options.device == "cpu" and importlib.util.find_spec("optimum"):
        runtimes = {"onnx": "onnxruntime", "openvino": "openvino"}
        ways |= {it: {"backend": it} for it in runtimes if importlib.util.find_spec(runtimes[it])}
    if options.compile:
        ways["torch.compile"] = ways["SDPA"]
    for name, arguments in ways.items():
        model = SentenceTransformer(str(folder), device=options.device, **arguments)
        model.max_seq_length = options.max_length
        if name == "torch.compile":
            model.compile(dynamic=True)
        yield name, model


def best_peer(folder: Path, texts: list[str], options: argparse.Namespace) -> tuple[str, Any]:
    """Its name, and a function that embeds texts with it."""
    is_query = options.comparison == "query"
    trials = []
    for name, model in peers(folder, options):
        for size in [1] if is_query else options.batch_sizes or BATCH_SIZES[options.device]:

            def embed(given: list[str], model: Any = model, size: int = size) -> Any:
                return model.encode(given, batch_size=size, show_progress_bar=False)

            embed(texts[: 2 * size])
            # On all the texts, since it sorts them, and fewer would need more padding.
            seconds = seconds_of(lambda: embed(texts))
            trials.append((seconds, f"{name}, batches of {size}", embed))
            print(f"  {trials[-1][1]}: {len(texts) / seconds:,.1f} sequences/s", flush=True)
    _, name, best = min(trials, key=lambda trial: trial[0])
    return name, best


def compare(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    is_query = options.comparison == "query"
    arguments = {"device": options.device, "dtype": options.dtype, "cpu_threads": options.threads}
    with LLM(folder, encode_only=True, max_seq_len=options.max_length, **arguments) as llm:
        most = QUERY_LENGTH if is_query else options.max_length
        texts = random_texts(llm.tokenizer, mixed_lengths(options.count, 16, most, 0), 0)
        print(f"{name}: {len(texts):,} texts, {options.dtype}, on {llm.info['device_name']}")
        settings, theirs = best_peer(folder, texts, options)

        def ours(given: list[str]) -> Any:
            return llm.encode(given, return_raw_logits=True, use_tqdm=False)

        a, b = (np.asarray(embed(texts[:COMPARED]), np.float64) for embed in (ours, theirs))
        cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        calls = [[text] for text in texts] if is_query else [texts]
        times: dict[Any, list[float]] = {ours: [], theirs: []}
        for _ in range(options.rounds):  # In turns, so that a drift of the machine hits both.
            for embed, seconds in times.items():
                seconds += [seconds_of(lambda: embed(call)) for call in calls]  # noqa: B023
    own, other = (statistics.median(seconds) for seconds in times.values())
    return {
        "model": name,
        "unit": "ms" if is_query else "sequences/s",
        "tokenmill": 1000 * own if is_query else len(texts) / own,
        "sentence_transformers": 1000 * other if is_query else len(texts) / other,
        "speed_up": other / own,
        "least_cosine": cosines.min(),
        "peer_settings": settings,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("--models", nargs="+", help=f"Folders, Hub ids or {', '.join(ENCODERS)}")
    parser.add_argument("--device", choices=BATCH_SIZES)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--count", type=int, help="Texts")
    parser.add_argument("--max-length", type=int, default=512, help="Lengths go from 16 to this")
    parser.add_argument("--batch-sizes", type=int, nargs="+", help="For the peer to try")
    parser.add_argument("--rounds", type=int, default=3, help="The median counts")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--compile", action="store_true", help="Also try torch.compile")
    parser.add_argument("--json", type=Path, help="Write the figures here")
    options = parser.parse_args()
    for key, value in COMPARISONS[options.comparison].items():
        setattr(options, key, getattr(options, key) or value)
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()

    results = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            if name in ENCODERS:
                folder = write_shape(name, Path(temporary), options)
            else:
                folder = find_model(name, None, weights=True)
            results.append(compare(name, folder, options))
    rows = [[results[0]["unit"], "tokenmill", "sentence-transformers", "Speed-up", "Least cosine"]]
    for one in results:
        figures = [f"{one[key]:,.2f}" for key in ("tokenmill", "sentence_transformers", "speed_up")]
        rows.append([one["model"], *figures, f"{one['least_cosine']:.6f}"])
    print(f"\n{table(rows)}")
    for one in results:
        print(f"sentence-transformers ran {one['model']} with {one['peer_settings']}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
