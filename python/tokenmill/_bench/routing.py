"""Which experts tokens take: collected from a run, kept in TensorRT-LLM's file, or drawn skewed.

A step's routing is an array of experts' numbers, [layers with experts, tokens, choices].
"""

import base64
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill import LLM, SamplingParams
from tokenmill._files import read_text

Routing = NDArray[np.int32]


def collect(llm: LLM, prompts: list[list[int]], steps: int) -> list[Routing]:
    """Iteration 0 has all the prompts' tokens, and each later one a token of every sequence."""
    params = SamplingParams(
        max_tokens=steps + 1, ignore_eos=True, detokenize=False, return_routed_experts=True
    )
    routes = [output.outputs[0].routed_experts for output in llm.generate(prompts, params)]
    read = np.concatenate([one[:-steps] for one in routes])
    decoded = np.stack([one[-steps:] for one in routes], axis=1)
    return [step.transpose(1, 0, 2).astype(np.int32) for step in (read, *decoded)]


def to_calibration(steps: list[Routing], experts: int) -> str:
    records = [
        {
            "iteration": iteration,
            "metadata": [
                {"layer_idx": index, "num_slots": experts, "token_selected_slots_shape": one.shape}
                for index, one in enumerate(step)
            ],
            "raw_data": base64.b64encode(zlib.compress(step.astype("<i4").tobytes())).decode(),
        }
        for iteration, step in enumerate(steps)
    ]
    return json.dumps({"world_size": 1, "all_ranks_records": [records]}) + "\n"


def read_calibration(path: Path, experts: int) -> dict[int, Routing]:
    """By iteration."""
    text = read_text(path)
    try:
        document = json.loads(text)
        if document["world_size"] != 1:
            raise ValueError(f"its world_size is {document['world_size']}, and only 1 is replayed")
        return {
            int(record["iteration"]): _read_record(record, experts)
            for record in document["all_ranks_records"][0]
        }
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is no routing file for this model: {reason}") from None


def _read_record(record: dict[str, Any], experts: int) -> Routing:
    layers = record["metadata"]
    for layer in layers:
        if layer["num_slots"] != experts:
            raise ValueError(f"it has {layer['num_slots']} experts, and the model {experts}")
    tokens, choices = layers[0]["token_selected_slots_shape"]
    numbers = np.frombuffer(zlib.decompress(base64.b64decode(record["raw_data"])), "<i4")
    return numbers.reshape(len(layers), tokens, choices)


def choose_steps(
    steps: dict[int, Routing], tokens: int, start: int | None, stop: int | None
) -> Routing:
    """The iterations from `start` to `stop`, end to end; by default, all with this many tokens."""
    named = {
        iteration: step
        for iteration, step in sorted(steps.items())
        if (start is None or iteration >= start) and (stop is None or iteration <= stop)
    }
    fitting = [step for step in named.values() if step.shape[1] == tokens]
    if not fitting or (len(fitting) < len(named) and (start, stop) != (None, None)):
        sizes = sorted({step.shape[1] for step in named.values()})
        raise ValueError(
            f"the profiled step has {tokens} tokens, and the iterations to replay have "
            f"{', '.join(map(str, sizes)) or 'none'}: change --batch-size, --context or the "
            "iterations"
        )
    return np.concatenate(fitting, axis=1)


def draw_zipf(exponent: float, tokens: int, experts: int, choices: int) -> Routing:
    """One layer's, in which the kth most popular expert has a weight of 1 / k ** exponent."""
    random = np.random.default_rng(0)
    log_weights = -exponent * np.log(1 + random.permutation(experts))
    # The largest of these sums are a weighted draw without replacement.
    keys = log_weights + random.gumbel(size=(1, tokens, experts))
    return np.argsort(-keys)[..., :choices].astype(np.int32)
