"""The body of /v1/messages, as a chat request."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokenmill._server.agents.history import Content, History, image_part, joined
from tokenmill._server.agents.request import AgentBody, Item, Thinking, chat_tool, named_choice
from tokenmill._server.bodies import FunctionName, List, Part, Stop
from tokenmill._server.errors import invalid
from tokenmill._server.reply import Json
from tokenmill._server.settings import MAX_STOPS
from tokenmill._text.template_switches import Effort

# Claude Code begins its instructions with a line that changes, after which nothing would be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_REMINDER = re.compile(r"\s*<system-reminder>")


# Blocks


class _Text(Item):
    type: Literal["text"]
    text: str


class _ToolReference(Item):
    """What a search among the tools found. The model has been shown them all."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_Texts = str | List[Annotated[_Text | _ToolReference, Field(discriminator="type")]]


def _texts(content: _Texts) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]


class _Base64(Item):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"  # The bytes tell their own format.


class _Link(Item):
    type: Literal["url"]
    url: str


class _Image(Item):
    type: Literal["image"]
    source: Annotated[_Base64 | _Link, Field(discriminator="type")]


def _piece(block: _Text | _ToolReference | _Image) -> str | Json:
    return image_part(block.source.url) if isinstance(block, _Image) else block.text


class _Thought(Item):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Item):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Item):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str | List[Annotated[_Text | _ToolReference | _Image, Field(discriminator="type")]] | None
    ) = None
    is_error: bool | None = None

    def with_notes(self, notes: list[str]) -> Content:
        blocks = self.content or ""
        pieces = [blocks] if isinstance(blocks, str) else list(map(_piece, blocks))
        if self.is_error:
            first = pieces.pop(0) if isinstance(pieces[0], str) else ""
            pieces.insert(0, f"Error: {first}")
        return joined([*pieces, *(f"\n{note}" for note in notes)])


class _SystemMessage(Item):
    role: Literal["system"]
    content: _Texts

    def add_to(self, history: History) -> None:
        _add_instructions(history, self.content)


def _add_instructions(history: History, content: _Texts) -> None:
    texts = (_BILLING_HEADER.sub("", text) for text in _texts(content))
    if text := "\n".join(filter(None, texts)):
        history.add_text("system", text)


class _UserMessage(Item):
    role: Literal["user"]
    content: str | List[Annotated[_Text | _Image | _ToolResult, Field(discriminator="type")]]

    def add_to(self, history: History) -> None:
        if isinstance(self.content, str):
            history.add_text("user", self.content)
            return
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        said = [_piece(block) for block in self.content if not isinstance(block, _ToolResult)]
        texts = [piece for piece in said if isinstance(piece, str)]
        # Claude Code's notes are not the user's next question, at which templates drop reasoning.
        notes = texts if results and texts == said and all(map(_REMINDER.match, texts)) else []
        for result in results:
            content = result.with_notes(notes if result is results[-1] else [])
            history.add_result(result.tool_use_id, content)
        if not results or said != notes:
            history.add_text("user", joined(said))


class _AssistantMessage(Item):
    role: Literal["assistant"]
    content: str | List[Annotated[_Text | _Thought | _ToolUse, Field(discriminator="type")]]

    def add_to(self, history: History) -> None:
        if isinstance(self.content, str):
            history.add_text("assistant", self.content)
            return
        for block in self.content:
            if isinstance(block, _Text):
                history.add_text("assistant", block.text)
            elif isinstance(block, _Thought):
                history.add_reasoning(block.thinking)
            else:
                history.add_call(block.id, block.name, block.input)


_Message = Annotated[_SystemMessage | _UserMessage | _AssistantMessage, Field(discriminator="role")]


# Tools


class _Tool(Part):
    hints: ClassVar = ("allowed_callers", "cache_control", "defer_loading", "eager_input_streaming")
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: List[dict[str, Any]] | None = None
    strict: bool = False

    def as_chat(self) -> Json:
        examples = (json.dumps(one, ensure_ascii=False) for one in self.input_examples or ())
        texts = filter(None, [self.description, *(f"Example input: {one}" for one in examples)])
        return chat_tool(self.name, "\n".join(texts) or None, self.input_schema, self.strict)


def _refuse_hosted(tool: Any) -> Any:
    """By its type, and not by the first of its fields that a function lacks."""
    if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, "custom"):
        raise ValueError(
            f"the type {kind!r:.100} is a tool of Anthropic's, which this server lacks"
        )
    return tool


class _ToolChoice(Part):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json:
        if (self.name is None) == (self.type == "tool"):
            problem = "is required with" if self.name is None else "does not go with"
            raise invalid("tool_choice.name", f"{problem} type {self.type!r}")
        mode = "required" if self.type == "any" else self.type
        return {
            "tool_choice": mode if self.name is None else named_choice(self.name),
            "parallel_tool_calls": not self.disable_parallel_tool_use,
        }


# The body


class _ThinkingOptions(Part):
    hints: ClassVar = ("block_binding", "display")
    type: Literal["adaptive", "enabled", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class _Format(Part):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Part):
    hints: ClassVar = ("task_budget",)
    effort: Effort | None = None
    format: _Format | None = None


class CountBody(AgentBody):
    not_built: ClassVar = {"container": (), "mcp_servers": ([],)}
    hints: ClassVar = (
        "cache_control",
        "context_management",
        "diagnostics",
        "inference_geo",
        "metadata",
        "service_tier",
        "speed",
        "user_profile_id",
        "workspace_id",
    )
    messages: Annotated[List[_Message], Field(min_length=1)]
    system: _Texts = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop_sequences: Annotated[List[Stop], Field(max_length=MAX_STOPS)] | None = None
    tools: List[Annotated[_Tool, BeforeValidator(_refuse_hosted)]] = Field(default_factory=list)
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the earlier place of `output_config.format`

    def _chat_fields(self) -> Json:
        history = History()
        _add_instructions(history, self.system)
        for message in self.messages:
            message.add_to(history)
        if not (messages := history.messages()):
            raise invalid("messages", "are all empty")
        last = messages[-1]
        is_prefill = last["role"] == "assistant" and last["content"] and "tool_calls" not in last
        wanted = (self.output_config and self.output_config.format) or self.output_format
        return {
            "messages": messages,
            "continue_final_message": bool(is_prefill),
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools],
            "response_format": wanted and {"type": "json", "schema": wanted.schema_},
            **(self.tool_choice.as_chat() if self.tool_choice else {}),
        }

    def _thinking(self) -> Thinking:
        effort = self.output_config.effort if self.output_config else None
        if self.thinking is None or self.thinking.type == "adaptive":
            return Thinking(effort=effort)
        if self.thinking.type == "disabled":
            return Thinking(is_on=False)
        budget = self.thinking.budget_tokens
        # Claude Code's is one under `max_tokens`. Keeping a budget can cost time for each token.
        is_moot = budget is not None and self.max_tokens and budget + 1 >= self.max_tokens
        return Thinking(True, effort, None if is_moot else budget)


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=1)]
