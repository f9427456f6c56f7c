"""A `tokenmill serve` process on random weights and a generated tokenizer, for the benchmarks."""

import contextlib
import json
import random
import re
import string
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TOKENMILL = [sys.executable, "-m", "tokenmill"]
_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
_SPACE, _NEWLINE = "\u0120", "\u010a"  # as a byte-level vocabulary writes them
# One narrow layer, so that a CPU keeps a server busy.
NARROW = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


def change_config(folder: Path, **changes: Any) -> None:
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def write_tokenizer(folder: Path) -> int:
    """Byte-level BPE of the model's size: mostly word pieces, some numbers and punctuation."""
    config = json.loads((folder / "config.json").read_text())
    size, end = config["vocab_size"], config["eos_token_id"]
    draw = random.Random(0)
    names = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    merges = []
    while len(names) < size - 1:
        kind = draw.random()
        if kind < 0.85:
            word = draw.choice(["", _SPACE, _SPACE]) + draw.choice(string.ascii_letters)
            word += "".join(draw.choices("eeettaaooiinnsshrrdlcumwfgypb", k=draw.randint(1, 11)))
        elif kind < 0.9:
            word = str(draw.randrange(1000))
        else:
            word = "".join(
                draw.choices('""",,::{}[]().;=-_' + _SPACE + _NEWLINE, k=draw.randint(2, 4))
            )
        for length in range(2, len(word) + 1):
            if word[:length] not in names and len(names) < size - 1:
                names[word[:length]] = None
                merges.append((word[: length - 1], word[length - 1]))
    ordered = list(names)
    ordered.insert(end, "<|end|>")
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(ordered)}, merges))
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return int(size)


def _echoed(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if " route=" not in line:  # A line for each request would bury the results.
            sys.stderr.write(line)
        yield line


@contextlib.contextmanager
def serving(folder: Path, *flags: str) -> Iterator[str]:
    """Gives the server's address, and checks that it drains, passes its audit and exits."""
    command = [*TOKENMILL, "serve", str(folder), "--load-format", "dummy", "--log-level", "info"]
    command += ["--host", "127.0.0.1", "--port", "0", *flags]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    with process, ThreadPoolExecutor(1) as reader:
        log = _echoed(process.stderr)
        try:
            found = (re.search(r"serving .* at (http://\S+)/v1", line) for line in log)
            ready = next(filter(None, found), None)
            rest = reader.submit("".join, log)
            if ready:
                yield ready[1]
        finally:
            process.terminate()
    if process.returncode:
        sys.exit(f"the server ended with status {process.returncode}")
    if "clean audit" not in rest.result():
        sys.exit("the server reported no audit")
