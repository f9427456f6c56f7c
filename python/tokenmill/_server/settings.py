"""What the operator decides."""

from dataclasses import dataclass, field
from typing import Any

MAX_NESTING = 100  # levels of JSON in a body
MAX_CONTAINERS = 2**18  # arrays and objects in a body; each takes 20 times its text in memory
MAX_VALUES = 2**21  # members of those; a token id takes 10 times its text
MAX_HEADER_BYTES = 64 * 1024
BODIES_AT_ONCE = 32  # Bodies that are being read or checked take at most this many of the largest.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOOLS = 256
MAX_LOGPROBS = 2**22  # that one answer could hold
# What the server passes to a chat template itself, so that chat_template_kwargs cannot set it.
RESERVED_VARIABLES = {"self", "conversation", "messages", "tools", "chat_template", "tokenize"}
RESERVED_VARIABLES |= {"add_generation_prompt", "continue_final_message"}


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_names: tuple[str, ...]  # All are listed, and replies give the first.
    unlisted_names: tuple[str, ...] = ()  # These are accepted too.
    adapters: tuple[tuple[str, str], ...] = ()  # names and folders, loaded at the start
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    operator_key: str | None = field(default=None, repr=False)
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # A request's outrank these.
    tool_parser: str | None = None  # None: what the chat template suggests
    reasoning_parser: str | None = None  # None: the template's, for some families
    openai_token_ids: bool = False  # /v1/embeddings reads ids as OpenAI's.
    log_requests: bool = True
    max_body_bytes: int = 8 * 2**20
    max_image_bytes: int = 4 * 2**30  # of all open requests' scaled images
    max_stored_response_bytes: int = 0  # for previous_response_id
    max_choices: int = 128  # of one request, over all its prompts
    client_timeout: float = 30
    drain_timeout: float = 30
    replica: int = 0  # which of them this server is
