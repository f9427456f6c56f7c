"""An encoder's tasks, as requests for the engine and a way to read their results."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

from tokenmill._encoders.loading import EncoderSetup
from tokenmill._encoders.options import EncodingOptions
from tokenmill._encoders.outputs import EncoderOutput, EncodingRequest, PoolingOutput
from tokenmill._encoders.qwen3_reranker import OPENING
from tokenmill._encoders.scores import ACTIVATIONS, SIMILARITIES, Array, softmax
from tokenmill._encoders.tokens import Framer, Input, Pair, Tokens
from tokenmill._options.llm_args import LlmArgs
from tokenmill._options.lora import adapter_ref
from tokenmill._requests.options import ModelFacts, _cache
from tokenmill._requests.prompts import _read_prompt
from tokenmill._text.control_tokens import ChatPrompt
from tokenmill._text.tokenizer import check_text

# The engine starts on a small batch while the next ones, each twice as large, are tokenised.
_FIRST_BATCH = 32  # inputs
_BATCH_TOKENS = 2**17  # at which they stop growing


# From all requests in their order, each of which has ended when it is taken.
Results: TypeAlias = Callable[[Iterable[EncodingRequest]], Iterable[EncoderOutput]]


class Work(NamedTuple):
    """The fault of one input starts with its name, such as "input 3: "."""

    size: int  # requests
    batches: Iterator[list[EncodingRequest]]  # tokenised as they are taken
    results: Results


class Encoder:
    """Any thread may use it."""

    def __init__(
        self,
        setup: EncoderSetup,
        args: LlmArgs,
        info: Mapping[str, Any],
        model_of: Callable[[Any], ModelFacts],
    ) -> None:
        """`model_of` takes a request's adapter, or None."""
        self._setup = setup
        self._conventions = setup.conventions
        self._model_of = model_of
        self._auto_truncate = args.auto_truncate
        self.max_queued = args.scheduler_config.max_queued_requests if args.scheduler_config else 0
        about = info["encoder"]
        self.classifies: bool = about["classifies"]
        self.per_token: bool = about["pooling"] == ["none"]
        self.width: int = about["width"]
        self.labels: list[str] = about["labels"]
        self._pools_instruction: bool = about["pools_prompt"]
        takes_chunks = args.enable_chunked_prefill and not about["bidirectional"]
        limits = [
            info["max_seq_len"],
            args.max_seq_len or setup.conventions.max_length,
            args.max_input_len,
            None if takes_chunks else info["max_num_tokens"],
        ]
        self.limit: int = min(filter(None, limits))

    def encode(
        self,
        inputs: Sequence[Any],
        options: EncodingOptions,
        token_types: list[int] | None = None,
    ) -> Work:
        """What the model gives, as it is. `token_types` are packed over the inputs."""
        batches = self._batches(inputs, options)
        if token_types is not None:
            batches = iter([_with_types(list(itertools.chain(*batches)), token_types)])
        return Work(len(inputs), batches, self._reader(ACTIVATIONS["Identity"]))

    def probe(self) -> list[EncodingRequest]:
        """The least work that shows that the engine runs."""
        return next(self._batches([[0]], EncodingOptions(cache_salt="probe")))

    def embed(self, inputs: Sequence[Any], options: EncodingOptions) -> Work:
        if self.classifies:
            raise ValueError("this model gives logits, not embeddings: use score or classify")
        if self.per_token:
            raise ValueError("this model gives a vector for each token: set pooling, or use encode")
        return self.encode(inputs, options)

    def classify(self, inputs: Sequence[Any], options: EncodingOptions) -> Work:
        if not self.classifies:
            raise ValueError("this model gives embeddings, and has no head to classify with")
        problem = self._conventions.problem_type
        if problem == "regression" or not options.use_activation:
            activation = ACTIVATIONS["Identity"]
        elif self.width == 1:
            activation = ACTIVATIONS[self._conventions.score_activation]
        else:
            is_multiple = problem == "multi_label_classification"
            activation = ACTIVATIONS["Sigmoid"] if is_multiple else softmax
        return Work(len(inputs), self._batches(inputs, options), self._reader(activation))

    def score(self, queries: list[str], documents: list[str], options: EncodingOptions) -> Work:
        """One query with every document, or each query with its own."""
        if len(queries) not in (1, len(documents)):
            raise ValueError(
                f"there are {len(queries)} queries for {len(documents)} documents: give one, or "
                "one for each"
            )
        if self.per_token or (self.classifies and self.width != 1):
            given = "a result for each token" if self.per_token else f"{self.width} logits"
            raise ValueError(f"a score is one number, and this model gives {given}: use classify")
        if not self.classifies:
            return self._compare(queries, documents, options)
        if self._setup.pair_template and any(one.startswith(OPENING) for one in queries):
            raise ValueError("the query holds the reranker's prompt, which is added: send it plain")
        pairs = list(zip(itertools.cycle(queries), documents, strict=False))
        name = self._conventions.score_activation if options.use_activation else "Identity"
        return Work(len(pairs), self._batches(pairs, options), self._reader(ACTIVATIONS[name]))

    def _compare(self, queries: list[str], documents: list[str], options: EncodingOptions) -> Work:
        """By their embeddings. The call's instruction is the queries'."""
        if self._setup.is_guessed:
            raise ValueError(
                "nothing says how this causal model scores: load it with score_tokens, such as "
                "['yes', 'no'], if it is a reranker, or with pooling if it embeds"
            )
        similarity = SIMILARITIES[self._conventions.similarity]

        def named(*names: str) -> EncodingOptions:
            name = next((one for one in names if one in self._conventions.instructions), None)
            return dataclasses.replace(options, instruction=None, prompt_name=name)

        def results(ended: Iterable[EncodingRequest]) -> list[EncoderOutput]:
            import numpy as np

            requests = list(ended)
            outputs = []
            for document, query in zip(requests[:count], itertools.cycle(requests[count:])):
                score = np.array([similarity(query.values(False), document.values(False))], "f4")
                ids = query.prompt_token_ids + document.prompt_token_ids
                cached = query.cached_tokens + document.cached_tokens
                outputs.append(EncoderOutput(score, ids, None, PoolingOutput(score), cached))
            return outputs

        def batches() -> Iterator[list[EncodingRequest]]:
            """Only one, so that no update of the weights comes between a query and a document."""
            is_given = options.instruction is not None or options.prompt_name is not None
            parts = itertools.chain(
                self._batches(documents, named("document", "passage", "corpus"), "document"),
                self._batches(queries, options if is_given else named("query"), "query"),
            )
            yield list(itertools.chain.from_iterable(parts))

        count = len(documents)
        return Work(count + len(queries), batches(), results)

    def _reader(self, activation: Callable[[Array], Array]) -> Results:
        def read(request: EncodingRequest) -> EncoderOutput:
            values = request.values(self.per_token)
            outputs = PoolingOutput(activation(values))
            ids, cached = request.prompt_token_ids, request.cached_tokens
            return EncoderOutput(values, ids, request.prompt, outputs, cached)

        return lambda requests: map(read, requests)

    def _batches(
        self, inputs: Sequence[Any], options: EncodingOptions, name: str = "input"
    ) -> Iterator[list[EncodingRequest]]:
        model = self._model_of(options.lora_request)
        framer = self._framer(model, options)
        shared = self._settings(options)
        takes_ids = not (options.instruction or options.prompt_name)

        def request(text: str | None, tokens: Tokens) -> EncodingRequest:
            if not tokens.ids:
                raise ValueError("it is empty")
            settings = _changed(shared, token_types=tokens.types) if tokens.types else shared
            if tokens.instructed and not self._pools_instruction:
                settings = _changed(settings, prompt_tokens=framer.instruction_length)
            return EncodingRequest(text, tokens.ids, settings)

        start, size = 0, _FIRST_BATCH
        while start < len(inputs):
            read: list[tuple[str | None, Input]] = []
            requests: list[EncodingRequest] = []
            with _naming(name, start, read):
                for one in inputs[start : start + size]:
                    read.append(_read_input(one, model, takes_ids))
            with _naming(name, start, requests):
                for (text, _), tokens in zip(read, framer([it for _, it in read]), strict=True):
                    requests.append(request(text, tokens))
            yield requests
            longest = max(len(one.prompt_token_ids) for one in requests)
            start, size = start + size, min(2 * size, max(_FIRST_BATCH, _BATCH_TOKENS // longest))

    def _framer(self, model: ModelFacts, options: EncodingOptions) -> Framer:
        conventions, keep = self._conventions, options.truncate_prompt_tokens
        if keep is not None and keep > self.limit:
            raise ValueError(f"truncate_prompt_tokens is {keep}, and the limit is {self.limit}")
        instruction = options.instruction
        if (name := options.prompt_name) is not None:
            if name not in conventions.instructions:
                known = ", ".join(conventions.instructions) or "none; give instruction instead"
                raise ValueError(f"prompt_name is {name[:100]!r}, and the model has {known}")
            instruction = conventions.instructions[name]
        check_text(instruction or "")
        pair_template, text_template = options.chat_template or self._setup.pair_template, None
        if model.tokenizer and conventions.messages and not self._setup.pair_template:
            text_template = model.tokenizer._choose_template(options.chat_template, False)
        return Framer(
            model.tokenizer,
            conventions,
            limit=keep if keep and keep > 0 else self.limit,
            truncates=keep is not None or self._auto_truncate,
            instruction=conventions.default_instruction if instruction is None else instruction,
            add_special_tokens=options.add_special_tokens,
            text_template=text_template,
            pair_template=pair_template or text_template,
        )

    def _settings(self, options: EncodingOptions) -> dict[str, Any]:
        """The core's Request."""
        dimensions = options.dimensions
        if self.classifies:
            for name in ("dimensions", "normalize"):
                if getattr(options, name) is not None:
                    raise ValueError(f"{name} is for embeddings, and this model gives logits")
        elif dimensions is None:
            dimensions = min(self._conventions.dimensions or self.width, self.width)
        elif dimensions > self.width:
            raise ValueError(f"dimensions is {dimensions}, and the model has {self.width}")
        lora = options.lora_request
        return {
            "encoding": {"dimensions": dimensions, "normalize": options.normalize},
            "priority": options.priority,
            "cache": _cache(None, options.cache_salt),
            "adapter": None if lora is None else adapter_ref(lora),
            "logits_processor": False,
            "may_end_thinking": False,
            "make_constraint": None,
        }


@contextlib.contextmanager
def _naming(name: str, first: int, done: Sized) -> Iterator[None]:
    """A fault is that of the input after those that are `done`."""
    try:
        yield
    except (ValueError, TypeError, NotImplementedError) as error:
        error.args = (f"{name} {first + len(done)}: {error}",)
        raise


def _read_input(one: Any, model: ModelFacts, takes_ids: bool) -> tuple[str | None, Input]:
    """Its text to show, and what the model is to read."""
    if isinstance(one, tuple | list) and len(one) == 2 and isinstance(one[0], str):
        model.need_tokenizer("a pair of texts")
        pair: Pair = (one[0], one[1])
        for text in pair:
            check_text(text)
        return None, pair
    shown, ids = _read_prompt(one)
    if not takes_ids and (ids is not None or isinstance(shown, ChatPrompt)):
        raise ValueError("an instruction goes with plain text, not with token ids or messages")
    if ids is not None:
        return shown, ids
    assert shown is not None
    model.need_tokenizer("a text")
    check_text(shown)
    return shown, shown


def _changed(settings: dict[str, Any], **encoding: Any) -> dict[str, Any]:
    return settings | {"encoding": settings["encoding"] | encoding}


def _with_types(requests: list[EncodingRequest], types: list[int]) -> list[EncodingRequest]:
    if len(types) != (total := sum(len(one.prompt_token_ids) for one in requests)):
        raise ValueError(f"token_type_ids has {len(types)} entries for {total} tokens")
    rest = iter(types)
    for request in requests:
        own = list(itertools.islice(rest, len(request.prompt_token_ids)))
        request._core_settings = _changed(request._core_settings, token_types=own)
    return requests
