"""One HTTP request to an encoder: the engine's requests, and the JSON of their results."""

import abc
import base64
import secrets
import time
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

from pydantic_core import to_json

from tokenmill._encoders.encoder import Encoder, Work
from tokenmill._encoders.options import EncodingOptions
from tokenmill._encoders.outputs import EncoderOutput, EncodingRequest
from tokenmill._encoders.tokens import InputTooLongError
from tokenmill._server import bodies, conversation
from tokenmill._server.encoders import openai_ids
from tokenmill._server.encoders.bodies import (
    ClassifyBody,
    EmbeddingsBody,
    EncoderBody,
    InputsBody,
    RerankBody,
    ScoreBody,
)
from tokenmill._server.errors import ApiError, invalid
from tokenmill._server.keys import Caller
from tokenmill._server.reply import Json
from tokenmill._server.served_model import ServedModel

_BodyT = TypeVar("_BodyT", bound=EncoderBody)
_InputsT = TypeVar("_InputsT", bound=InputsBody)
_MAX_INPUTS = 2048  # in one request, as at OpenAI
_MAX_TOKENS = 2**21  # of all its inputs
_MAX_VALUES = 2**24  # in one answer
_MANY_VALUES = 2**16  # which take over a few milliseconds to write


def _check_count(inputs: int, most: int = _MAX_INPUTS) -> None:
    if inputs > most:
        raise ApiError(400, f"there are {inputs} inputs: send at most {most}")


class Answer(abc.ABC, Generic[_BodyT]):
    """Made on a worker thread, since that tokenises."""

    body_type: type[_BodyT]
    id_prefix: ClassVar[str]
    list_name: ClassVar[str] = "data"

    def __init__(self, encoder: Encoder, model: ServedModel, sent: Json, caller: Caller) -> None:
        self._body = body = bodies.check(self.body_type, sent)
        self._encoder, self._model = encoder, model
        adapter = model._adapter or model.find_adapter(body.model)
        self._name = body.model if adapter else model.name
        given = {name: value for name, value in body if value is not None}
        options = {name: given[name] for name in given.keys() & EncodingOptions.__annotations__}
        if body.truncate:
            options.setdefault("truncate_prompt_tokens", -1)
        options |= {
            "lora_request": adapter,
            "cache_salt": caller.salt(body.cache_salt),
            "priority": model.priority(body.priority),
            "chat_template": model.settings.chat_template,
        }
        self.requests: list[EncodingRequest] = []
        self._tokens = 0
        self._work = self._start(EncodingOptions(**options))
        _check_count(self._work.size, encoder.max_queued or self._work.size)
        try:
            for batch in self._work.batches:
                self.requests += batch
                self._tokens += sum(len(request.prompt_token_ids) for request in batch)
                if self._tokens > _MAX_TOKENS:
                    raise ApiError(400, f"the inputs have over {_MAX_TOKENS} tokens together")
        except InputTooLongError as error:
            raise ApiError(400, str(error), code="context_length_exceeded") from None
        values = encoder.width * (self._tokens if encoder.per_token else len(self.requests))
        if values > _MAX_VALUES:
            raise ApiError(400, f"the answer has {values} values, and the limit is {_MAX_VALUES}")
        self.is_wordy = values > _MANY_VALUES

    @abc.abstractmethod
    def _start(self, options: EncodingOptions) -> Work: ...

    @abc.abstractmethod
    def _items(self, outputs: list[EncoderOutput]) -> Iterator[Json]: ...

    def whole(self) -> bytes:
        """Item by item, so that other threads get their turns."""
        head = {
            "id": self.id_prefix + secrets.token_hex(16),
            "object": "list",
            "created": int(time.time()),
            "model": self._name,
            "usage": {
                "prompt_tokens": self._tokens,
                "total_tokens": self._tokens,
                "prompt_tokens_details": {
                    "cached_tokens": sum(request.cached_tokens for request in self.requests)
                },
            },
        }
        items = self._items(list(self._work.results(self.requests)))
        listed = b",".join(to_json(item, inf_nan_mode="null") for item in items)
        return b'%b,"%b":[%b]}' % (to_json(head)[:-1], self.list_name.encode(), listed)


class _InputsAnswer(Answer[_InputsT]):
    def _inputs(self) -> list[Any]:
        body, model = self._body, self._model
        if (body.input is None) == (body.messages is None):
            raise invalid("input", "is required, or messages in its place")
        if body.input is None:
            sent: Json = {"messages": body.messages, "add_generation_prompt": False}
            sent["chat_template_kwargs"] = model.settings.chat_template_kwargs
            template = model.tokenizer._choose_template(model.settings.chat_template, False)
            chat = bodies.check(bodies.ChatBody, sent)
            if (text := conversation.render(chat, model.facts, template, None)).media:
                raise invalid("messages", "cannot hold images here: encoders take only text")
            return [text]
        is_one = isinstance(body.input, str) or isinstance(body.input[0], int)
        inputs: list[Any] = [body.input] if is_one else list(body.input)
        _check_count(len(inputs))
        return [one if isinstance(one, str) else self._from_ids(one) for one in inputs]

    def _from_ids(self, ids: list[int]) -> list[int] | str:
        before, after = self._model.tokenizer._framing
        is_framed = ids[: len(before)] == before and ids[len(ids) - len(after) :] == after
        if (adds := self._body.add_special_tokens) is None:
            return self._from_unstated_ids(ids, is_framed)
        return before + ids + after if adds and not is_framed else ids

    def _from_unstated_ids(self, ids: list[int], is_framed: bool) -> list[int] | str:
        if not is_framed:
            raise invalid("input", "has token ids without special tokens: state add_special_tokens")
        return ids


