"""Dataclasses of settings that check themselves against their annotations.

Every field works, has no effect (`no_effect`) or is not built (`not_built`).
"""

from __future__ import annotations

import dataclasses
import difflib
import enum
import functools
import math
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeVar

from tokenmill import _log

INT32_MAX = 2**31 - 1
_INTEGERS = (int, numbers.Integral)  # The first is quick to test, and the second covers numpy.
_REALS = (float, numbers.Real)
SettingsT = TypeVar("SettingsT", bound="Settings")


def within(default: Any, low: float, high: float = INT32_MAX, *, above: bool = False) -> Any:
    """A number, or a list of them, in [low, high]; with `above`, in (low, high]."""
    return dataclasses.field(default=default, metadata={"range": (low, high, above)})


def no_effect(default: Any) -> Any:
    """A field that only tunes TensorRT-LLM's internals."""
    return dataclasses.field(default=default, metadata={"no_effect": True})


def not_built(default: Any, *also: Any) -> Any:
    """A field whose only accepted values are those that leave the feature off."""
    return dataclasses.field(default=default, metadata={"not_built": (default, *also)})


def refuse(feature: str) -> typing.NoReturn:
    raise NotImplementedError(f"{feature} is not built in tokenmill")


class NotBuilt:
    """A class that can be imported, as in TensorRT-LLM, and that raises when it is used."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse(type(self).__name__)


class Settings:
    """The base of the dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        """Checks and normalises every field. Fields can be assigned, so it runs again on use."""
        values = vars(self)
        kind: type = type(self)
        fields, defaults = _fields(kind), _defaults(kind)
        for name in [name for name in values if values[name] is not defaults.get(name, _MISMATCH)]:
            if name not in fields:
                raise _unknown(kind, name)
            values[name] = _checked(f"{_prefix(kind)}{name}", values[name], *fields[name])
        self._check_together()

    def _check_together(self) -> None:
        """Rules that span fields."""

    @classmethod
    def _from_mapping(cls: type[SettingsT], values: Mapping[str, Any]) -> SettingsT:
        for name in values:
            if name not in cls.__dataclass_fields__:
                raise _unknown(cls, name)
        return cls(**values)


@functools.cache
def _fields(cls: type) -> dict[str, tuple[dataclasses.Field[Any], Any]]:
    annotations = typing.get_type_hints(cls)
    return {field.name: (field, annotations[field.name]) for field in dataclasses.fields(cls)}


@functools.cache
def _defaults(cls: type) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(cls)}


def _prefix(cls: type) -> str:
    return f"{cls.__name__}." if cls.__name__.endswith("Config") else ""


def _unknown(cls: type, name: object) -> ValueError:
    close = difflib.get_close_matches(str(name), _fields(cls), n=1)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    return ValueError(f"{cls.__name__} has no setting {name!r}{hint}")


@functools.cache
def say_no_effect(name: str) -> None:
    _log.info(f"{name} only tunes TensorRT-LLM's internals and has no effect")


def _checked(name: str, value: Any, field: dataclasses.Field[Any], annotation: Any) -> Any:
    if "not_built" in field.metadata:
        if not any(value is off or value == off for off in field.metadata["not_built"]):
            refuse(f"{name}={reprlib.repr(value)}")
        return value
    converted = _converter(annotation)(value)
    if converted is _MISMATCH:
        raise ValueError(f"{name} must be {_describe(annotation)}, not {reprlib.repr(value)}")
    if "no_effect" in field.metadata and converted != field.default:
        say_no_effect(name)
    if "range" in field.metadata and converted is not None:
        low, high, above = field.metadata["range"]
        for number in converted if isinstance(converted, list) else [converted]:
            if number < low or (above and number == low):
                bound = "above" if above else "at least"
                raise ValueError(f"{name} must be {bound} {low}, not {number}")
            if number > high:
                raise ValueError(f"{name} must be at most {high}, not {number}")
    return converted


_MISMATCH: Any = object()


@functools.cache
def _converter(annotation: Any) -> Callable[[Any], Any]:
    """A function that gives a value as the annotated type, or `_MISMATCH`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return lambda value: value
    if origin in (types.UnionType, typing.Union):
        return functools.partial(_as_any_of, [_converter(option) for option in arguments])
    if origin is Literal:
        return lambda value: value if isinstance(value, str) and value in arguments else _MISMATCH
    if origin is list:
        return functools.partial(_as_list, _converter(arguments[0]))
    if annotation is int:
        return _as_integer
    if annotation is float:
        return _as_float
    kind = origin or annotation
    if issubclass(kind, enum.Enum):
        return functools.partial(_as_member, kind)
    if issubclass(kind, Settings):
        return functools.partial(_as_settings, kind)
    return lambda value: value if isinstance(value, kind) else _MISMATCH


def _as_any_of(options: list[Callable[[Any], Any]], value: Any) -> Any:
    for option in options:
        if (converted := option(value)) is not _MISMATCH:
            return converted
    return _MISMATCH


def _as_list(convert: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        return _MISMATCH
    items = [convert(item) for item in value]
    return _MISMATCH if any(item is _MISMATCH for item in items) else items


def _as_integer(value: Any) -> Any:
    return int(value) if isinstance(value, _INTEGERS) and not isinstance(value, bool) else _MISMATCH


def _as_float(value: Any) -> Any:
    is_number = isinstance(value, _REALS) and not isinstance(value, bool)
    return float(value) if is_number and math.isfinite(value) else _MISMATCH


def _as_member(kind: type[enum.Enum], value: Any) -> Any:
    members = {member.value.lower(): member for member in kind}
    return members.get(value.lower(), _MISMATCH) if isinstance(value, str) else _MISMATCH


def _as_settings(kind: type[Settings], value: Any) -> Any:
    if isinstance(value, Mapping):
        return kind._from_mapping(value)
    # A checked copy, so that later changes to the caller's object do not show.
    return type(value)._from_mapping(vars(value)) if isinstance(value, kind) else _MISMATCH


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_describe(option) for option in arguments)
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is list:
        return f"a list, each item {_describe(arguments[0])}"
    kind = origin or annotation
    if issubclass(kind, enum.Enum):
        return " or ".join(repr(member.value) for member in kind)
    words = {
        int: "an integer",
        float: "a finite number",
        bool: "true or false",
        str: "text",
        os.PathLike: "a path",
        type(None): "None",
    }
    return words.get(kind, f"a {kind.__name__}")
