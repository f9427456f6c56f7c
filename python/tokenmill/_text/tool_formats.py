"""How each family of models writes calls. The parser, the grammar and prompts follow these."""

import functools
import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

_SLOT = "NAME|KEY|(?<!_)ID"
_STEP = re.compile(
    rf"(?P<tag><[^<>]+>|\[[A-Z_]+\])|(?P<slot>{_SLOT})|(?P<gap>\s+)|((?!{_SLOT})[^\s<])+"
)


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


def _spelt(steps: Steps, slot: str = "", index: int = 0) -> str:
    fillings = {"": "", "NAME": slot, "KEY": slot, "ID": str(index)}
    return "".join(step.text + fillings[step.slot] + step.end for step in steps)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Notation(NamedTuple):
    """A way other than JSON to write a call's arguments. Their keys have no quotes."""

    brackets: str
    assign: str
    comma: str
    quote: str = ""  # around a string that has no escapes. Without it, values are Python's.

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = (key + self.assign + self._value(one) for key, one in arguments.items())
        return self.brackets[0] + self.comma.join(pairs) + self.brackets[1]

    def _value(self, value: Any) -> str:
        if not self.quote:
            return _json(value) if isinstance(value, str) else repr(value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._value, value))}]"
        if isinstance(value, str):
            return self.quote + value + self.quote
        return self.write(value) if isinstance(value, dict) else _json(value)


_PYTHON = Notation("()", "=", ", ")
_GEMMA = Notation("{}", ":", ",", '<|"|>')


class TaggedArgument(NamedTuple):
    head: Steps  # with the slot KEY
    margin: str  # on either side of the value
    close: Step


class Form:
    """One way to write a run of calls. White space in a description is optional.

    `call` holds either OBJECT, which is `{"name": ..., key: {...}}` in JSON, or NAME and ARGUMENTS.
    Those are a JSON object, unless they have a `notation`, or `argument` describes each as tags
    around KEY and VALUE.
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
        notation: Notation | None = None,
    ) -> None:
        head, body, tail = re.split("(OBJECT|ARGUMENTS)", call)
        self.first, self.head, self.tail, self.last = map(_steps, (first, head, tail, last))
        self.between = between
        # Free text after such a run could pass for its next call, so a grammar allows none.
        self.is_open_ended = bool(between) and not last
        self.key = key if body == "OBJECT" else None
        self.notation = notation
        self.argument = None
        self.steps = self.first + self.head + self.tail + self.last
        if argument:
            head, margin, close = re.split(r"(\n?)VALUE\n?", argument)
            self.argument = TaggedArgument(_steps(head), margin, *_steps(close))
            self.steps += (*self.argument.head, self.argument.close)
        # The tag that begins the calls. Without one they are bare, and begin with `lead`.
        self.mark = next((step.text for step in self.first + self.head if step.kind == "tag"), "")
        self.lead = self.mark or _spelt(self.first) or "{"

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """From each call's name and arguments."""
        written = (
            _spelt(self.head, name, index) + self._body(name, arguments) + _spelt(self.tail)
            for index, (name, arguments) in enumerate(calls)
        )
        gap = f"{self.between} " if self.between else "\n"
        return _spelt(self.first) + gap.join(written) + _spelt(self.last)

    def _body(self, name: str, arguments: Any) -> str:
        if self.key:
            return _json({"name": name, self.key: arguments})
        given = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        if tags := self.argument:
            texts = (one if isinstance(one, str) else _json(one) for one in given.values())
            return "".join(
                f"{_spelt(tags.head, key)}{tags.margin}{text}{tags.margin}{tags.close.text}\n"
                for key, text in zip(given, texts, strict=True)
            )
        return self.notation.write(given) if self.notation else _json(given)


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
        tags = [step.text for step in steps if step.kind == "tag" and not step.slot]
        tags += [form.notation.quote for form in self.forms if form.notation]
        return tuple(dict.fromkeys(filter(None, tags)))

    def new_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return self.id_prefix + "".join(secrets.choice(alphabet) for _ in range(self.id_length))


def _json_list(before: str, after: str = "", key: str = "arguments") -> Form:
    return Form("OBJECT", first=f"{before}[", between=",", last=f"]{after}", key=key)


def _python_list(before: str, after: str = "") -> Form:
    return Form(
        "NAMEARGUMENTS", first=f"{before}[", between=",", last=f"]{after}", notation=_PYTHON
    )


