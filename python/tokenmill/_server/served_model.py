"""The model as requests see it."""

import copy
import dataclasses
import sys

from tokenmill import LLM, SamplingParams
from tokenmill._images.layout import Expanded, TooManyTokensError
from tokenmill._images.media import MediaPrompt
from tokenmill._options.llm_args import SchedulerConfig, WaitingQueuePolicy
from tokenmill._options.settings import say_no_effect
from tokenmill._requests.options import CallOptions, Extras, RequestOptions
from tokenmill._server.adapters import Adapters
from tokenmill._server.agents.store import ResponseStore
from tokenmill._server.bodies import Body, ChatBody, GenerationBody
from tokenmill._server.errors import ApiError, PromptTooLongError, invalid
from tokenmill._server.keys import Caller
from tokenmill._server.settings import ServerSettings
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.tokenizer import Tokenizer
from tokenmill.executor.request import DEFAULT_REQUEST_PRIORITY, LoRARequest


class ServedModel:
    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.facts = llm._model
        self.settings = settings
        self.name = settings.model_names[0]
        self.adapters = Adapters(llm, settings)
        self.responses = ResponseStore(settings.max_stored_response_bytes)
        self.max_seq_len: int = llm.info["max_seq_len"]
        self._max_prompt, self._why_no_longer = _prompt_limit(llm)
        self.tokenizer: Tokenizer = self.facts.need_tokenizer("the server")
        queue = (llm.args.scheduler_config or SchedulerConfig()).waiting_queue_policy
        self._has_priorities = queue is WaitingQueuePolicy.PRIORITY
        self._facts_of = llm._adapters.of
        self._adapter: LoRARequest | None = None  # whose facts these are

    def named_in(self, sent: object) -> "ServedModel":
        """With the vocabulary and tokenizer of the adapter that an unchecked body asks for."""
        name = sent.get("model") if isinstance(sent, dict) else None
        if not isinstance(name, str) or (adapter := self.adapters.get(name)) is None:
            return self
        model = copy.copy(self)
        model._adapter = adapter
        model.facts = self._facts_of(adapter)
        model.tokenizer = model.facts.need_tokenizer("the server")
        return model

    def find_adapter(self, name: str | None) -> LoRARequest | None:
        """None for the model itself."""
        adapter = self.adapters.get(name)
        own = (None, *self.settings.model_names, *self.settings.unlisted_names)
        if adapter is None and name not in own:
            message = f"there is no model {str(name)[:200]!r}: this server has {self.name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return adapter

    def check(self, body: Body, prompts: int = 1) -> None:
        self.find_adapter(body.model)
        if isinstance(body, GenerationBody):
            choices, limit = prompts * max(body.n, body.best_of or 0), self.settings.max_choices
            if choices > limit:
                name = "best_of" if (body.best_of or 0) > body.n else "n"
                raise invalid(name, f"times the prompts is {choices}, and the limit is {limit}")

    def prompt(
        self, given: str | list[int], add_special_tokens: bool, keep: int | None
    ) -> list[int]:
        """Its last `keep` ids. Raises `PromptTooLongError` if they do not fit."""
        most, why = self._max_prompt, self._why_no_longer
        if isinstance(given, str):
            # Spares a text that cannot fit the tokenising.
            if keep is None and (least := len(given) // self.tokenizer._longest_token) > most:
                raise PromptTooLongError(least, most, f"the count is a lower bound; {why}")
            given = self.tokenizer.encode(given, add_special_tokens)
        if len(ids := given[-keep:] if keep else given) > most:
            raise PromptTooLongError(len(ids), most, why)
        return ids

    def with_images(
        self, text: ChatPrompt, body: ChatBody, salt: str | None, *, must_fit: bool
    ) -> Expanded:
        """It is never cut, and it gets a BOS if it lacks one, as in transformers' processors."""
        most, why, media = self._max_prompt, self._why_no_longer, self.facts.media
        if must_fit and (least := len(text) // self.tokenizer._longest_token) > most:
            raise PromptTooLongError(least, most, f"the count is a lower bound; {why}")
        given = MediaPrompt(text, text.media or {}, body.mm_processor_kwargs, salt=salt)
        text.media = None  # The reply keeps the text, and should not keep the files.
        limits = media.limits(most if must_fit else sys.maxsize, self.settings.max_image_bytes)
        try:
            expanded = media.expand(given, self.facts.need_tokenizer, limits)
        except TooManyTokensError as error:
            raise PromptTooLongError(
                error.tokens, most, f"the count is a lower bound; {why}"
            ) from None
        if must_fit:
            self.prompt(expanded.ids, False, None)
        return expanded

    def priority(self, sent: float) -> float:
        if sent == 0 and not self._has_priorities:  # vLLM's default, which its clients send
            say_no_effect("a request's priority of 0")
            return DEFAULT_REQUEST_PRIORITY
        return sent

    def options(
        self, body: GenerationBody, caller: Caller, params: SamplingParams, extras: Extras
    ) -> RequestOptions:
        salt, adapter = caller.salt(body.cache_salt), self._adapter or self.find_adapter(body.model)
        priority = self.priority(body.priority)
        call = CallOptions(params, cache_salt=salt, priority=priority, lora_request=adapter)
        extras = dataclasses.replace(extras, packs_logprobs=True)
        return RequestOptions(self.facts, call, body.stream, extras)


def _prompt_limit(llm: LLM) -> tuple[int, str]:
    """The most tokens in a prompt, and the setting behind that."""
    context, args = llm.info["max_seq_len"], llm.args
    limits = [(context - 1, f"the maximum context length is {context}, the reply included")]
    if args.max_input_len is not None:
        limits.append((args.max_input_len, "the server's max_input_len"))
    if not args.enable_chunked_prefill:
        limits.append((llm.info["max_num_tokens"], "max_num_tokens, without chunked prefill"))
    return min(limits)
