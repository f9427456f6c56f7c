"""The bodies of requests. A field that is not here is refused, and null is a field's default."""

import difflib
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
import pydantic_core
from pydantic import Field

from tokenmill._options.settings import Use, fields_of, say_no_effect
from tokenmill._server.errors import ApiError, invalid
from tokenmill._server.settings import MAX_STOP_LENGTH, MAX_STOPS, MAX_TOOLS
from tokenmill.sampling_params import SamplingParams

_T = TypeVar("_T")
List = Annotated[list[_T], Field(fail_fast=True)]  # A million bad items make one error.
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Choices = Annotated[List[str], Field(min_length=1)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)
    # Fields that other servers have, with the values that leave them off.
    not_built: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that cannot change a reply. Any value is taken, and the log notes the name once.
    hints: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name, value in given.items():
            if value is None or name in known or value in cls.not_built.get(name, ()):
                continue
            if name in cls.hints:
                say_no_effect(f"a request's {name}")
                continue
            if name in cls.not_built:
                raise _field_error(name, "is not supported by this server")
            close = difflib.get_close_matches(name[:100], [*known, *cls.hints], n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise _field_error(name[:100], f"is not a known field{hint}")
        return {name: value for name, value in given.items() if value is not None}


def _field_error(name: str, problem: str) -> Exception:
    return pydantic_core.PydanticCustomError("field", "", {"name": name, "problem": problem})


class StreamOptions(Part):
    not_built: ClassVar = {"include_obfuscation": (False,)}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Part):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # A schema is enforced either way.


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None
    format: dict[str, Any] | None = None  # of a structural tag, as are the next two
    structures: List[dict[str, Any]] | None = None
    triggers: List[str] | None = None


class StructuredOutputs(Part):
    """vLLM's form of a guide."""

    not_built: ClassVar = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "whitespace_pattern": (),
    }
    hints: ClassVar = ("disable_fallback",)
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: dict[str, Any] | str | None = None


class Body(Part):
    model: str | None = None


SAMPLING_FIELDS = fields_of(SamplingParams, Use.SERVER)
if TYPE_CHECKING:
    _SamplingBody = Body
else:
    _TYPED = {name: (kind, field.default) for name, (field, kind) in SAMPLING_FIELDS.items()}
    _SamplingBody = pydantic.create_model("SamplingBody", __base__=Body, **_TYPED)


class GenerationBody(_SamplingBody):
    """Adds OpenAI's own fields, and narrows some of `SAMPLING_FIELDS`."""

    not_built: ClassVar = {
        "lora_request": (),
        "disaggregated_params": (),
        "guided_whitespace_pattern": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "kv_transfer_params": (),
        "logits_processors": ([],),
        "prompt_logprobs": (),
        "vllm_xargs": ({},),
    }
    hints: ClassVar[tuple[str, ...]] = (
        "guided_decoding_backend",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "service_tier",
        "spaces_between_special_tokens",
        "store",
        "verbosity",
    )
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: int = Field(1, ge=1)
    best_of: int | None = None
    use_beam_search: bool = False
    early_stopping: bool | Literal["never"] | None = None
    beam_width_array: List[int] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Any] | None = None  # pydantic would make an error for each bad value.
    stop: Annotated[List[Stop], Field(max_length=MAX_STOPS)] | Stop | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None

    stop_token_ids: Annotated[List[TokenId], Field(max_length=MAX_STOPS)] | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    priority: float = 0.5
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None


class CompletionBody(GenerationBody):
    not_built: ClassVar = GenerationBody.not_built | {"suffix": ("",)}
    prompt: str | List[Any]
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    add_special_tokens: bool = True


class Function(Part):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Part):
    hints: ClassVar = ("cache_control",)
    type: Literal["function"]
    function: Function


class NamedFunction(Part):
    name: str


class NamedToolChoice(Part):
    type: Literal["function"]
    function: NamedFunction


class ChatBody(GenerationBody):
    not_built: ClassVar = GenerationBody.not_built | {
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": (),
        "functions": (),
        "modalities": (["text"],),
        "web_search_options": (),
    }
    hints: ClassVar = (*GenerationBody.hints, "prediction")
    messages: Annotated[List[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: NamedToolChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    # The template sees tools as they were sent, with their keys in that order.
    _sent_tools: list[dict[str, Any]] | None = None

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _keep_tools(cls, given: Any, validate: Any) -> Any:
        body = validate(given)
        body._sent_tools = [
            {name: value for name, value in tool.items() if name not in Tool.hints}
            for tool in given.get("tools") or ()
        ] or None
        return body


class TokenizeBody(Body):
    not_built: ClassVar = {"return_token_strs": (False,)}
    prompt: str
    add_special_tokens: bool = True


class TokenizeChatBody(ChatBody):
    not_built: ClassVar = ChatBody.not_built | TokenizeBody.not_built


class DetokenizeBody(Body):
    tokens: List[TokenId]
    skip_special_tokens: bool = False


class UnloadAdapterBody(Part):
    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str


BodyT = TypeVar("BodyT", bound=Part)


def check(kind: type[BodyT], value: dict[str, Any]) -> BodyT:
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        # A union fails once for each member: the one that got furthest into the value tells most.
        faults = error.errors(include_url=False, include_input=False)
        first = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
        fault = max(first, key=lambda one: (len(one["loc"]), not one["type"].endswith("_type")))
        raise _describe(fault, value) from None


def _describe(fault: pydantic_core.ErrorDetails, value: Any) -> ApiError:
    path: list[int | str] = []
    for step in fault["loc"]:  # Leaves out the steps that name a union's member.
        if step in value if isinstance(value, dict) else isinstance(step, int):
            path.append(step)
            value = value[step]
    if fault["type"] == "field":
        path.append(fault["ctx"]["name"])
        problem = fault["ctx"]["problem"]
    elif fault["type"] == "missing":
        path.append(fault["loc"][-1])
        problem = "is required"
    elif fault["type"] == "model_type":
        problem = "is invalid: it is not one of the forms that this field takes"
    else:
        problem = f"is invalid: {fault['msg'][0].lower()}{fault['msg'][1:]}"
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return invalid(name[1:], problem)