_HERMES = Form("<tool_call>\nOBJECT\n</tool_call>")
_HERMES_LIST = _json_list("<tool_call>", "</tool_call>")
_QWEN_CODER = Form(
    "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    argument="<parameter=KEY>\nVALUE\n</parameter>",
)
_GLM = Form(
    "<tool_call>NAME\nARGUMENTS</tool_call>",
    argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>",
)
_HY_V3, _HY_V3_PREVIEW = (
    Form(
        f"<tool_call{end}>NAME<tool_sep{end}>\nARGUMENTS</tool_call{end}>\n",
        first=f"<tool_calls{end}>\n",
        last=f"</tool_calls{end}>",
        argument=f"<arg_key{end}>KEY</arg_key{end}>\n<arg_value{end}>VALUE</arg_value{end}>",
    )
    for end in (":opensource", "")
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

_LLAMA = Form("OBJECT", between=";", key="parameters")
_LLAMA_LIST = _json_list("", key="parameters")
_PYTHON_LIST = _python_list("")
_LLAMA4_PYTHON = (_PYTHON_LIST, _python_list("<|python_start|>", "<|python_end|>"))
_LLAMA4_JSON = (
    _LLAMA,
    Form("OBJECT", first="<|python_start|>", between=";", last="<|python_end|>", key="parameters"),
)
# The second is how Llama 4's template writes earlier calls.
_LLAMA4_OTHERS = (
    _LLAMA_LIST,
    Form("OBJECT", first="<|python_start|><|python_end|>", between=";", key="parameters"),
)
_PHI, _FUNCTOOLS = _json_list("<|tool_call|>", "<|/tool_call|>"), _json_list("functools")
_JSON_LIST = _json_list("")

# For a model that has no format of its own.
PLAIN_JSON = ToolFormat((Form("OBJECT"),))
# A call is a message with a recipient. Such replies have a parser and a grammar of their own.
HARMONY_CALLS = ToolFormat((Form("<|channel|>commentary to=functions.NAME<|message|>ARGUMENTS"),))

TOOL_FORMATS = {
    "deepseek_v3": ToolFormat((_DEEPSEEK_V3,), (_DEEPSEEK_V31,)),
    "deepseek_v31": ToolFormat((_DEEPSEEK_V31,), (_DEEPSEEK_V3,)),
    "functools": ToolFormat((_FUNCTOOLS,), (_PHI, _JSON_LIST)),
    "gemma4": ToolFormat((Form("<|tool_call>call:NAMEARGUMENTS<tool_call|>", notation=_GEMMA),)),
    "glm4": ToolFormat((_GLM,), (_HERMES,)),
    "granite": ToolFormat((_json_list("<|tool_call|>"),), (_json_list("<tool_call>"), _JSON_LIST)),
    "hermes": ToolFormat((_HERMES,), (_QWEN_CODER, _HERMES_LIST)),
    "hy_v3": ToolFormat((_HY_V3,), (_HY_V3_PREVIEW,)),
    "hy_v3_preview": ToolFormat((_HY_V3_PREVIEW,), (_HY_V3,)),
    "internlm": ToolFormat(
        (Form("<|action_start|><|plugin|>\nOBJECT<|action_end|>", key="parameters"),)
    ),
    "kimi_k2": ToolFormat(
        (
            Form(
                "<|tool_call_begin|>\nfunctions.NAME:ID\n<|tool_call_argument_begin|>\nARGUMENTS"
                "\n<|tool_call_end|>\n",
                first="<|tool_calls_section_begin|>\n",
                last="<|tool_calls_section_end|>",
            ),
        )
    ),
    "lfm2": ToolFormat(
        (_python_list("<|tool_call_start|>", "<|tool_call_end|>"),),
        (_json_list("<|tool_call_start|>", "<|tool_call_end|>"), _PYTHON_LIST),
    ),
    "llama3": ToolFormat(
        (_LLAMA, Form("OBJECT", first="<|python_tag|>", between=";", key="parameters")),
        (_LLAMA_LIST,),
    ),
    "llama4_json": ToolFormat(_LLAMA4_JSON, _LLAMA4_PYTHON + _LLAMA4_OTHERS),
    "llama4_pythonic": ToolFormat(_LLAMA4_PYTHON, _LLAMA4_JSON + _LLAMA4_OTHERS),
    "minimax_m2": ToolFormat(
        (
            Form(
                '<invoke name="NAME">\nARGUMENTS</invoke>\n',
                first="<minimax:tool_call>\n",
                last="</minimax:tool_call>",
                argument='<parameter name="KEY">VALUE</parameter>',
            ),
        )
    ),
    "mistral": ToolFormat(
        (_json_list("[TOOL_CALLS] "), Form("[TOOL_CALLS]NAME[ARGS]ARGUMENTS")),
        (Form("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS"),),
        id_prefix="",  # Mistral's templates refuse any other form.
        id_length=9,
    ),
    "nemotron": ToolFormat((_json_list("<TOOLCALL>", "</TOOLCALL>"),)),
    "olmo3": ToolFormat(
        (
            Form(
                "NAMEARGUMENTS",
                first="<function_calls>",
                last="</function_calls>",
                notation=_PYTHON,
            ),
        )
    ),
    "openai": HARMONY_CALLS,
    "phi4_mini_json": ToolFormat((_PHI,), (_FUNCTOOLS, _JSON_LIST)),
    "pythonic": ToolFormat((_PYTHON_LIST,), (_python_list("<|python_tag|>"),)),
    "qwen3_coder": ToolFormat((_QWEN_CODER,), (_HERMES, _HERMES_LIST)),
    "seed_oss": ToolFormat(
        (
            Form(
                "<seed:tool_call>\n<function=NAME>\nARGUMENTS</function>\n</seed:tool_call>",
                argument="<parameter=KEY>VALUE</parameter>",
            ),
        )
    ),
}
# Other names that vLLM and TensorRT-LLM use.
_ALIASES = {
    "glm4": ("glm45", "glm47", "poolside_v1"),
    "hermes": ("granite4", "qwen3", "qwen3_json"),
    "llama3": ("llama3_json",),
    "nemotron": ("nemotron_json",),
    "qwen3_coder": ("granite_toolcall_parser", "mimo", "qwen3_xml"),
}
TOOL_FORMATS |= {alias: TOOL_FORMATS[name] for name in _ALIASES for alias in _ALIASES[name]}

# What a chat template holds if it writes calls in a format. The first that fits counts.
_SIGNS = [
    ("openai", ("<|channel|>", "<|message|>")),
    ("gemma4", ("<|tool_call>", "<tool_call|>")),
    ("kimi_k2", ("<|tool_calls_section_begin|>",)),
    ("minimax_m2", ("<minimax:tool_call>",)),
    ("olmo3", ("<function_calls>", "<functions>")),
    ("lfm2", ("<|tool_call_start|>",)),
    ("lfm2", ("<|im_start|>", "List of tools: ")),
    ("hy_v3", ("<tool_sep", ":opensource")),
    ("hy_v3_preview", ("<tool_sep>",)),
    ("internlm", ("<|action_start|>", "<|plugin|>")),
    ("seed_oss", ("<seed:tool_call>",)),
    ("glm4", ("<tool_call>", "<arg_key>")),
    ("qwen3_coder", ("<tool_call>", "<function=")),
    ("hermes", ("<tool_call>", '"arguments"')),
    ("granite", ("<|tool_call|>", "<|start_of_role|>")),
    ("functools", ("functools[",)),
    ("phi4_mini_json", ("<|/tool|>",)),
    ("phi4_mini_json", ("<|/tool_call|>",)),
    ("nemotron", ("<TOOLCALL>",)),
    ("mistral", ("[TOOL_CALLS]",)),
    ("deepseek_v3", (_CALL, "```json")),
    ("deepseek_v31", (_CALL,)),
    ("llama3", ("<|start_header_id|>", '"parameters"')),
    ("llama4_json", ("<|header_start|>", '"parameters"')),
    ("llama4_pythonic", ("<|header_start|>", "tool_calls")),
]


def choose_format(name: str | None, template: str) -> ToolFormat | None:
    """The named format, or the template's. Among a format's forms the template knows best."""
    template = template.replace('\\"', '"')
    fitting = (one for one, signs in _SIGNS if all(sign in template for sign in signs))
    suggested = TOOL_FORMATS.get(next(fitting, ""))
    if name is None or name == "auto":
        return suggested
    named = TOOL_FORMATS[name]
    return suggested if suggested and {*suggested.forms} == {*named.forms} else named
