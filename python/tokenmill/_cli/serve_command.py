"""Reads the command line of `tokenmill serve` as vLLM and trtllm-serve read theirs.

A flag may take several words, or give one key of a JSON object after a dot. A `--config` file may
hold flags beside the arguments of `LLM`. All this is rewritten into words that typer knows.
"""

import collections
import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from tokenmill import LlmArgs
from tokenmill._cli import foreign_flags as foreign
from tokenmill._cli.config_file import ConfigFile, nested
from tokenmill._options.settings import fields_of

_LISTS = (
    "allowed-media-domains",
    "api-key",
    "cudagraph-capture-sizes",
    "lora-modules",
    "served-model-name",
)
_JSON = (
    "default-chat-template-kwargs",
    "hf-overrides",
    "limit-mm-per-prompt",
    "mm-processor-kwargs",
    "speculative-config",
)
_KEYS = ("api-key", "api-key-file")
_SHORT = {"-q": "quantization", "-cc": "compilation-config", "-ep": "enable-expert-parallel"}
_SHORT["-dcp"] = "decode-context-parallel-size"
# vLLM takes a name's start, and this is common.
_SHORT["--tensor-parallel"] = "tensor-parallel-size"


def config_file(context: typer.Context) -> ConfigFile:
    """What `ServeCommand` has read, without the flags."""
    file: ConfigFile = context.meta["config_file"]
    return file


def hints(context: typer.Context) -> list[str]:
    """The flags that were left out because they have no effect."""
    return list(context.meta["hints"])


def setting(text: str, flag: str) -> dict[str, Any]:
    """From PATH=VALUE."""
    path, equals, value = text.partition("=")
    if not (path and equals):
        raise ValueError(f"{flag} takes PATH=VALUE, not {text!r}")
    return nested(path, _value(value))


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return text


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # trtllm-serve has a command for each kind of encoder.
        if len(args) > 1 and args[0] in ("embeddings", "rerank") and not Path(args[0]).is_dir():
            args = ["--encode-only", *args[1:]]
        typed = _Words(self.get_params(ctx))
        typed.read(args)
        if typed.faults and "help" not in typed.values:
            ctx.fail("; ".join(typed.faults))
        path = typed.values.get("config")
        file = ConfigFile.read(Path(path) if path and "help" not in typed.values else None)
        from_file = self._take_flags(ctx, file, typed)
        ctx.meta.update(config_file=file, hints=typed.hints)
        return super().parse_args(ctx, from_file + typed.words)

    def _take_flags(self, ctx: Any, file: ConfigFile, typed: "_Words") -> list[str]:
        """Moves the file's flags out of it, as words. One that was also typed is left out."""
        words = []
        for key, value in list(file.values.items()):
            name, argument = key.replace("_", "-"), key.replace("-", "_")
            is_json_text = name in _JSON and isinstance(value, str)
            if argument in fields_of(LlmArgs) and key != "model" and not is_json_text:
                del file.values[key]
                if argument in file.values:
                    file.faults.append(f"{argument} is given twice")
                synonyms = foreign.SYNONYMS.get(name, {})
                file.values[argument] = synonyms.get(str(value), value)
                continue
            one = _Words(self.get_params(ctx))
            if not one.knows(name) or name in ("config", "extra-llm-api-options", "help"):
                continue  # LlmArgs names it, with the closest of its own keys.
            del file.values[key]
            one.read_entry(name, value)
            if not (one.faults or one.values.keys() & typed.values.keys()):
                one.faults += self._value_faults(ctx, one, key, value)
                words += [] if one.faults else one.words
            file.faults += one.faults
            typed.hints += one.hints
        return words

    def _value_faults(self, ctx: Any, entry: "_Words", key: str, value: Any) -> list[str]:
        trial = typer.Context(self, parent=ctx.parent)
        try:
            super().parse_args(trial, list(entry.words))
        except typer.BadParameter as error:
            return [f"{key}: {error.message}"]
        # YAML reads 1.10 and 0123 as numbers, whose text is not what was written.
        parsed = [item for name in entry.values for item in _items(trial.params[name])]
        if any(isinstance(item, str) for item in parsed) and any(
            isinstance(item, int | float) for item in _items(value)
        ):
            return [f"{key} must be text: put it in quotes"]
        return []


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_flag(word: str) -> bool:
    return bool(re.match("--?[A-Za-z]|--$", word))


