"""A `--config` file, and its merging with a command's flags and defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill import _log
from tokenmill._files import read_yaml
from tokenmill._options.faults import all_faults

_FLAT_FRACTION = "kv_cache_free_gpu_memory_fraction"  # as TensorRT-LLM's recipes give it


class FaultsError(ValueError):
    """Its arguments are mistakes in the settings, each of which gets a line."""


@dataclass
class ConfigFile:
    path: Path | None = None
    values: dict[str, Any] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # of keys that were taken out of `values`

    @classmethod
    def read(cls, path: Path | None) -> "ConfigFile":
        values = read_yaml(path) if path else {}
        if (fraction := values.pop(_FLAT_FRACTION, None)) is not None:
            flat = {"kv_cache_config": {"free_gpu_memory_fraction": fraction}}
            values = merge(flat, values)
        return cls(path, values)

    def llm_arguments(self, defaults: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
        """A typed flag outranks the file, which outranks the defaults. Raises for all faults."""
        arguments = merge(defaults, merge(self.values, typed, overridden=self.path))
        faults = self.faults + all_faults(arguments)
        if "model" in self.values:
            faults.append("give the model on the command line, not in this file")
        if faults:
            of_flags = all_faults(typed) if self.path else faults
            raise FaultsError(
                *(one if one in of_flags else f"{self.path}: {one}" for one in faults)
            )
        return arguments


def merge(
    lower: dict[str, Any], higher: dict[str, Any], overridden: Path | None = None
) -> dict[str, Any]:
    """Sections merge by field. With the file that `lower` came from, it warns of a conflict."""
    merged = dict(lower)
    for name, value in higher.items():
        old = merged.get(name)
        # In a file, a section without lines is None. From a flag, None turns the section off.
        is_section = isinstance(value, dict) or (value is None and not overridden)
        if isinstance(old, dict) and is_section and not _names_a_drafter(name, value):
            value = merge(old, value or {}, overridden)
        elif overridden and old not in (None, value):
            _log.warning(f"{name} is {old} in {overridden}; using {value} from the command line")
        merged[name] = value
    return merged


def _names_a_drafter(name: str, section: dict[str, Any] | None) -> bool:
    """Each kind of drafter has fields of its own."""
    return name == "speculative_config" and bool({"decoding_type", "method"} & set(section or ()))


def nested(path: str, value: Any) -> dict[str, Any]:
    """{"a": {"b": value}} for the path "a.b"."""
    name, dot, rest = path.partition(".")
    return {name: nested(rest, value) if dot else value}
