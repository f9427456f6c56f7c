"""Dataclasses of settings that check themselves against their annotations.

A field goes to the core (`row`), is Python's to act on (`own`), has no effect (`no_effect`) or is
not built (`not_built`).
"""

from __future__ import annotations

import collections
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

from tokenmill import _core, _log

INT32_MAX = 2**31 - 1
NATURAL, POSITIVE = (0, INT32_MAX), (1, INT32_MAX)
_INTEGERS = (int, numbers.Integral)  # The first is quick to test, and the second covers numpy.
_REALS = (float, numbers.Real)
SettingsT = TypeVar("SettingsT", bound="Settings")


class Use(enum.Flag):
    """Where else a field shows, under its name."""

    NONE = 0
    FLAG = enum.auto()  # on the command line
    SERVER = enum.auto()  # in the server's requests
    CHECKPOINT = enum.auto()  # in generation_config.json
    EVERYWHERE = FLAG | SERVER | CHECKPOINT
    FILTER = enum.auto()  # It shapes sampling, so greedy decoding leaves it out.


def own(default: Any, meaning: str, use: Use = Use.NONE, **metadata: Any) -> Any:
    """A class as `default` makes one. `range` is (least, most), of a number or of a list's."""
    metadata |= {"meaning": meaning, "use": use}
    if isinstance(default, type):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def row(path: str, default: Any = ..., use: Use = Use.NONE, **metadata: Any) -> Any:
    """A field with the meaning, range and default of a row in src/fields/fields.h.

    `unset` is a value that stands for None.
    """
    meaning, limits, initial = _core.ROWS[path]
    metadata = {"path": path.split("."), "range": limits} | metadata
    return own(initial if default is ... else default, meaning, use, **metadata)


def largest(path: str) -> int:
    """The top of a row's range."""
    return (_core.ROWS[path][1] or NATURAL)[1]


def no_effect(default: Any, why: str = "") -> Any:
    """A hint: a field that tunes another engine's internals, and cannot change a reply."""
    return own(default, why, no_effect=True)


def not_built(default: Any, *also: Any, why: str = "") -> Any:
    """A field whose only accepted values are those that leave the feature off."""
    return own(default, why, not_built=(default, *also))


def refuse(feature: str) -> typing.NoReturn:
    raise NotImplementedError(f"{feature} is not built in tokenmill")


def raise_together(faults: list[Exception]) -> typing.NoReturn:
    """One error, with a line for each fault."""
    if len(faults) == 1:
        raise faults[0]
    none_built = all(isinstance(fault, NotImplementedError) for fault in faults)
    raise (NotImplementedError if none_built else ValueError)("\n".join(map(str, faults)))


class Settings:
    """The base of the dataclasses."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        """Checks and normalises every field. Fields can be assigned, so it runs again on use."""
        values = vars(self)
        kind: type = type(self)
        defaults = _defaults(kind)
        faults: list[Exception] = []
        for name in [name for name in values if values[name] is not defaults.get(name, _MISMATCH)]:
            try:
                values[name] = self._checked(name, values[name])
            except (ValueError, NotImplementedError) as fault:
                faults.append(fault)
        if faults:
            raise_together(faults)
        self._check_together()

    @classmethod
    def _checked(cls, name: str, value: Any) -> Any:
        """One field's value in its type. Raises for its own faults."""
        kind: type = cls
        if (check := _checkers(kind).get(name)) is None:
            raise _unknown(kind, name)
        return check(value)

    def _check_together(self) -> None:
        """Rules that span fields."""

    @classmethod
    def _from_mapping(cls: type[SettingsT], values: Mapping[str, Any]) -> SettingsT:
        known = cls.__dataclass_fields__
        faults: list[Exception] = [_unknown(cls, name) for name in values if name not in known]
        if not faults:
            return cls(**values)
        try:
            cls(**{name: value for name, value in values.items() if name in known})
        except (ValueError, NotImplementedError) as fault:
            faults.append(fault)
        raise_together(faults)


def to_core(*settings: Settings | None, without: Use = Use.NONE) -> dict[str, Any]:
    """The values of the fields that have a row, nested as the core's structs are."""
    root: dict[str, Any] = {}
    for one in filter(None, settings):
        kind: type = type(one)
        for sections, rows in _rows(kind, without).items():
            section, values = root, vars(one)
            for step in sections:
                section = section.setdefault(step, {})
            for name, key, unset in rows:
                section[key] = None if unset is not None and values[name] == unset else values[name]
    return root


@functools.cache
def _rows(cls: type, without: Use) -> dict[tuple[str, ...], list[tuple[str, str, Any]]]:
    """By section: each field's name, its key there, and the value that stands for None."""
    rows = collections.defaultdict(list)
    for name, (field, _) in fields_of(cls).items():
        if (path := field.metadata.get("path")) and not field.metadata["use"] & without:
            rows[tuple(path[:-1])].append((name, path[-1], field.metadata.get("unset")))
    return rows


@functools.cache
def fields_of(cls: type, use: Use = Use.NONE) -> dict[str, tuple[dataclasses.Field[Any], Any]]:
    """Those that have this use, each with its type."""
    annotations = typing.get_type_hints(cls)
    return {
        field.name: (field, annotations[field.name])
        for field in dataclasses.fields(cls)
        if use in field.metadata.get("use", Use.NONE)
    }


@functools.cache
def _defaults(cls: type) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(cls)}


@functools.cache
def _checkers(cls: type) -> dict[str, Callable[[Any], Any]]:
    prefix = f"{cls.__name__}." if cls.__name__.endswith("Config") else ""
    return {name: _checker(prefix + name, *typed) for name, typed in fields_of(cls).items()}


def _unknown(cls: type, name: object) -> ValueError:
    close = difflib.get_close_matches(str(name), fields_of(cls), n=1)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    return ValueError(f"{cls.__name__} has no setting {name!r}{hint}")


@functools.cache
def say_no_effect(name: str) -> None:
    """Notes a hint once. `name` is never a client's own text, so the log and cache are bounded."""
    _log.info(f"{name} is accepted as a hint, and has no effect")


def _checker(name: str, field: dataclasses.Field[Any], annotation: Any) -> Callable[[Any], Any]:
    """A function that gives the field's value in its type, or raises."""
    about, convert = field.metadata, _converter(annotation)
    limits, unset = about.get("range"), about.get("unset")

    def check_off(value: Any) -> Any:
        if not any(value is off or value == off for off in about["not_built"]):
            refuse(f"{name}={reprlib.repr(value)}")
        return value

    def check(value: Any) -> Any:
        if (converted := convert(value)) is _MISMATCH:
            raise ValueError(f"{name} must be {_describe(annotation)}, not {reprlib.repr(value)}")
        if "no_effect" in about and converted != field.default:
            say_no_effect(name)
        for number in converted if isinstance(converted, list) else [converted]:
            if limits and number != unset and isinstance(number, (int, float)):
                _check_range(name, number, unset, *limits)
        return converted

    return check_off if "not_built" in about else check


def _check_range(
    name: str, number: float, unset: Any, least: int, most: int, above: bool = False
) -> None:
    if number < least or (above and number == least):
        bound = f"{'above' if above else 'at least'} {least}"
        allowed = bound if unset is None else f"{unset} or {bound}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")


_MISMATCH: Any = object()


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
