"""Each replica's share of the machine."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill import _core
from tokenmill._launch.parallel import _sizes


class Share(NamedTuple):
    arguments: dict[str, Any]  # of its LLM
    environment: dict[str, str]  # beside this process's


def divide(arguments: Mapping[str, Any], count: int) -> list[Share]:
    shares = _divide_devices(arguments, count)
    if (seed := arguments.get("seed")) is None:
        return shares
    # Replicas with one seed would answer equal prompts alike.
    return [
        share._replace(arguments=share.arguments | {"seed": seed * count + number})
        for number, share in enumerate(shares)
    ]


def _divide_devices(arguments: Mapping[str, Any], count: int) -> list[Share]:
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise ValueError(
            "--data-parallel-size starts its own processes, and cannot run under mpirun: "
            "start a server for each group of machines"
        )
    tensor, pipeline, _ = _sizes(arguments)
    ranks = tensor * pipeline
    gpus = [] if arguments.get("device") == "cpu" else _visible_gpus()
    each = min(ranks, arguments.get("gpus_per_node") or ranks)
    if len(gpus) >= count * each:
        groups = [",".join(gpus[at * each : (at + 1) * each]) for at in range(count)]
        return [Share(dict(arguments), {"CUDA_VISIBLE_DEVICES": group}) for group in groups]
    if (
        arguments.get("orchestrator_type") == "ray"
        and os.environ.get("RAY_ADDRESS", "local") != "local"
    ):
        return [Share(dict(arguments), {})] * count  # The cluster places the ranks.
    if gpus:
        raise ValueError(
            f"--data-parallel-size {count} needs {count * each} GPUs, {each} for each replica, "
            f"and this process sees {len(gpus)}"
        )
    threads = arguments.get("cpu_threads") or max(_core.cpu_cores() // (count * ranks), 1)
    return [Share({**arguments, "cpu_threads": threads}, {})] * count


def _visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES spells them, which CUDA reads up to its first wrong entry."""
    count, listed = len(_core.gpu_ids()), os.environ.get("CUDA_VISIBLE_DEVICES")
    return list(map(str, range(count))) if listed is None else listed.split(",")[:count]
