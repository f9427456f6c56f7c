"""The sizes of a job with several ranks, and its processes outside Ray."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill import _core
from tokenmill._options.llm_args import LlmArgs
from tokenmill._options.settings import to_core

# The ranks import this very package, and never the user's script.
_RANK_PROGRAM = (
    "import sys; sys.path[0] = sys.argv[1]; import tokenmill; tokenmill._core.serve_launched_rank()"
)


def _sizes(arguments: Mapping[str, Any]) -> tuple[int, int, int | None]:
    """Tensor, pipeline and expert. The two sizes for experts share the first, or else make it."""
    tensor = arguments.get("tensor_parallel_size") or 1
    pipeline = arguments.get("pipeline_parallel_size") or 1
    # TensorRT-LLM also spells "unset" as -1.
    experts, widths = (
        None if (size := arguments.get(name)) == -1 else size
        for name in ("moe_expert_parallel_size", "moe_tensor_parallel_size")
    )
    if tensor == 1:
        tensor = (experts or 1) * (widths or 1)
    if widths and (tensor % widths or experts not in (None, tensor // widths)):
        raise ValueError(
            f"moe_tensor_parallel_size ({widths}) times moe_expert_parallel_size ({experts}) "
            f"must be tensor_parallel_size ({tensor})"
        )
    return tensor, pipeline, tensor // widths if widths else experts


def parallel_config(args: LlmArgs) -> dict[str, Any]:
    tensor, _, experts = _sizes(vars(args))
    config = {**to_core(args)["parallel"], "tensor": tensor, "experts": experts}
    if args.orchestrator_type == "ray":
        return config
    command = [sys.executable, "-c", _RANK_PROGRAM, str(Path(__file__).parents[1])]
    return config | {"rank_command": [os.fsencode(word) for word in command]}


def serve_if_launched(arguments: Mapping[str, Any]) -> None:
    """Under mpirun, all processes but the first serve the first one's engine here, and exit."""
    rank, size = (int(os.environ.get(f"OMPI_COMM_WORLD_{name}", 0)) for name in ("RANK", "SIZE"))
    if rank == 0 or arguments.get("orchestrator_type") == "ray":
        return
    tensor, pipeline, _ = _sizes(arguments)
    if size == tensor * pipeline:
        _core.serve_launched_rank()
        raise SystemExit(0)
