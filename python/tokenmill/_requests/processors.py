"""Calls the user's logits processors, which may be written for torch or for numpy.

Either kind edits the engine's own float32 buffer. torch is imported only for code that uses it.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

Processor = Callable[..., Any]


def with_its_tensors(processor: Processor) -> Processor:
    """A processor that takes numpy arrays, one or a list, whichever kind `processor` takes."""
    if _is_for_torch(processor):
        import torch

        convert = torch.from_numpy
    else:
        from tokenmill._requests.logits_array import LogitsArray

        convert = LogitsArray.of

    def call(ids: Any, logits: Any, *rest: Any) -> None:
        if isinstance(logits, list):
            returned = processor(ids, list(map(convert, logits)), *rest)
            parts = returned if isinstance(returned, list | tuple) else [returned]
            for part, row in zip(parts, logits, strict=False):
                _check_edited_in_place(part, row)
        else:
            _check_edited_in_place(processor(ids, convert(logits), *rest), logits)

    return call


def _check_edited_in_place(returned: Any, logits: Any) -> None:
    """A processor that returns new logits, as those of transformers do, would be ignored."""
    import numpy as np

    if inspect.iscoroutine(returned):
        returned.close()
        raise TypeError("a logits processor must be a plain function, not an async one")
    if hasattr(returned, "__dlpack__") and not np.may_share_memory(np.asarray(returned), logits):
        raise TypeError("a logits processor must edit the logits in place, not return new ones")


def _is_for_torch(processor: Processor) -> bool:
    """By the annotation of its logits, or else by whether its code names torch and not numpy.

    A processor that this misses still works, on a `LogitsArray`, unless it needs torch's dtype.
    """
    try:
        annotation = str([*inspect.signature(processor).parameters.values()][1].annotation)
    except (IndexError, ValueError):
        annotation = ""
    if "ndarray" in annotation.lower():
        return False
    if "Tensor" in annotation:
        return importlib.util.find_spec("torch") is not None
    names = set(_names_in(processor, set()))
    return "torch" in names and not names & _NUMPY_NAMES


# The module, the ways from an array to a tensor and back, and the methods that a tensor lacks.
_NUMPY_NAMES = {"numpy", "from_numpy", "from_dlpack", "astype", "copy", "fill", "flat"}


def _names_in(function: Any, seen: set[types.CodeType]) -> Iterator[str]:
    """The attributes and packages that it names, and its helpers in the same module do."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    owner = getattr(function, "__self__", function)
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or function.__code__ in seen:
        return
    seen.add(function.__code__)
    names = set(_names_of_code(function.__code__))
    yield from names
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # A variable that has no value yet.
            continue
    for value in values:
        if inspect.ismodule(value):
            yield value.__name__.partition(".")[0]
        elif inspect.isfunction(value) and value.__module__ == function.__module__:
            yield from _names_in(value, seen)
    for name in names:
        if inspect.isfunction(method := inspect.getattr_static(type(owner), name, None)):
            yield from _names_in(types.MethodType(method, owner), seen)


def _names_of_code(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_of_code(inner)
