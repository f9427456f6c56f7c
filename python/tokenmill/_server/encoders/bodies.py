"""The bodies of requests to an encoder: OpenAI's, Cohere's and Jina's, with vLLM's additions."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from tokenmill._server.bodies import Body, List, Part, TokenId
from tokenmill.executor.request import DEFAULT_REQUEST_PRIORITY

_T = TypeVar("_T")
Several = Annotated[List[_T], Field(min_length=1)]
Ids = Several[TokenId]
Texts = str | Several[str]


class EncoderBody(Body):
    hints: ClassVar = ("user", "request_id")
    prompt_name: str | None = None
    instruction: str | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    truncate: bool = False  # the same as truncate_prompt_tokens of -1
    cache_salt: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    priority: Annotated[float, Field(ge=0, le=1)] = DEFAULT_REQUEST_PRIORITY


class InputsBody(EncoderBody):
    input: Texts | Ids | Several[Ids] | None = None
    messages: Annotated[List[dict[str, Any]], Field(min_length=1)] | None = None
    add_special_tokens: bool | None = None


class EmbeddingsBody(InputsBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    normalize: bool | None = None


class ClassifyBody(InputsBody):
    use_activation: bool = True


class Document(Part):
    text: str


class RerankBody(EncoderBody):
    not_built: ClassVar = {"rank_fields": (), "max_chunks_per_doc": ()}
    query: str
    documents: Several[str | Document]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 is all, as in vLLM.
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None  # Cohere's way to ask for a cut
    use_activation: bool = True


class ScoreBody(EncoderBody):
    """vLLM has had both pairs of names."""

    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    use_activation: bool = True
