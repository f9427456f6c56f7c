"""Everything that is wrong with `LLM`'s arguments, as far as that shows without the model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from tokenmill import _core
from tokenmill._launch.parallel import parallel_config
from tokenmill._options.engine_config import plain_config
from tokenmill._options.llm_args import DecodingBaseConfig, LlmArgs
from tokenmill._options.settings import Settings, fields_of

_SIZES = ("tensor_parallel_size", "moe_tensor_parallel_size", "moe_expert_parallel_size")


def all_faults(arguments: Mapping[str, Any]) -> list[str]:
    """A field that is at fault counts as unset in the rules that span fields."""
    faults: list[str] = []
    args = LlmArgs(model=".")
    vars(args).update(_sound_fields(LlmArgs, arguments, faults))
    with _noting(faults):
        args._check_together()
    with _noting(faults):
        try:
            parallel_config(args)
        except ValueError:
            vars(args).update(zip(_SIZES, (1, None, None), strict=True))
            raise
    with _noting(faults):
        config: dict[str, Any] = plain_config(args) | {"model": b"."}
        if relaxed := (config["speculation"] or {}).get("relaxed"):  # The tokenizer has the rest.
            relaxed |= {key: relaxed[key] or 0 for key in ("open", "close")}
        _core.check_settings(config)
    return list(dict.fromkeys(faults))


@contextlib.contextmanager
def _noting(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        faults += str(error).splitlines()


def _sound_fields(
    kind: type[Settings], values: Mapping[str, Any], faults: list[str]
) -> dict[str, Any]:
    """Those that pass their own checks, in their types."""
    sound = {}
    for name, value in values.items():
        section = _section_type(kind, name) if isinstance(value, Mapping) else None
        with _noting(faults):
            given = _sound_fields(section, value, faults) if section else value
            sound[name] = kind._checked(name, given)
    return sound


def _section_type(kind: type, name: str) -> type[Settings] | None:
    """A drafter's fields depend on one another, so they are checked as a whole."""
    _, annotation = fields_of(kind).get(name, (None, None))
    for option in get_args(annotation):
        if type(option) is type and issubclass(option, Settings):
            return None if option is DecodingBaseConfig else option
    return None
