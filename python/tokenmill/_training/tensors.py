"""A trainer's tensors, in the forms that the core takes."""

import json
import mmap
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tokenmill._files import weight_files

# A tensor is anything with __dlpack__, or (dtype as safetensors spells it, shape, buffer).
Named = tuple[str, Any]

_NOT_IN_NUMPY = {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}  # ml_dtypes adds them
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def as_named(pair: Any) -> Named:
    import numpy as np

    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError(f"weights must hold (name, tensor) pairs, not {reprlib.repr(pair)}")
    name, tensor = pair
    if isinstance(tensor, str | bytes):
        raise ValueError(
            f"{reprlib.repr(name)} is not a tensor: pickled CUDA IPC handles are not taken, "
            "because unpickling runs code. Give the tensors themselves"
        )
    if isinstance(tensor, np.ndarray | np.generic):
        array = np.asarray(tensor, np.float32 if tensor.dtype.name == "float64" else None, "C")
        if dtype := _NOT_IN_NUMPY.get(array.dtype.name):
            return name, (dtype, array.shape, array.reshape(-1).view(np.uint8))
        return name, array
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"{name} must be a torch or numpy tensor, not a {type(tensor).__name__}")
    return name, tensor.float() if str(tensor.dtype) == "torch.float64" else tensor


def stored_at(path: Path) -> list[Named]:
    """Those of a safetensors file, or of a checkpoint's folder. They map the files."""
    files = [path / name for name in weight_files(path)] if path.is_dir() else [path]
    if not files or not all(file.is_file() for file in files):
        raise ValueError(f"{path} is neither a safetensors file nor a folder with all its shards")
    tensors = []
    for file in files:
        with file.open("rb") as opened:
            tensors += stored_in(opened, str(file))
    return tensors


def stored_in(file: BinaryIO, called: str) -> list[Named]:
    try:
        return list(_entries(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError(f"{called} is not in the safetensors format, or is cut short") from None


def _entries(content: memoryview) -> Iterator[Named]:
    """The safetensors library would copy every tensor, and gives numpy no BF16."""
    length = int.from_bytes(content[:8], "little")
    if length > min(len(content) - 8, _MAX_HEADER_BYTES):
        raise ValueError
    header, data = json.loads(bytes(content[8 : 8 + length])), content[8 + length :]
    header.pop("__metadata__", None)
    for name, entry in header.items():
        (begin, end), shape = entry["data_offsets"], entry["shape"]
        if not (0 <= begin <= end <= len(data) and all(0 <= size < 2**62 for size in shape)):
            raise ValueError
        yield name, (str(entry["dtype"]), tuple(map(int, shape)), data[begin:end])
