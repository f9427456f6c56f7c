"""The body of /v1/responses, as a chat request."""

import functools
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from tokenmill._options.settings import say_no_effect
from tokenmill._server.agents.history import Content, History, image_part, joined
from tokenmill._server.agents.request import AgentBody, Item, Thinking, chat_tool, named_choice
from tokenmill._server.agents.store import ResponseStore
from tokenmill._server.bodies import FunctionName, List, Part, check
from tokenmill._server.errors import invalid
from tokenmill._server.keys import Caller
from tokenmill._server.reply import Json
from tokenmill._text.template_switches import Effort

CUSTOM_PARAMETER = "input"  # A model sees a custom tool as a function of this one string.


# Items


class _Text(Item):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Refusal(Item):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _Image(Item):
    type: Literal["input_image"]
    image_url: str


_Content = str | List[Annotated[_Text | _Refusal | _Image, Field(discriminator="type")]]
_Texts = str | List[Annotated[_Text | _Refusal, Field(discriminator="type")]]


def _joined(content: _Content) -> Content:
    if isinstance(content, str):
        return content
    return joined(
        [image_part(one.image_url) if isinstance(one, _Image) else one.text for one in content]
    )


class _Message(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def add_to(self, history: History) -> None:
        history.add_text(self.role, _joined(self.content))


class _Reasoning(Item):
    type: Literal["reasoning"]
    content: _Texts | None = None
    summary: _Texts | None = None

    def add_to(self, history: History) -> None:
        parts = self.content or self.summary or ""
        history.add_reasoning(
            parts if isinstance(parts, str) else "\n".join(one.text for one in parts)
        )


class _Call(Item):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str

    def add_to(self, history: History) -> None:
        history.add_call(self.call_id, _shown_name(self.namespace, self.name), self.arguments)


class _CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, history: History) -> None:
        name = _shown_name(self.namespace, self.name)
        history.add_call(self.call_id, name, {CUSTOM_PARAMETER: self.input})


class _Output(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, _joined(self.output))


def _typed(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


_InputItem = Annotated[
    _Message | _Reasoning | _FunctionCall | _CustomCall | _Output,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


# Tools


class _Tool(Part):
    hints: ClassVar = ("allowed_callers", "defer_loading", "output_schema")
    name: FunctionName
    description: str | None = None


class _Function(_Tool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _CustomFormat(Part):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(_Tool):
    type: Literal["custom"]
    format: _CustomFormat | None = None
    strict: ClassVar = False

    @property
    def parameters(self) -> Json:
        about = "The tool's whole input, as plain text."
        if self.format and self.format.definition:
            about += f" It follows this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {CUSTOM_PARAMETER: {"type": "string", "description": about}}
        return {"type": "object", "properties": properties, "required": [CUSTOM_PARAMETER]}


class _Namespace(_Tool):
    type: Literal["namespace"]
    tools: List[Annotated[_Function | _Custom, Field(discriminator="type")]]


class _Hosted(Item):
    """OpenAI's own servers would run it. Codex offers these unasked, so they are left out."""

    type: Literal["web_search", "web_search_preview", "image_generation", "tool_search"]


class OfferedTool(NamedTuple):
    namespace: str | None
    tool: _Function | _Custom
    description: str | None


def _shown_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _NamedChoice(Part):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


# The body


class _Format(Part):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = True  # A schema is enforced either way.

    def as_chat(self) -> Json:
        if (self.schema_ is None) == (self.type == "json_schema"):
            problem = "is required with" if self.schema_ is None else "does not go with"
            raise invalid("text.format.schema", f"{problem} type {self.type!r}")
        schema = None if self.schema_ is None else {"schema": self.schema_}
        return {"type": self.type, "json_schema": schema}


class _TextOptions(Part):
    hints: ClassVar = ("verbosity",)
    format: _Format | None = None


class _ReasoningOptions(Part):
    hints: ClassVar = ("context", "generate_summary", "summary")
    effort: Effort | None = None


class ResponsesBody(AgentBody):
    not_built: ClassVar = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    hints: ClassVar = (
        "client_metadata",
        "max_tool_calls",  # of hosted tools
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "stream_options",
        "user",
    )
    input: str | List[_InputItem] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: List[
        Annotated[_Function | _Custom | _Namespace | _Hosted, Field(discriminator="type")]
    ] = Field(default_factory=list)
    tool_choice: _NamedChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    include: List[str] | None = None
    metadata: dict[str, Any] | None = None

    def recall(self, store: ResponseStore, caller: Caller, sent: Json) -> list[Json]:
        """Puts any earlier conversation before `input`. Returns all the items, as sent."""
        own = sent.get("input")
        items = [{"role": "user", "content": own}] if isinstance(own, str) else own or []
        if self.previous_response_id is not None:
            items = store.items(caller, self.previous_response_id) + items
            self.input = check(ResponsesBody, {"input": items}).input
        return items

    @functools.cached_property
    def offered(self) -> dict[str, OfferedTool]:
        """By the names that the model sees."""
        tools = []
        for tool in self.tools:
            if isinstance(tool, _Hosted):
                say_no_effect(f"a request's {tool.type} tool")
            elif isinstance(tool, _Namespace):
                for at, inner in enumerate(tool.tools):  # The first says what they are all for.
                    texts = filter(None, [None if at else tool.description, inner.description])
                    tools.append(OfferedTool(tool.name, inner, "\n\n".join(texts) or None))
            else:
                tools.append(OfferedTool(None, tool, tool.description))
        by_name = {_shown_name(one.namespace, one.tool.name): one for one in tools}
        if len(by_name) < len(tools):
            raise invalid("tools", "has two functions of one name")
        return by_name

    def _chat_fields(self) -> Json:
        if "message.output_text.logprobs" in (self.include or ()):
            raise invalid("include", "cannot ask for log-probabilities; chat completions has them")
        choice = self.tool_choice
        return {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [
                chat_tool(name, description, tool.parameters, tool.strict)
                for name, (_, tool, description) in self.offered.items()
            ],
            "tool_choice": choice
            if isinstance(choice, str)
            else named_choice(_shown_name(choice.namespace, choice.name)),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text and self.text.format and self.text.format.as_chat(),
        }

    def _messages(self) -> list[Json]:
        history = History()
        if self.instructions:
            history.add_text("system", self.instructions)
        if not isinstance(self.input, str):
            for item in self.input:
                item.add_to(history)
        elif "input" in self.model_fields_set:
            history.add_text("user", self.input)
        if not (messages := history.messages()):
            raise invalid("input", "is required, and must hold a message")
        return messages

    def _thinking(self) -> Thinking:
        effort = self.reasoning.effort if self.reasoning else None
        return Thinking(False if effort == "none" else None, effort)
