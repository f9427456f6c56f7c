"""How each family of models writes calls. The parser and the grammar both follow these."""

import functools
import re
import secrets
import string
from dataclasses import dataclass
from typing import Literal, NamedTuple

_SLOT = "NAME|KEY|(?<!_)ID"
_STEP = re.compile(rf"(?P<tag><[^<>]+>|\[[A-Z_]+\])|(?P<slot>{_SLOT})|(?P<gap>\s+)|[^\s<]+")


class Step(NamedTuple):
    """A part of the markup: `text`, then what fills the slot, then `end`."""

    kind: Literal["tag", "slot", "gap", "text"]
    text: str
    slot: str = ""
    end: str = ""


Steps = tuple[Step, ...]


def _steps(description: str) -> Steps:
    steps = []
    for part in _STEP.finditer(description):
        if part["tag"]:
            steps.append(Step("tag", *re.split(f"({_SLOT})", part[0])))
        elif part["slot"]:
            steps.append(Step("slot", "", part[0]))
        else:
            steps.append(Step("gap" if part["gap"] else "text", part[0]))
    return tuple(steps)


class TaggedArgument(NamedTuple):
    head: Steps  # with the slot KEY
    margin: str  # on either side of the value
    close: Step


class Form:
    """One way to write a run of calls. White space in a description is optional.

    `call` holds either OBJECT, which is `{"name": ..., key: {...}}` in JSON, or NAME and ARGUMENTS.
    Those are a JSON object, unless `argument` describes each as tags around KEY and VALUE.
    """

    def __init__(
        self,
        call: str,
        *,
        first: str = "",
        between: str = "",
        last: str = "",
        key: str = "arguments",
        argument: str = "",
    ) -> None:
        head, body, tail = re.split("(OBJECT|ARGUMENTS)", call)
        self.first, self.head, self.tail, self.last = map(_steps, (first, head, tail, last))
        self.between = between
        # Free text after such a run could pass for its next call, so a grammar allows none.
        self.is_open_ended = bool(between) and not last
        self.key = key if body == "OBJECT" else None
        self.argument = None
        self.steps = self.first + self.head + self.tail + self.last
        if argument:
            head, margin, close = re.split(r"(\n?)VALUE\n?", argument)
            self.argument = TaggedArgument(_steps(head), margin, *_steps(close))
            self.steps += (*self.argument.head, self.argument.close)
        # The tag that begins the calls. Without one they are bare JSON.
        self.mark = next((step.text for step in self.first + self.head if step.kind == "tag"), "")


@dataclass(frozen=True)
class ToolFormat:
    own: tuple[Form, ...]  # A grammar forces these.
    related: tuple[Form, ...] = ()  # These are read as well.
    id_prefix: str = "call_"
    id_length: int = 24

    @property
    def forms(self) -> tuple[Form, ...]:
        return self.own + self.related

    @functools.cached_property
    def tags(self) -> tuple[str, ...]:
        """Any of these may be a special token."""
        steps = (step for form in self.forms for step in form.steps)
        return tuple({step.text: None for step in steps if step.kind == "tag" and not step.slot})

    def new_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return self.id_prefix + "".join(secrets.choice(alphabet) for _ in range(self.id_length))


_HERMES = Form("<tool_call>\nOBJECT\n</tool_call>")
_HERMES_LIST = Form("OBJECT", first="<tool_call>[", between=",", last="]</tool_call>")
_QWEN_CODER = Form(
    "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    argument="<parameter=KEY>\nVALUE\n</parameter>",
)
_GLM = Form(
    "<tool_call>NAME\nARGUMENTS</tool_call>",
    argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>",
)

_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_DEEPSEEK_V3, _DEEPSEEK_V31 = (
    Form(_CALL + call + _CALL_END, first=_CALLS, last=_CALLS_END)
    for call in (
        f"function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```",
        f"NAME{_SEPARATOR}ARGUMENTS",
    )
)

TOOL_FORMATS = {
    "deepseek_v3": ToolFormat((_DEEPSEEK_V3,), (_DEEPSEEK_V31,)),
    "deepseek_v31": ToolFormat((_DEEPSEEK_V31,), (_DEEPSEEK_V3,)),
    "glm4": ToolFormat((_GLM,), (_HERMES,)),
    "hermes": ToolFormat((_HERMES,), (_QWEN_CODER, _HERMES_LIST)),
    "llama3": ToolFormat(
        (
            Form("OBJECT", between=";", key="parameters"),
            Form("OBJECT", first="<|python_tag|>", between=";", key="parameters"),
        ),
        (Form("OBJECT", first="[", between=",", last="]", key="parameters"),),
    ),
    "mistral": ToolFormat(
        (
            Form("OBJECT", first="[TOOL_CALLS] [", between=",", last="]"),
            Form("[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
        ),
        (Form("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS"),),
        id_prefix="",  # Mistral's templates refuse any other form.
        id_length=9,
    ),
    "nemotron": ToolFormat(
        (Form("OBJECT", first="<TOOLCALL>[", between=",", last="]</TOOLCALL>"),)
    ),
    "qwen3_coder": ToolFormat((_QWEN_CODER,), (_HERMES, _HERMES_LIST)),
}
TOOL_FORMATS["qwen3"] = TOOL_FORMATS["hermes"]

# For a forced call from a model that has no format of its own.
PLAIN_JSON = ToolFormat((Form("OBJECT"),))

# What a chat template holds if it writes calls in a format. The first that fits counts.
_SIGNS = {
    "glm4": ("<tool_call>", "<arg_key>"),
    "qwen3_coder": ("<tool_call>", "<function="),
    "hermes": ("<tool_call>", '"arguments"'),
    "nemotron": ("<TOOLCALL>",),
    "mistral": ("[TOOL_CALLS]",),
    "deepseek_v3": (_CALL, "```json"),
    "deepseek_v31": (_CALL,),
    "llama3": ("<|start_header_id|>", '"parameters"'),
}


def choose_format(name: str | None, template: str) -> ToolFormat | None:
    """The named format, or the template's. Among a format's forms the template knows best."""
    template = template.replace('\\"', '"')
    fitting = (one for one, signs in _SIGNS.items() if all(sign in template for sign in signs))
    suggested = TOOL_FORMATS.get(next(fitting, ""))
    if name is None or (suggested and {*suggested.forms} == {*TOOL_FORMATS[name].forms}):
        return suggested
    return TOOL_FORMATS[name]
