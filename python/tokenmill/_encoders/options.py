"""The keywords of `LLM.encode` and its relatives."""

from dataclasses import dataclass

from tokenmill._options.settings import INT32_MAX, POSITIVE, Settings, own
from tokenmill.executor.request import DEFAULT_REQUEST_PRIORITY, LoRARequest


@dataclass(kw_only=True)
class EncodingOptions(Settings):
    """Each holds for all the inputs of a call."""

    prompt_name: str | None = own(None, "One of the model's own instructions")
    instruction: str | None = own(None, "Goes before each text, or into a reranker's prompt")
    truncate_prompt_tokens: int | None = own(
        None, "Cuts an input to this length; -1 is the model's limit", range=(-1, INT32_MAX)
    )
    add_special_tokens: bool = own(True, "Around a text, such as [CLS] and [SEP]")
    chat_template: str | None = own(None, "Makes a prompt of a query and a document")
    dimensions: int | None = own(None, "Keeps an embedding's first values", range=POSITIVE)
    normalize: bool | None = own(None, "Gives an embedding a length of 1. `None` is the model's")
    use_activation: bool = own(True, "Turns a classifier's logits into scores")
    lora_request: LoRARequest | None = own(None, "An adapter")
    cache_salt: str | None = own(None, "Only requests with the same salt share cached prefixes")
    priority: float = own(DEFAULT_REQUEST_PRIORITY, "For the priority queue", range=(0, 1))

    def _check_together(self) -> None:
        if self.instruction is not None and self.prompt_name is not None:
            raise ValueError("give instruction or prompt_name, not both")
        if self.truncate_prompt_tokens == 0:
            raise ValueError("truncate_prompt_tokens must be above 0, or -1 for the model's limit")
