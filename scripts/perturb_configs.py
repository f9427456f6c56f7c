"""Finds config keys that tokenmill neither follows nor refuses.

    python scripts/perturb_configs.py [PATTERN...]

It takes the tests' tiny configs whose names match, such as 'gpt*', or all of them. It changes each
field of the config's class in transformers in turn, and leaves out each key that the config states.
Then tokenmill must give transformers' logits, or refuse the checkpoint. Run it in the tests'
environment; a config takes a few seconds. A tie between two experts can raise a false alarm.
"""

import argparse
import copy
import dataclasses
import fnmatch
import inspect
import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "python"))

from catalogue import CATALOGUE
from checkpoints import make_tensors, model_class, write_checkpoint
from families import FAMILIES, VARIANTS, without
from reference import open_llm, random_prompts
from tiny import exactly
from tokenmill.errors import CheckpointError

Config = dict[str, Any]

[PROMPT] = random_prompts(40)
BOUND = 1e-3  # of an error in the logits, over their deviation
MOST_PARAMETERS = 4e6  # A size that is left out makes a model too large to try.
# Training, tokens and towers; and the sizes that every config has, which the loader checks.
UNTRIED = re.compile(
    r".*(dropout|pdrop|layerdrop|init|_loss|token_i|summary_|use_cache|output_router|_config).*"
    r"|model_type|architectures|vocab_size|hidden_size|n_embd|intermediate_size"
    r"|num_hidden_layers|n_layer|num_layers|max_position_embeddings|n_positions"
)
# transformers overlooks what these leave to act; see docs/models.md.
DEPARTURES = {("cohere2_vision", "without logit_scale"), ("dbrx", "without rope_theta")}
LINEAR = {"rope_type": "linear", "factor": 3.0}
ROPES: list[Config] = [{"rope_theta": 40.0}, {"partial_rotary_factor": 0.5}]


def other_values(key: str, value: Any, annotation: str, source: str) -> list[Any]:
    """`source` is the code of the model, which names the strings that it knows."""
    values: list[Any] = [None] if value is not None and "None" in annotation else []
    if isinstance(value, bool) or (value is None and "bool" in annotation):
        return [not value, *values]
    if isinstance(value, float) or (value is None and "float" in annotation):
        return [0.05 if "eps" in key else 1.7 * (value or 0.4), *values]
    if isinstance(value, int) or (value is None and "int" in annotation):
        return [8 if value is None or value > len(PROMPT) else 2 * value or 1, *values]
    if isinstance(value, list | tuple):
        return [[*value[1:], *value[:1]]]
    if re.search(r"act(_|$|ivation)|afn", key):
        return ["silu" if value == "relu" else "relu"]
    compared = re.findall(rf"\b{key} (?:[=!]=|(?:not )?in) (.*)", source)
    return sorted(set(re.findall(r"[\"']([\w-]+)[\"']", annotation + "".join(compared))) - {value})


def changes_of(stated: Config, loaded: Any, source: str) -> Iterator[tuple[str, Config]]:
    """What to call each change, and the keys after it."""
    base = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    fields = {it.name: str(it.type) for it in dataclasses.fields(loaded) if it.name not in base}
    if fields.pop("rope_parameters", None):
        # Given both spellings, transformers forgets the base that `rope_parameters` states.
        nested = stated.get("rope_parameters")
        scaled = {"rope_parameters": nested | LINEAR} if nested else {"rope_scaling": LINEAR}
        yield from ((json.dumps(rope), stated | rope) for rope in [*ROPES, scaled])
    for key, annotation in fields.items():
        if UNTRIED.fullmatch(key):
            continue
        names = [key, *(alias for alias, own in loaded.attribute_map.items() if own == key)]
        for value in other_values(key, vars(loaded).get(key), annotation, source):
            for name in names:
                yield f"{name}={json.dumps(value)}", without(stated, *names) | {name: value}
    for key in stated:
        if not UNTRIED.fullmatch(key):
            yield f"without {key}", without(stated, key)


class Trial:
    """One config's changes. Those that keep the tensors' shapes share their values."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.weights: dict[str, tuple[Path, dict[str, torch.Tensor]]] = {}  # by their shapes

    def reference(self, config: Config) -> tuple[Path, torch.Tensor]:
        """A checkpoint and transformers' logits. It raises whatever transformers does."""
        loader = model_class(config["model_type"])
        loaded = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        with torch.device("meta"):
            outline = loader.from_config(loaded)
        if outline.num_parameters() > MOST_PARAMETERS:
            raise MemoryError
        shapes = str([(name, it.shape) for name, it in outline.named_parameters()])
        if shapes in self.weights:
            folder, state = self.weights[shapes]
            (folder / "config.json").write_text(json.dumps(config))
            with transformers.initialization.no_init_weights():
                model = loader.from_config(loaded).eval()
            model.load_state_dict(state)
        else:
            tensors = make_tensors(config)
            # Small embeddings let a wrong default for a norm's epsilon show.
            for name in filter(re.compile(r"embed|wte|wpe").search, tensors):
                tensors[name] /= 16
            folder = write_checkpoint(self.folder / str(len(self.weights)), config, tensors)
            model = loader.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
            self.weights[shapes] = folder, model.state_dict()
        logits = model(torch.tensor([PROMPT]), use_cache=False).logits[0]
        if not logits.isfinite().all():
            raise FloatingPointError
        return folder, logits


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual - expected).abs().max() / expected.std()).item()


def verdict_on(folder: Path, expected: torch.Tensor) -> str:
    try:
        with open_llm(folder, max_seq_len=64, max_batch_size=1) as llm:
            output = llm.generate(PROMPT, exactly(1, return_context_logits=True), use_tqdm=False)
    except (CheckpointError, ValueError):
        return "refused"
    error = error_of(torch.tensor(output.context_logits), expected)
    return "followed" if error < BOUND else f"WRONG by {error:.2g}"


def verdicts_on(config: Config, trial: Trial) -> Iterator[tuple[str, str]]:
    folder, unchanged = trial.reference(config)
    if (verdict := verdict_on(folder, unchanged)) != "followed":
        yield "as it is", f"WRONG: {verdict}"
        return
    loaded = transformers.AutoConfig.for_model(**copy.deepcopy(config)).get_text_config()
    code = Path(inspect.getfile(type(loaded))).parent.glob("*.py")
    source = "".join(path.read_text() for path in code)
    for label, keys in changes_of(config.get("text_config", config), loaded, source):
        try:
            changed = config | {"text_config": keys} if "text_config" in config else keys
            folder, expected = trial.reference(changed)
        except Exception as error:
            yield f"{label} ({type(error).__name__})", "not run by transformers"
            continue
        if label.startswith("without") or error_of(unchanged, expected) >= BOUND:
            yield label, verdict_on(folder, expected)
        else:
            yield label, "without effect"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("-v", "--verbose", action="store_true", help="list all but the followed")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)

    counts: Counter[str] = Counter()
    for name, config in [*(FAMILIES | VARIANTS).items(), *CATALOGUE.items()]:
        if not any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
            continue
        with tempfile.TemporaryDirectory() as folder:
            for label, verdict in verdicts_on(config, Trial(Path(folder))):
                is_wrong = verdict.startswith("WRONG") and (name, label) not in DEPARTURES
                counts["wrong" if is_wrong else verdict] += 1
                if is_wrong or (arguments.verbose and verdict != "followed"):
                    print(f"{name}, {label}: {verdict}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(counts["wrong"] > 0 or not counts)


if __name__ == "__main__":
    sys.exit(main())
