"""One HTTP request's generation: the engine's requests, and the JSON that reports on them."""

import abc
import asyncio
import copy
import secrets
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic_core import to_json

from tokenmill._request_output import RequestOutput
from tokenmill._requests.options import RequestOptions
from tokenmill._server.bodies import GenerationBody, StreamOptions
from tokenmill._server.errors import ApiError, invalid
from tokenmill._server.job import Job
from tokenmill._server.served_model import ServedModel
from tokenmill._server.settings import MAX_LOGPROBS
from tokenmill.executor.result import CompletionOutput

Json = dict[str, Any]
_VALUES_PER_EVENT = 64  # tokens, or log-probabilities
_TOKENS_PER_ITEM = 256  # of all a prompt's choices, which are detokenised together


class Reply(Job, abc.ABC):
    """Made on a worker thread, since that tokenises and compiles. It holds nothing until sent."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    requests: list[RequestOutput]

    def __init__(
        self,
        body: GenerationBody,
        model: ServedModel,
        options: RequestOptions,
        prompts: list[list[int]],
    ) -> None:
        if body.stream_options and not body.stream:
            raise invalid("stream_options", "needs stream: true")
        super().__init__([RequestOutput(None, ids, options) for ids in prompts])
        self.streams = body.stream
        self._params = options.params
        self._tokenizer = model.tokenizer
        self._check_logprobs(model.max_seq_len)
        self._options = body.stream_options or StreamOptions()
        self._open = dict(enumerate(self.requests))
        self._closed_choices: set[int] = set()
        self._head = {
            "id": self.id_prefix + secrets.token_hex(16),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model if options.core["adapter"] else model.name,
        }
        self._first_fields: Json = {}  # beside the choices: of the answer, or of its first event
        self._event_head = b"data: " + to_json(self._head)[:-1] + b',"choices":['

    def _check_logprobs(self, max_seq_len: int) -> None:
        params, positions = self._params, 0
        if params.logprobs is None:
            return
        for request in self.requests:
            prompt = len(request.prompt_token_ids)
            positions += min(params.max_tokens or max_seq_len, max_seq_len - prompt)
            positions += prompt if self.scores_prompts else 0
        count = positions * params._sequences * (params.logprobs + 1)
        if count > MAX_LOGPROBS:
            raise invalid(
                "logprobs",
                f"could give {count} values, and the limit is {MAX_LOGPROBS}: lower max_tokens",
            )

    @abc.abstractmethod
    def _choice(self, index: int, request: RequestOutput, output: CompletionOutput) -> Json | None:
        """What is new in a choice, which is all of it unless the reply streams."""

    def _generated(self, output: CompletionOutput) -> int:
        return output.length

    def choices(self, request: RequestOutput) -> list[CompletionOutput]:  # type: ignore[override]
        return request._outputs or []

    @property
    def output_tokens(self) -> int:
        return sum(self._generated(one) for of in self.requests for one in self.choices(of))

    @property
    def done(self) -> bool:
        """Whether a stream has reported everything."""
        return not self._open

    @property
    def has_news(self) -> bool:
        return any(map(RequestOutput._can_step, self._open.values()))

    @property
    def is_wordy(self) -> bool:
        """Whether the whole answer can take long to write."""
        return self._params.logprobs is not None

    @property
    def scores_prompts(self) -> bool:
        return self._params.prompt_logprobs is not None

    async def wait_for_end(self) -> None:
        for request in self.requests:
            await request

    async def wait_for_news(self) -> None:
        requests = self._open.values()
        while not self.has_news:
            waiter = asyncio.get_running_loop().create_future()
            for request in requests:
                request._waiters.append(waiter)
            try:
                if not self.has_news:
                    await waiter
            finally:
                for request in requests:
                    request._forget(waiter)

    def whole(self) -> list[bytes]:
        """In pieces, so that only one choice at a time exists as Python's objects."""
        pieces = [to_json(self._head | self._first_fields)[:-1] + b',"choices":[']
        for number, request in enumerate(self.requests):
            for choice in self._news(number, request):
                pieces.append((b"," if len(pieces) > 1 else b"") + to_json(choice))
        return [*pieces, b'],"usage":%b}' % to_json(self._usage())]

    def events(self) -> Iterator[bytes]:
        """The news, several tokens to an event under load. Each item takes a bounded time."""
        values = (self._params.logprobs or 0) + 1
        steps = max(1, min(_VALUES_PER_EVENT // values, _TOKENS_PER_ITEM // self._params.n))
        for number, request in list(self._open.items()):
            if not request._can_step():
                continue
            request._step(steps)
            for choice in self._news(number, request):
                yield self._choice_events(choice)
            if request.finished:
                del self._open[number]
        if self.done:
            yield self._last_events()

    def failure_events(self, error: ApiError) -> bytes:
        """What ends a stream that has failed."""
        return b"data: %b\n\n" % to_json(error.body)

    def _choice_events(self, choice: Json) -> bytes:
        return self._event(to_json(choice), self._options.continuous_usage_stats)

    def _last_events(self) -> bytes:
        usage = self._event(b"", with_usage=True) if self._options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _event(self, choice: bytes, with_usage: bool) -> bytes:
        usage = b',"usage":null' if self._options.include_usage else b""
        if with_usage:
            usage = b',"usage":' + to_json(self._usage())
        if self._first_fields:
            usage += b"," + to_json(self._first_fields)[1:-1]
            self._first_fields = {}
        return b"%b%b]%b}\n\n" % (self._event_head, choice, usage)

    def _news(self, number: int, request: RequestOutput) -> Iterator[Json]:
        for output in request.outputs:
            index = number * self._params.n + output.index
            if index in self._closed_choices:
                continue
            if output.finish_reason:
                self._closed_choices.add(index)
            if output.finish_reason == "cancelled":
                yield self._aborted_choice(index, request, output)
            elif choice := self._choice(index, request, output):
                yield choice

    def _aborted_choice(self, index: int, request: RequestOutput, output: CompletionOutput) -> Json:
        """A pause cuts a reply as the token limit does. Any other cancellation is a failure."""
        if self.failure or not request.aborted():
            raise self.failure or ApiError(503, "the engine has stopped", code="engine_stopped")
        cut = copy.copy(output)
        cut.finish_reason = "length"
        return {**(self._choice(index, request, cut) or {}), "finish_reason": "abort"}

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt_token_ids) for request in self.requests)
        outputs = [output for request in self.requests for output in request.outputs]
        generated = sum(map(self._generated, outputs))
        cached = sum(request.cached_tokens for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