class _Words:
    """Flags as typer takes them, and what was left out."""

    def __init__(self, parameters: list[Any]) -> None:
        self._options = {
            _name(spelling): (parameter, spelling)
            for parameter in parameters
            for spelling in (*parameter.opts, *parameter.secondary_opts)
            if _is_flag(spelling)
        }
        self.words: list[str] = []
        self.values: dict[str, str | None] = {}  # the last of each parameter
        self.hints: list[str] = []
        self.faults: list[str] = []

    def knows(self, name: str) -> bool:
        tables = (self._options, foreign.HINT_OPTIONS, foreign.HINT_VALUES, foreign.REFUSED)
        return self._is_switch(name) or any(name in table for table in tables)

    def _is_switch(self, name: str) -> bool:
        if name in self._options:
            return bool(self._options[name][0].is_flag)
        return name.removeprefix("no-") in foreign.HINT_SWITCHES

    def read(self, args: list[str]) -> None:
        rest = collections.deque(args)
        # Until the model is named, a word after a flag's first value could be the model.
        has_model = any(word.partition("=")[0] == "--model" for word in args)
        while rest:
            word = rest.popleft()
            if word == "--":
                self.words += [word, *rest]
                return
            if not _is_flag(word):
                self.words.append(word)
                has_model = True
                continue
            spelling, equals, value = word.partition("=")
            spelling, _, path = spelling.partition(".")
            name = _name(spelling)
            if _is_built_in(name, value if equals else next(iter(rest), "")):
                self.hints.append(f"--{name}")
                if not equals:
                    rest.popleft()
            elif not self.knows(name) or name in foreign.REFUSED:
                self._refuse(name, spelling)
            elif self._is_switch(name) and (equals or path):
                self.faults.append(f"{spelling} takes no value")
            elif self._is_switch(name):
                self._add(name, None)
            elif not equals and (not rest or rest[0].startswith("--")):
                self.faults.append(f"{spelling} needs a value")
            else:
                values = [value if equals else rest.popleft()]
                if name in _LISTS and has_model:
                    values += _take_values(rest)
                for one in values:
                    self._add(name, one, path)

    def read_entry(self, name: str, value: Any) -> None:
        """Of a YAML file."""
        if value in (None, []):
            if name in _KEYS:  # A template that came out empty must not leave the server open.
                self.faults.append(f"{name} is empty")
            return
        if None in _items(value):
            self.faults.append(f"{name} has an empty item")
            return
        if _is_built_in(name, str(value)):
            self.hints.append(f"--{name}")
        elif name in foreign.REFUSED:
            self._refuse(name, name)
        elif not self._is_switch(name):
            if isinstance(value, list) and name not in (*_LISTS, "set", *foreign.HINT_OPTIONS):
                self.faults.append(f"{name} takes one value, not a list")
                return
            for item in _items(value):
                self._add(
                    name, json.dumps(item, default=str) if isinstance(item, dict) else str(item)
                )
        elif not isinstance(value, bool):
            self.faults.append(f"{name} must be true or false, not {value!r}")
        elif value:
            self._add(name, None)
        elif name in self._options:
            parameter, spelling = self._options[name]
            opposites = parameter.secondary_opts if spelling in parameter.opts else parameter.opts
            for opposite in opposites[:1]:
                self._add(_name(opposite), None)

    def _add(self, name: str, value: str | None, path: str = "") -> None:
        if name not in self._options:
            if name in foreign.HINT_VALUES and value not in foreign.HINT_VALUES[name]:
                self.faults.append(f"--{name} {value} is not built in tokenmill (leave it out)")
            else:
                self.hints.append(f"--{name}")
            return
        parameter, spelling = self._options[name]
        if path and name not in _JSON:
            self.faults.append(f"{spelling} has no keys, such as {path}")
        elif value is not None:
            value = foreign.SYNONYMS.get(name, {}).get(value, value)
            self.words += [spelling, json.dumps(nested(path, _value(value))) if path else value]
        else:
            self.words.append(spelling)
        self.values[parameter.name] = value

    def _refuse(self, name: str, spelling: str) -> None:
        if advice := foreign.REFUSED.get(name):
            self.faults.append(f"{spelling} is not built in tokenmill ({advice})")
            return
        known = [one for one in self._options if not one.startswith("-")]
        known += [*foreign.HINT_SWITCHES, *foreign.HINT_OPTIONS]
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        self.faults.append(
            f"there is no flag {spelling}" + (f" (did you mean --{close[0]}?)" if close else "")
        )


def _name(spelling: str) -> str:
    return _SHORT.get(spelling) or spelling.removeprefix("--").replace("_", "-")


def _is_built_in(name: str, value: str) -> bool:
    return name.endswith("parser-plugin") and Path(value).name in foreign.BUILT_IN_PLUGINS


def _take_values(rest: collections.deque[str]) -> Iterator[str]:
    while rest and not _is_flag(rest[0]):
        yield rest.popleft()
