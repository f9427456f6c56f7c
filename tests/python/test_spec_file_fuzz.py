"""Random spec files, made from the tables of options, are refused or give finite logits."""

import json
import random

import numpy as np
import pytest

from conftest import open_tiny
from families import FAMILIES
from tiny import exactly
from tokenmill import _core
from tokenmill.errors import CheckpointError

ROUNDS = 60
BASES = ["llama", "gpt2", "qwen2_moe", "deepseek_v3", "nemotron_3", "qwen3_next"]
WILD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    0.5,
    2**31,
    1e300,
    "",
    "x",
    "a|",
    "$",
    "$hidden_size",
    "((",
    [],
    {},
]
WILD += [[1], {"name": 1}, "layer", "$model_type[0]", "1 / layer", "-" * 400 + "1", float("nan")]
ROWS = _core.spec_file_options()


def plausible(draw, name, kind):
    if name == "where":
        return draw.choice([[0], [-1], "layer % 2 == 1", "layer > 0"])
    if name == "activation":
        return draw.choice(["gelu", "relu2", "silu"])
    if kind.startswith("one of "):
        return draw.choice(kind.removeprefix("one of ").split(", "))
    options = {
        "true or false": [True, False],
        "a whole number": [1, 2, 3, 4, 8, None],
        "a multiple": [8, 12, 16, 24, 64, None],
        "a number": [0.5, 1, 2, None],
        "a name": ["x", "y", None],
        "a list of numbers": [[], [0.5] * 4, [0.1] * 6],
    }
    return draw.choice(next((it for start, it in options.items() if kind.startswith(start)), WILD))


def mapping(draw, tables, ops):
    rows = [row for row in ROWS if row[0] in tables and (row[0] != "Layer" or row[1] in ops)]
    made = {}
    for _, name, kind, _, inner in draw.choices(rows, k=draw.randint(1, 3)):
        if draw.random() < 0.05:
            made[name] = draw.choice(WILD)
        elif inner and (draw.random() < 0.8 or "null" not in kind):
            made[name] = mapping(draw, inner, ops)
            if inner == ["Norm"] and name != "norms":
                made[name].setdefault("name", "norm")
        else:
            made[name] = draw.choice([None, True]) if inner else plausible(draw, name, kind)
    return made


def unread_keys(folder, spec):
    try:
        _core.check_model({"model": str(folder), "model_spec": json.dumps(spec)})
    except CheckpointError as error:
        return str(error).split("config.json: ")[1].split(". ")[0].split(", ")
    return []


def has_op(folder, spec, op):
    try:
        _core.check_model(
            {"model": str(folder), "model_spec": json.dumps(spec | {"layers": {op: {}}})}
        )
    except CheckpointError:
        return False
    return True


def fuzz(folder, device, config, draw, rounds):
    """Returns how many specs ran."""
    (folder / "config.json").write_text(json.dumps(config))
    plain = {"version": 1, "base": config["model_type"]}
    plain["ignore_keys"] = unread_keys(folder, plain)
    ops = [row[1] for row in ROWS if row[0] == "Layer" and has_op(folder, plain, row[1])]
    ran = 0
    for _ in range(rounds):
        if draw.random() < 0.3:
            spec = plain | mapping(draw, ["File"], ops)
        else:
            spec = plain | {"layers": mapping(draw, ["Rule", "Layer"], ops)}
        print(json.dumps(spec), flush=True)  # the last line before a crash
        sizes = {"max_batch_size": 2, "max_num_tokens": 4, "kv_cache_config": {"max_tokens": 64}}
        try:
            llm = open_tiny(folder, device, model_spec=spec, max_seq_len=8, **sizes)
        except (CheckpointError, ValueError):
            continue
        with llm:
            output = llm.generate(
                [0] * 5, exactly(2, return_generation_logits=True), use_tqdm=False
            )
        assert np.isfinite(output.outputs[0].generation_logits).all()
        ran += 1
    return ran


@pytest.mark.parametrize("base", BASES)
def test_a_random_spec_is_refused_or_runs(tmp_path, device, base):
    ran = fuzz(tmp_path, device, FAMILIES[base], random.Random(base), ROUNDS)
    assert ROUNDS / 10 < ran < ROUNDS
