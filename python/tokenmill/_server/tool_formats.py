"""How each family of models writes a call to a tool."""

import re
import secrets
import string
from dataclasses import dataclass, replace
from typing import NamedTuple


class Style(NamedTuple):
    """One way to write calls, which a grammar can force. NAME stands for the function's."""

    mark: str  # begins the calls; may be empty
    first: str  # from there to the first call
    before: str  # a call's arguments
    after: str
    between: str
    last: str = ""


class ArgumentTags(NamedTuple):
    """One way to write arguments as tags, in place of a JSON object."""

    open: str  # begins an argument
    key: re.Pattern[str]  # from there to its value, with its name as the first group
    close: str  # ends its value
    end: str  # follows the last argument
    margin: str = ""  # on either side of a value


@dataclass(frozen=True)
class ToolFormat:
    styles: tuple[Style, ...]
    marks: tuple[str, ...]  # Each can begin a call anywhere in a reply.
    lead: re.Pattern[str]  # from a mark to the JSON object of a call, or to its arguments
    tail: re.Pattern[str]  # what follows a call
    tags: tuple[str, ...]  # Any of these may be a special token.
    bare: bool = False  # A reply that begins with a JSON object can be a call.
    arguments: ArgumentTags | None = None  # of a call whose lead has its name
    id_prefix: str = "call_"
    id_length: int = 24

    def new_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return self.id_prefix + "".join(secrets.choice(alphabet) for _ in range(self.id_length))


_NAME = r"(?P<name>[\w.:-]+)"


def _json_call(key: str) -> str:
    return f'{{"name": "NAME", "{key}": '


# Qwen3-Coder, Qwen3.5 and Nemotron-3 put tags where the JSON was. Both are read; JSON is forced.
_HERMES = ToolFormat(
    styles=(
        Style(
            "<tool_call>", "", "\n" + _json_call("arguments"), "}\n</tool_call>", "\n<tool_call>"
        ),
    ),
    marks=("<tool_call>",),
    lead=re.compile(rf"<tool_call>\s*((?=\{{)|<function={_NAME}>)"),
    tail=re.compile(r"\s*(</tool_call>)?\s*"),
    tags=("<tool_call>", "</tool_call>"),
    arguments=ArgumentTags(
        "<parameter=", re.compile(r"<parameter=([^<>\n]*)>"), "</parameter>", "</function>", "\n"
    ),
)

# GLM has other tags there.
_GLM = replace(
    _HERMES,
    lead=re.compile(rf"<tool_call>\s*((?=\{{)|{_NAME}\s*(?=<arg_key>|</tool_call>))"),
    tags=(*_HERMES.tags, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    arguments=ArgumentTags(
        "<arg_key>",
        re.compile(r"<arg_key>([^<>\n]*)</arg_key>\s*<arg_value>"),
        "</arg_value>",
        "</tool_call>",
    ),
)

_LLAMA3 = ToolFormat(
    styles=(
        Style("", "", _json_call("parameters"), "}", "; "),
        Style("<|python_tag|>", "", _json_call("parameters"), "}", "; "),
    ),
    marks=("<|python_tag|>",),
    lead=re.compile(r"<\|python_tag\|>\s*(?=\{)"),
    tail=re.compile(r"\s*[;,]?\s*"),
    tags=("<|python_tag|>",),
    bare=True,
)

_MISTRAL = ToolFormat(
    styles=(
        Style("[TOOL_CALLS]", "[", _json_call("arguments"), "}", ", ", "]"),
        Style("[TOOL_CALLS]", " [", _json_call("arguments"), "}", ", ", "]"),
        Style("[TOOL_CALLS]", "", "NAME[ARGS]", "", "[TOOL_CALLS]"),
    ),
    marks=("[TOOL_CALLS]",),
    lead=re.compile(rf"\[TOOL_CALLS\]\s*(\[|{_NAME}(\[CALL_ID\]\w+)?(\[ARGS\])?)?\s*(?=\{{)"),
    tail=re.compile(r"\s*[,\]]?\s*"),
    tags=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    id_prefix="",  # Mistral's templates refuse any other form.
    id_length=9,
)

_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = _DEEPSEEK_TAGS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


def _deepseek(before: str, after: str, between: str) -> ToolFormat:
    """Either version is read, and this one is forced."""
    name = rf"(function{_SEPARATOR})?{_NAME}({_SEPARATOR}|\s*```json)"
    return ToolFormat(
        styles=(Style(_CALLS, "", _CALL + before, after + _CALL_END, between, _CALLS_END),),
        marks=(_CALLS, _CALL),
        lead=re.compile(rf"({_CALLS}\s*)?{_CALL}{name}\s*(?=\{{)"),
        tail=re.compile(rf"\s*(```)?\s*({_CALL_END})?\s*({_CALLS_END})?\s*"),
        tags=_DEEPSEEK_TAGS,
    )


TOOL_FORMATS = {
    "deepseek_v3": _deepseek(f"function{_SEPARATOR}NAME\n```json\n", "\n```", "\n"),
    "deepseek_v31": _deepseek(f"NAME{_SEPARATOR}", "", ""),
    "glm4": _GLM,
    "hermes": _HERMES,
    "llama3": _LLAMA3,
    "mistral": _MISTRAL,
    "qwen3": _HERMES,
    "qwen3_coder": _HERMES,
}

# For a forced call from a model that has no format of its own.
PLAIN_JSON = ToolFormat(
    styles=(Style("", "", _json_call("arguments"), "}", "\n"),),
    marks=(),
    lead=re.compile("(?!)"),
    tail=re.compile(r"\s*"),
    tags=(),
    bare=True,
)


def suggested_by(template: str) -> ToolFormat | None:
    """The format in which a chat template writes earlier calls."""
    if "<tool_call>" in template and "<arg_key>" in template:
        return _GLM
    if "<tool_call>" in template and re.search(r'\\?"arguments\\?"|<function=', template):
        return _HERMES
    if "[TOOL_CALLS]" in template:
        return _MISTRAL
    if _CALL in template:
        return TOOL_FORMATS["deepseek_v3" if "```json" in template else "deepseek_v31"]
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return _LLAMA3
    return None
