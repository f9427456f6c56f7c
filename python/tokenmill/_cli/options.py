"""Flags that several commands share."""

import dataclasses
import functools
import inspect
import math
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from typer import Option

from tokenmill import LLM, LlmArgs, _log
from tokenmill._cli.config_file import ConfigFile
from tokenmill._options.settings import Use, fields_of

_Group = TypeVar("_Group", bound=type)
LogLevel = Annotated[
    Literal["debug", "verbose", "info", "warning", "error", "off"] | None,
    Option(help="The least level that is logged."),
]


def set_log_level(level: str | None) -> None:
    if level is not None:
        _log.set_level("debug" if level == "verbose" else level)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each dataclass parameter of a command as its fields."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(kind := parameter.annotation, type) and dataclasses.is_dataclass(kind):
            groups[name] = kind
            for part in dataclasses.fields(kind):
                typed = inspect.signature(kind).parameters[part.name]
                if option := part.metadata.get("option"):
                    typed = typed.replace(annotation=Annotated[part.type, option])
                parameters.append(typed)
        else:
            parameters.append(parameter)
    parameters = [part.replace(kind=inspect.Parameter.KEYWORD_ONLY) for part in parameters]

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        for name, value in values.items():  # Older typers let NaN pass a range too.
            if isinstance(value, float) and math.isnan(value):
                raise ValueError(f"--{name.replace('_', '-')} must be a number, not nan")
        made = {
            name: group(**{part.name: values.pop(part.name) for part in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**made, **values)

    vars(flattened)["__signature__"] = inspect.Signature(parameters)
    flattened.__annotations__ = {part.name: part.annotation for part in parameters}
    return flattened


def flag(argument: str, *names: str, of: type = LlmArgs, meaning: str = "", **more: Any) -> Any:
    """A flag that is None unless it is typed, for a setting such as "kv_cache_config.dtype".

    It has the setting's name and help. One that has no effect or is not built is hidden.
    `more` goes to typer's `Option`.
    """
    *section, name = argument.split(".")
    field, _ = fields_of(get_args(fields_of(of)[section[0]][1])[0] if section else of)[name]
    usual = f" Default: {getattr(field.default, 'value', field.default)}." if field.default else ""
    option = Option(
        *(names or [f"--{name.replace('_', '-')}"]),
        help=meaning or f"{field.metadata['meaning']}.{usual}",
        hidden="no_effect" in field.metadata or "not_built" in field.metadata,
        **more,
    )
    return dataclasses.field(default=None, metadata={"argument": argument, "option": option})


def typed_arguments(*groups: Any) -> dict[str, Any]:
    """What was typed of the groups' `flag`s, as `LLM` takes it."""
    arguments: dict[str, Any] = {}
    for group in groups:
        for part in dataclasses.fields(group):
            if "argument" in part.metadata and (value := getattr(group, part.name)) is not None:
                *section, name = part.metadata["argument"].split(".")
                (arguments.setdefault(section[0], {}) if section else arguments)[name] = value
    return arguments


def with_flags_of(settings: type) -> Callable[[_Group], _Group]:
    """Beneath `@dataclass`, gives a group each field of `settings` that has `Use.FLAG`."""

    def add(group: _Group) -> _Group:
        for name, (_, kind) in fields_of(settings, Use.FLAG).items():
            group.__annotations__[name] = kind | None
            setattr(group, name, flag(name, of=settings))
        return group

    return add


@dataclass
@with_flags_of(LlmArgs)
class EngineFlags:
    config: Annotated[
        Path | None,
        Option("--config", "--extra-llm-api-options", help="A YAML file of LLM arguments."),
    ] = None
    model_spec: Path | None = flag("model_spec")
    kv_cache_dtype: Literal["auto", "fp8"] | None = flag(
        "kv_cache_config.dtype", "--kv-cache-dtype"
    )
    kv_cache_fraction: float | None = flag(
        "kv_cache_config.free_gpu_memory_fraction",
        "--kv-cache-free-gpu-mem-fraction",
        "--free-gpu-memory-fraction",
        "--kv-cache-free-gpu-memory-fraction",
    )

    def llm_arguments(self, defaults: dict[str, Any], *groups: Any, **typed: Any) -> dict[str, Any]:
        """A typed flag outranks the YAML file, which outranks the command's defaults."""
        typed = {name: value for name, value in typed.items() if value is not None}
        typed |= typed_arguments(self, *groups)
        return ConfigFile.read(self.config).llm_arguments(defaults, typed)


def load(model: str | Path, arguments: dict[str, Any], kind: type[LLM] = LLM) -> LLM:
    """While the model loads, Ctrl-C ends the process: Python would wait for its downloads."""
    if threading.current_thread() is not threading.main_thread():
        return kind(model, **arguments)
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return kind(model, **arguments)
    finally:
        signal.signal(signal.SIGINT, handler)
