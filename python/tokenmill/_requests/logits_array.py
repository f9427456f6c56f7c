"""The logits that a processor gets when nothing says whether it was written for torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np


class _Size(int):
    """An array's `size` is a number, and a tensor's is a method."""

    shape: tuple[int, ...]

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


def _as_tensors(value: Any) -> Any:
    """They share the arrays' memory."""
    import torch

    if isinstance(value, list | tuple):
        return type(value)(map(_as_tensors, value))
    return torch.from_numpy(value) if isinstance(value, LogitsArray) else value


def _of_either(name: str) -> Callable[..., Any]:
    """A method that both libraries have. Only torch's takes `dim`, or a shape to view."""

    def method(self: LogitsArray, *args: Any, **kwargs: Any) -> Any:
        is_shape = name == "view" and bool(args) and isinstance(args[0], int)
        if is_shape or "dim" in kwargs or "keepdim" in kwargs:
            return getattr(_as_tensors(self), name)(*args, **kwargs)
        return getattr(np.ndarray, name)(self, *args, **kwargs)

    return method


class LogitsArray(np.ndarray[Any, Any]):
    """A numpy array that also takes torch's methods, functions and operands."""

    __array_priority__ = 2000  # Above a tensor's, so that `logits += tensor` is done in place.

    @classmethod
    def of(cls, logits: Any) -> Any:
        return logits.view(cls)

    @property
    def size(self) -> _Size:
        size = _Size(super().size)
        size.shape = self.shape
        return size

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or importlib.util.find_spec("torch") is None:
            raise AttributeError(f"the logits are a numpy array, which has no {name!r}")
        return getattr(_as_tensors(self), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = {name: _as_tensors(value) for name, value in (kwargs or {}).items()}
        return function(*_as_tensors(args), **named)

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        """A reduction gives a scalar, as a plain array's does."""
        return array.view(LogitsArray) if array.ndim else array[()]


for _name in (
    *("all", "any", "argmax", "argmin", "argsort", "cumsum", "max", "mean", "min", "prod"),
    *("sort", "squeeze", "std", "sum", "var", "view"),
):
    setattr(LogitsArray, _name, _of_either(_name))
