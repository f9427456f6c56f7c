"""The methods of `LLM` for a model that encodes."""

from __future__ import annotations

import queue
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tokenmill._encoders.encoder import Encoder, Work
from tokenmill._encoders.options import EncodingOptions
from tokenmill._encoders.outputs import EncoderOutput, EncodingRequest
from tokenmill._encoders.scores import Array
from tokenmill._requests.dispatcher import Dispatcher
from tokenmill._requests.progress import progress_bar
from tokenmill._requests.prompts import split_inputs
from tokenmill.errors import Error, RequestError

_FEW = 32  # requests, which end before a progress bar could be read
_Result = TypeVar("_Result")


class EncoderMethods:
    """`options` are the fields of `EncodingOptions`."""

    _dispatcher: Dispatcher
    _encoder: Encoder | None

    def encode(
        self,
        inputs: Any,
        add_special_tokens: bool = True,
        return_raw_logits: bool = False,
        *,
        token_type_ids: Any = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> Any:
        """The model's own output: one `EncoderOutput` for one input, or a list for a list.

        An input is a text, a pair of texts or token ids. `token_type_ids` has one entry for each
        token of all the inputs. `return_raw_logits` gives one array, with a row for each input, or
        for each token if nothing is pooled.
        """
        import numpy as np

        encoder = self._need_encoder("encode")
        items, is_list = split_inputs(inputs)
        checked = _options(options | {"add_special_tokens": add_special_tokens})
        types = None if token_type_ids is None else np.hstack(list(token_type_ids)).tolist()
        work = encoder.encode(items, checked, types)
        if return_raw_logits:
            return self._collect(work, use_tqdm, lambda outputs: _stacked(outputs, encoder.width))
        outputs = self._run(work, use_tqdm)
        return outputs if is_list else outputs[0]

    def embed(self, inputs: Any, *, use_tqdm: bool = True, **options: Any) -> list[EncoderOutput]:
        """A list, also for one input, as in vLLM. Each has `outputs.embedding`."""
        work = self._need_encoder("embed").embed(split_inputs(inputs)[0], _options(options))
        return self._run(work, use_tqdm)

    def classify(
        self, inputs: Any, *, use_tqdm: bool = True, **options: Any
    ) -> list[EncoderOutput]:
        """A list whose items have `outputs.probs`, one for each label."""
        work = self._need_encoder("classify").classify(split_inputs(inputs)[0], _options(options))
        return self._run(work, use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[EncoderOutput]:
        """A list with `outputs.score` for each document, against the one query or its own."""
        texts = _texts("queries", queries), _texts("documents", documents)
        return self._run(self._need_encoder("score").score(*texts, _options(options)), use_tqdm)

    def _need_encoder(self, method: str) -> Encoder:
        if self._encoder is None:
            raise Error(f"{method} needs an encoder: load the model with encode_only=True")
        return self._encoder

    def _need_generator(self) -> None:
        if self._encoder is not None:
            raise Error(
                "an encoder cannot generate: use embed, score, classify or encode, or load a "
                "causal model with encode_only=False"
            )

    def _run(self, work: Work, use_tqdm: bool) -> list[EncoderOutput]:
        return self._collect(work, use_tqdm, list)

    def _collect(
        self, work: Work, use_tqdm: bool, collect: Callable[[Iterable[EncoderOutput]], _Result]
    ) -> _Result:
        requests: list[EncodingRequest] = []
        ended: queue.SimpleQueue[EncodingRequest] = queue.SimpleQueue()
        try:
            with progress_bar("Encoding", work.size, show=use_tqdm and work.size > _FEW) as count:
                for batch in work.batches:
                    try:
                        self._dispatcher.submit(batch, self, ended.put)
                    except (ValueError, TypeError, NotImplementedError) as error:
                        _name_input(error, first=len(requests))
                        raise
                    requests += batch
                return collect(work.results(_in_order(requests, ended, count)))
        except BaseException:
            if ids := [request.request_id for request in requests if request._dispatcher]:
                self._dispatcher.engine.cancel(ids, None)
            raise


def _in_order(
    requests: list[EncodingRequest],
    ended: queue.SimpleQueue[EncodingRequest],
    count: Callable[[], object],
) -> Iterator[EncodingRequest]:
    """Each once it has ended, so that results are read while the engine works on the rest."""
    seen: set[EncodingRequest] = set()
    for request in requests:
        while request not in seen:
            if (one := ended.get()).error is not None:
                raise RequestError(f"input {requests.index(one)}: {one.error}") from one._cause
            seen.add(one)
            count()
        yield request


def _stacked(outputs: Iterable[EncoderOutput], width: int) -> Array:
    """`width` is for no outputs at all."""
    import numpy as np

    values = bytearray()
    for output in outputs:
        values += output.logits.data
        width = output.logits.shape[-1]
    return np.frombuffer(values, np.float32).reshape(-1, width)


def _name_input(error: Exception, first: int) -> None:
    """The core counts requests from the start of their batch."""
    renamed = re.sub(r"^request (\d+): ", lambda at: f"input {first + int(at[1])}: ", str(error))
    error.args = (renamed,)


def _options(given: dict[str, Any]) -> EncodingOptions:
    return EncodingOptions._from_mapping(given)


def _texts(name: str, given: Any) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name} must be text, and item {index} is {type(text).__name__}")
    return texts