def _vector(output: EncoderOutput, body: EmbeddingsBody) -> Any:
    if body.encoding_format == "base64":
        return base64.b64encode(output.logits.astype("<f4")).decode()
    return output.logits.tolist()


class Embeddings(_InputsAnswer[EmbeddingsBody]):
    body_type = EmbeddingsBody
    id_prefix = "embd-"

    def _start(self, options: EncodingOptions) -> Work:
        return self._encoder.embed(self._inputs(), options)

    def _from_unstated_ids(self, ids: list[int], is_framed: bool) -> list[int] | str:
        """Either vocabulary's ids would embed as noise if they were taken for the other's."""
        if is_framed and openai_ids.frame_no_text(*self._model.tokenizer._framing):
            return ids
        if self._model.settings.openai_token_ids:
            return openai_ids.text_of(ids)
        raise invalid(
            "input",
            "has token ids that may be another tokenizer's. If they are OpenAI's, start the server "
            "with --openai-token-ids, or send text (in LangChain, set "
            "check_embedding_ctx_length=False). If they are this model's, state add_special_tokens",
        )

    def _items(self, outputs: list[EncoderOutput]) -> Iterator[Json]:
        for index, output in enumerate(outputs):
            yield {"object": "embedding", "index": index, "embedding": _vector(output, self._body)}


class Pooling(_InputsAnswer[EmbeddingsBody]):
    """The model's own output, such as a reward, or logits for each token."""

    body_type = EmbeddingsBody
    id_prefix = "pool-"

    def _start(self, options: EncodingOptions) -> Work:
        return self._encoder.encode(self._inputs(), options)

    def _items(self, outputs: list[EncoderOutput]) -> Iterator[Json]:
        for index, output in enumerate(outputs):
            yield {"object": "pooling", "index": index, "data": _vector(output, self._body)}


class Classes(_InputsAnswer[ClassifyBody]):
    body_type = ClassifyBody
    id_prefix = "classify-"

    def _start(self, options: EncodingOptions) -> Work:
        return self._encoder.classify(self._inputs(), options)

    def _items(self, outputs: list[EncoderOutput]) -> Iterator[Json]:
        import numpy as np

        width = self._encoder.width
        labels = np.array(self._encoder.labels or [f"LABEL_{index}" for index in range(width)])
        for index, output in enumerate(outputs):
            label = labels[output.logits.argmax(axis=-1)].tolist()
            probs = output.outputs.probs
            yield {"index": index, "label": label, "probs": probs, "num_classes": width}


class Scores(Answer[ScoreBody]):
    body_type = ScoreBody
    id_prefix = "score-"

    def _start(self, options: EncodingOptions) -> Work:
        queries, documents = self._texts("queries", "text_1"), self._texts("documents", "text_2")
        return self._encoder.score(queries, documents, options)

    def _texts(self, name: str, alias: str) -> list[str]:
        given = [it for one in (name, alias) if (it := getattr(self._body, one)) is not None]
        if len(given) != 1:
            raise invalid(name, f"is required, or {alias} in its place")
        texts = given if isinstance(given[0], str) else list(given[0])
        _check_count(len(texts))
        return texts

    def _items(self, outputs: list[EncoderOutput]) -> Iterator[Json]:
        for index, output in enumerate(outputs):
            yield {"object": "score", "index": index, "score": output.outputs.score}


class Ranking(Answer[RerankBody]):
    body_type = RerankBody
    id_prefix = "rerank-"
    list_name = "results"

    def _start(self, options: EncodingOptions) -> Work:
        _check_count(len(self._body.documents))
        self._texts = [one if isinstance(one, str) else one.text for one in self._body.documents]
        documents = self._texts
        if most := self._body.max_tokens_per_doc:
            options.truncate_prompt_tokens = options.truncate_prompt_tokens or -1
            if most < self._encoder.limit:
                documents = [self._start_of(text, most) for text in documents]
        return self._encoder.score([self._body.query], documents, options)

    def _start_of(self, text: str, tokens: int) -> str:
        ids = self._model.tokenizer.encode(text, add_special_tokens=False)
        return self._model.tokenizer.decode(ids[:tokens]) if len(ids) > tokens else text

    def _items(self, outputs: list[EncoderOutput]) -> Iterator[Json]:
        # By logit, since a sigmoid rounds the best to 1.
        order = sorted(range(len(outputs)), key=lambda index: -outputs[index].logits.item())
        for index in order[: self._body.top_n or None]:
            item: Json = {"index": index, "relevance_score": outputs[index].outputs.score}
            if self._body.return_documents:
                item["document"] = {"text": self._texts[index]}
            yield item
