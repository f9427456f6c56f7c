"""The formats of a structural tag, checked."""

from __future__ import annotations

from typing import Any, NoReturn

_REQUIRED = object()
_TAGS = {"tags": _REQUIRED, "at_least_one": False, "stop_after_first": False}
# Each format's fields, with their defaults.
_FIELDS: dict[str, dict[str, Any]] = {
    "any_text": {"excludes": []},
    "const_string": {"value": _REQUIRED},
    "grammar": {"grammar": _REQUIRED, "syntax": "ebnf"},  # The text shows its syntax.
    "json_schema": {"json_schema": _REQUIRED},
    "optional": {"content": _REQUIRED},
    "or": {"elements": _REQUIRED},
    "plus": {"content": _REQUIRED},
    "regex": {"pattern": _REQUIRED},
    "repeat": {"content": _REQUIRED, "min": _REQUIRED, "max": _REQUIRED},
    "sequence": {"elements": _REQUIRED},
    "star": {"content": _REQUIRED},
    "tag": {"begin": _REQUIRED, "content": _REQUIRED, "end": _REQUIRED},
    "tags_with_separator": {**_TAGS, "separator": _REQUIRED},
    "token": {"token": _REQUIRED},
    "triggered_tags": {**_TAGS, "triggers": _REQUIRED, "excludes": []},
}
# Fields that xgrammar has, with the values that leave them off.
_NOT_BUILT = {"style": "json", "any_order": False, "excludes": []}
# The kinds of a field's value, unless it is text. A list's are those of its items.
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["at_least_one", "stop_after_first"], (bool,)),
    **dict.fromkeys(["content", "elements", "tags"], (dict,)),
    **dict.fromkeys(["min", "max"], (int,)),
    **dict.fromkeys(["begin", "end"], (str, dict)),
    "json_schema": (dict, bool, str),
    "token": (int, str),
}
_LISTS = ("elements", "excludes", "tags", "triggers")
_WORDS = {bool: "a boolean", dict: "an object", int: "an integer", str: "text"}
_ONLY_TYPE = {"begin": "token", "end": "token", "tags": "tag"}


class Format:
    """Gives its fields by name. Those that hold formats give `Format`s."""

    def __init__(self, given: dict[str, Any], where: str, only_type: str | None = None) -> None:
        self.type: Any = given.get("type", only_type)
        types = [only_type] if only_type else list(_FIELDS)
        if self.type not in types:
            _refuse(f"{where}.type", f"is {self.type!r:.100}, and may be {', '.join(types)}")
        fields = _FIELDS[self.type]
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name not in ("type", *fields) and value != _NOT_BUILT.get(name):
                _refuse(f"{where}.{name:.100}", "is not supported")
        self._fields = {
            name: _checked(name, given.get(name, default), f"{where}.{name}")
            for name, default in fields.items()
        }
        self._check_together(where)

    @classmethod
    def of_tag(cls, tag: dict[str, Any]) -> Format:
        """From `format`, or from the earlier form's `structures` and `triggers`."""
        given = {name: value for name, value in tag.items() if value is not None}
        if given.pop("type", "structural_tag") != "structural_tag":
            _refuse("type", "must be 'structural_tag', with the format under 'format'")
        if given.keys() == {"format"}:
            checked: Format = _checked("content", given["format"], "format")
            return checked
        if given.keys() != {"structures", "triggers"} or not isinstance(given["structures"], list):
            raise ValueError("a structural tag has a format, or lists of structures and triggers")
        tags = list(map(_as_tag, given["structures"]))
        return cls(
            {"type": "triggered_tags", "tags": tags, "triggers": given["triggers"]}, "format"
        )

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def _check_together(self, where: str) -> None:
        if self.type == "repeat" and (self["min"] < 0 or -1 != self["max"] < self["min"]):
            _refuse(where, "needs a min from 0 to its max, or a max of -1")
        if self.type != "triggered_tags":
            return
        unused = set(self["triggers"])
        for at, tag in enumerate(self["tags"]):
            begin = tag["begin"] if isinstance(tag["begin"], str) else ""
            fitting = {one for one in self["triggers"] if one and begin.startswith(one)}
            if len(fitting) != 1:
                _refuse(f"{where}.tags[{at}].begin", "must begin with exactly one of the triggers")
            unused -= fitting
        if unused:
            _refuse(f"{where}.triggers", f"has {min(unused)!r:.100}, with which no tag begins")


def _as_tag(structure: Any) -> Any:
    if not isinstance(structure, dict):
        return structure
    others = {name: value for name, value in structure.items() if name != "schema"}
    schema = structure.get("schema")
    return others | {"content": {"type": "json_schema", "json_schema": schema or {}}}


def _checked(name: str, value: Any, where: str) -> Any:
    if value is _REQUIRED:
        _refuse(where, "is required")
    if name not in _LISTS and not (name == "end" and isinstance(value, list)):
        return _item(name, value, where)
    if not (isinstance(value, list) and (value or name == "excludes")):
        _refuse(where, "must be a list" + " that is not empty" * (name != "excludes"))
    return [_item(name, one, f"{where}[{at}]") for at, one in enumerate(value)]


def _item(name: str, value: Any, where: str) -> Any:
    if type(value) not in (kinds := _KINDS.get(name, (str,))):
        _refuse(where, f"must be {' or '.join(_WORDS[kind] for kind in kinds)}")
    if isinstance(value, dict) and name != "json_schema":
        return Format(value, where, _ONLY_TYPE.get(name))
    return value


def _refuse(where: str, problem: str) -> NoReturn:
    raise ValueError(f"the structural tag's {where} {problem}")
