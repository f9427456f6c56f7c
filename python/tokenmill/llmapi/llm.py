"""The `LLM` class."""

from __future__ import annotations

import atexit
import copy
import gc
import os
import queue
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tokenmill import _core, _log
from tokenmill._encoders.encoder import Encoder
from tokenmill._encoders.loading import set_up_encoder
from tokenmill._encoders.methods import EncoderMethods
from tokenmill._encoders.outputs import EncoderOutput
from tokenmill._files import fetch_weights, find_model, find_vocabulary, lacks_weights
from tokenmill._guided.compiler import Compiler
from tokenmill._images.media import Media
from tokenmill._launch.parallel import serve_if_launched
from tokenmill._options.engine_config import engine_config
from tokenmill._options.generation_config import banned_sequences, sampling_defaults
from tokenmill._options.llm_args import KvCacheConfig, KvCacheRetentionConfig, LlmArgs
from tokenmill._options.lora import adapter_ref, listed_adapters
from tokenmill._options.quantization import require_fp8_used
from tokenmill._options.settings import refuse
from tokenmill._options.speculation import user_drafter
from tokenmill._request_output import RequestOutput
from tokenmill._requests.adapter_facts import AdapterFacts
from tokenmill._requests.dispatcher import Dispatcher
from tokenmill._requests.options import CallOptions, ModelFacts
from tokenmill._requests.progress import progress_bar
from tokenmill._requests.prompts import make_requests, per_prompt, split_inputs
from tokenmill._requests.records import Recorder, Records
from tokenmill._text.conversation import render_chat
from tokenmill._text.tokenizer import Conversation, Tokenizer
from tokenmill._text.tokenizer_files import load_tokenizer
from tokenmill._training.controls import WORKER_METHODS, Controls
from tokenmill.disaggregated_params import DisaggregatedParams
from tokenmill.errors import RequestError
from tokenmill.executor.request import (
    DEFAULT_REQUEST_PRIORITY,
    LoRARequest,
    PromptAdapterRequest,
    _check_id,
)
from tokenmill.inputs import PromptInputs
from tokenmill.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tokenmill._launch.ray import RayWorkers

__all__ = ["LLM", "EncoderOutput", "RequestOutput"]

_NOT_BUILT_OPTIONS = ("scheduling_params",)


class LLM(EncoderMethods, Controls):
    """A loaded model. Any thread or event loop may use it.

    `model` is a folder in Hugging Face's layout or a Hub id. The keywords are `LlmArgs`' fields.
    """

    _extra_config: ClassVar[dict[str, Any]] = {}  # for the engine, beyond what arguments set

    def __init__(self, model: str | os.PathLike[str], tokenizer: Any = None, **kwargs: Any) -> None:
        super().__init__()
        self.args = args = LlmArgs._from_mapping({"model": model, "tokenizer": tokenizer, **kwargs})
        serve_if_launched(vars(args))
        folder = find_model(args.model, args.revision, weights=False)
        loaded, why_no_tokenizer = _find_tokenizer(args, folder)
        defaults = sampling_defaults(folder) if args.generation_config == "auto" else {}
        banned = banned_sequences(folder)
        config = engine_config(args, folder, loaded) | self._extra_config
        encoding = set_up_encoder(args, folder, loaded, config)
        if args.load_format != "dummy":
            _fetch_weights(args, config)
        adapters = listed_adapters(args)

        self._workers = workers = _start_workers(args, config)
        try:
            self._dispatcher = Dispatcher(
                config, args.batched_logits_processor, user_drafter(args), args.seed
            )
        except BaseException:
            _stop(None, workers)
            raise
        # Also runs at exit, while Python can still finish a logits processor that is under way.
        self._finalizer = weakref.finalize(self, _stop, self._dispatcher, workers)
        if workers is not None:
            atexit.register(self._finalizer)  # After Ray's own handler, so that it runs before.
        self._info = info = self._dispatcher.engine.info()
        self._recorder = Recorder(self._dispatcher, config, info)
        self._model = ModelFacts(
            tokenizer=loaded,
            why_no_tokenizer=why_no_tokenizer,
            vocab_size=info["vocab_size"],
            routes_shape=(info["expert_layers"], info["experts_per_token"]),
            tokens_per_block=(args.kv_cache_config or KvCacheConfig()).tokens_per_block,
            sampling_defaults=defaults,
            banned_sequences=[word for word in banned if max(word) < info["vocab_size"]],
            return_perf_metrics=args.return_perf_metrics,
            compiler=Compiler(loaded, info["vocab_size"], info["end_tokens"]) if loaded else None,
            media=Media(folder, args, info),
        )
        self._adapters = AdapterFacts(
            self._model, folder, self._dispatcher.engine, info["end_tokens"]
        )
        self._encoder = encoding and Encoder(encoding, args, info, self._adapters.of)
        if self._encoder:
            info["max_seq_len"] = self._encoder.limit
        try:
            (args.kv_cache_config or KvCacheConfig())._refuse_sinks(info["attention_window"])
            require_fp8_used(args, info)
            self._model.media.check_settings()
            if args.guided_decoding_backend is not None:
                self._model.need_compiler("guided_decoding_backend").prepare()
            for adapter in adapters:
                self.load_lora_adapter(adapter)
        except BaseException:
            self.shutdown()  # A notebook keeps the traceback, which would keep the model.
            raise
        if args.guided_decoding_backend == "xgrammar":
            _log.info("guided_decoding_backend is 'xgrammar': llguidance stands in for it")
        if args.device == "auto":
            note = f" ({info['device_note']})" if info["device_note"] else ""
            _log.info(f"running on {info['device_name']} in {info['dtype']}{note}")
        if loaded is None and not args.skip_tokenizer_init and args.load_format != "dummy":
            _log.warning(f"{why_no_tokenizer}: prompts must be token ids, and outputs have no text")

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._model.tokenizer

    @property
    def info(self) -> dict[str, Any]:
        """What the engine settled on: device, types, limits, memory and start-up times."""
        return copy.deepcopy(self._info)

    def generate(
        self,
        inputs: PromptInputs | Sequence[PromptInputs],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        *,
        kv_cache_retention_config: KvCacheRetentionConfig
        | Sequence[KvCacheRetentionConfig | None]
        | None = None,
        cache_salt: str | Sequence[str | None] | None = None,
        priority: float | Sequence[float] = DEFAULT_REQUEST_PRIORITY,
        prompt_adapter_request: PromptAdapterRequest
        | Sequence[PromptAdapterRequest | None]
        | None = None,
        disaggregated_params: DisaggregatedParams
        | Sequence[DisaggregatedParams | None]
        | None = None,
        **not_built: None,
    ) -> Any:
        """One `RequestOutput` for one prompt, or a list of them, in order, for a list.

        Each option is one value for all prompts or a list with one for each.
        """
        _refuse_options(not_built)
        if not isinstance(use_tqdm, int | None):  # generate_async has lora_request in this place.
            raise TypeError(f"use_tqdm must be true or false, not a {type(use_tqdm).__name__}")
        self._dispatcher.refuse_in_processor("call generate")
        prompts, is_list = split_inputs(inputs)
        options = CallOptions(
            sampling_params,
            kv_cache_retention_config,
            cache_salt,
            priority,
            lora_request,
            prompt_adapter_request,
            disaggregated_params,
        )
        ended: queue.SimpleQueue[RequestOutput] = queue.SimpleQueue()
        requests = self._start(prompts, options, on_end=ended.put, name_index=is_list)
        try:
            with progress_bar("Generating", len(requests), show=use_tqdm) as count:
                for _ in requests:
                    if (request := ended.get()).error is not None:
                        where = f"prompt {requests.index(request)}: " if is_list else ""
                        raise RequestError(f"{where}{request.error}") from request._cause
                    count()
        except BaseException:
            self._abort(requests)
            raise
        return requests if is_list else requests[0]

    def generate_async(
        self,
        inputs: PromptInputs,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
        *,
        streaming: bool = False,
        kv_cache_retention_config: KvCacheRetentionConfig | None = None,
        cache_salt: str | None = None,
        priority: float = DEFAULT_REQUEST_PRIORITY,
        prompt_adapter_request: PromptAdapterRequest | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        **not_built: None,
    ) -> RequestOutput:
        """Submits one prompt and returns at once."""
        _refuse_options(not_built)
        prompts, is_list = split_inputs(inputs)
        if is_list and prompts:
            raise TypeError("generate_async takes one prompt: call it for each, or use generate")
        options = CallOptions(
            sampling_params,
            kv_cache_retention_config,
            cache_salt,
            priority,
            lora_request,
            prompt_adapter_request,
            disaggregated_params,
        )
        return self._start(prompts or [[]], options, streaming=streaming)[0]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """`generate` for a conversation, or a list of them, through the model's chat template."""
        self._need_generator()
        self._model.need_tokenizer("chat")
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message

        def render(conversation: Any, adapter: Any) -> Any:
            model = self._adapters.of(adapter)
            tokenizer = model.need_tokenizer("chat")
            text = render_chat(
                tokenizer,
                conversation,
                None,
                model.placeholder,
                tools=tools,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **(chat_template_kwargs or {}),
            )
            if text.media:
                return {"prompt": text, "mm_processor_kwargs": mm_processor_kwargs}
            ids = tokenizer.encode(text, add_special_tokens=False)
            return {"prompt": text, "prompt_token_ids": ids}

        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        is_list = isinstance(first, list | tuple)
        adapters = per_prompt(
            "lora_request", options.get("lora_request"), len(messages) if is_list else 1
        )
        if not is_list:
            return self.generate(
                render(messages, adapters[0]), sampling_params, use_tqdm, **options
            )
        prompts = []
        for index, conversation in enumerate(messages):
            try:
                prompts.append(render(conversation, adapters[index]))
            except ValueError as error:
                raise ValueError(f"conversation {index}: {error}") from error.__cause__
        return self.generate(prompts, sampling_params, use_tqdm, **options)

    def load_lora_adapter(self, lora_request: LoRARequest) -> None:
        """Reads an adapter into the host's cache now. Requests may then give its id alone."""
        adapter = adapter_ref(lora_request)
        self._adapters.of(lora_request)  # Its tokenizer is read now too.
        self._dispatcher.engine.load_adapter(adapter)

    def unload_lora_adapter(self, lora_int_id: int) -> None:
        """Forgets an id. Requests that were accepted keep its adapter."""
        _check_id(lora_int_id)
        self._dispatcher.engine.unload_adapter(lora_int_id)
        self._adapters.forget(lora_int_id)

    def list_lora_adapters(self) -> list[dict[str, Any]]:
        """Each known adapter's id, path, rank and size, and which caches hold it."""
        adapters = self._dispatcher.engine.adapters()
        return [adapter | {"path": os.fsdecode(adapter["path"])} for adapter in adapters]

    def get_stats(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """One record for each step since the last call, waiting for the first."""
        return self._recorder.stats(timeout).get_results()

    def get_stats_async(self, timeout: float | None = 2) -> Records:
        return self._recorder.stats(timeout)

    def get_kv_cache_events(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """The changes to the reusable blocks since the last call, waiting for the first."""
        return self._recorder.events(timeout).get_results()

    def get_kv_cache_events_async(self, timeout: float | None = 2) -> Records:
        return self._recorder.events(timeout)

    def collective_rpc(
        self,
        method: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        non_block: bool = False,
        unique_reply_rank: int | None = None,
        target_ranks: int | Sequence[int] | None = None,
    ) -> list[Any]:
        """Calls a method of every Ray worker, or of the ranks named, and lists the results.

        With `non_block` it lists Ray's references to them at once. The methods that TensorRT-LLM's
        workers have for trainers act on the whole engine, and need no Ray.
        """
        if unique_reply_rank is not None and target_ranks is not None:
            raise ValueError("give unique_reply_rank or target_ranks, not both")
        if method in WORKER_METHODS and not (self._workers and self._workers.has(method)):
            if non_block or target_ranks is not None:
                raise ValueError(f"{method} takes neither non_block nor target_ranks")
            WORKER_METHODS[method](self, *args, **(kwargs or {}))
            return [None] * (len(self._info["ranks"]) if unique_reply_rank is None else 1)
        if self._workers is None:
            raise ValueError("collective_rpc needs orchestrator_type='ray'")
        chosen = target_ranks if unique_reply_rank is None else unique_reply_rank
        ranks = [chosen] if isinstance(chosen, int) else chosen
        return self._workers.call(method, args, kwargs or {}, ranks, wait=not non_block)

    _collective_rpc = collective_rpc

    def shutdown(self) -> None:
        """Cancels open requests and frees the model. Results stay readable."""
        self._dispatcher.refuse_in_processor("shut the LLM down")
        _stop(self._dispatcher, self._workers)
        self._finalizer.detach()
        self._adapters.close()
        self._model.media.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _start(
        self,
        prompts: list[Any],
        options: CallOptions,
        *,
        streaming: bool = False,
        on_end: Callable[[RequestOutput], None] | None = None,
        name_index: bool = False,
    ) -> list[RequestOutput]:
        """Submits all the prompts or none."""
        self._need_generator()
        # The garbage collector would walk a long list's tokens again and again, and take most of
        # the time.
        pause = len(prompts) > 1000 and gc.isenabled()
        try:
            if pause:
                gc.disable()
            requests = make_requests(self._adapters.of, prompts, options, streaming)
            self._dispatcher.submit(requests, self, on_end)
        except (ValueError, TypeError, NotImplementedError) as error:
            if found := re.match(r"request (\d+): ", str(error)):
                where = f"prompt {found[1]}: " if name_index else ""
                error.args = (where + str(error)[found.end() :],)
            raise
        finally:
            if pause:
                gc.enable()
        return requests

    def _abort(self, requests: list[RequestOutput]) -> None:
        if ids := [request.request_id for request in requests if request._dispatcher]:
            self._dispatcher.engine.cancel(ids, None)


def _fetch_weights(args: LlmArgs, config: dict[str, Any]) -> None:
    """Of the model and its drafter, once the engine has seen that it can use them."""
    models = [(args.model, Path(os.fsdecode(config["model"])))]
    if args.speculative_config and (folder := config["speculation"].get("model")):
        name = args.speculative_config.speculative_model or ""
        models.append((name, Path(os.fsdecode(folder))))
    if lacking := [one for one in models if lacks_weights(*one)]:
        _core.check_model(config)
    for source, folder in lacking:
        fetch_weights(source, folder)


def _start_workers(args: LlmArgs, config: dict[str, Any]) -> RayWorkers | None:
    if args.orchestrator_type != "ray":
        return None
    from tokenmill._launch.ray import RayWorkers

    return RayWorkers(config, args.ray_worker_extension_cls, args.ray_placement_config)


def _stop(dispatcher: Dispatcher | None, workers: RayWorkers | None) -> None:
    if dispatcher is not None:
        dispatcher.shutdown()
    if workers is not None:
        workers.stop()


def _refuse_options(others: Mapping[str, Any]) -> None:
    for name in others:
        if name not in _NOT_BUILT_OPTIONS:
            known = name in SamplingParams.__dataclass_fields__
            hint = f"; pass SamplingParams({name}=...)" if known else ""
            raise TypeError(f"unexpected keyword argument {name!r}{hint}")
    for name, value in others.items():
        if any(item is not None for item in (value if isinstance(value, list) else [value])):
            refuse(name)


def _find_tokenizer(args: LlmArgs, folder: Path) -> tuple[Tokenizer | None, str]:
    """The tokenizer, or why there is none."""
    if args.skip_tokenizer_init:
        return None, "skip_tokenizer_init is set"
    mistral = args.tokenizer_mode == "mistral"
    if args.tokenizer is not None or args.tokenizer_revision is not None:
        source = args.model if args.tokenizer is None else args.tokenizer
        return load_tokenizer(source, args.tokenizer_revision, mistral=mistral), ""
    if mistral or find_vocabulary(folder):
        return load_tokenizer(folder, None, mistral=mistral), ""
    return None, f"{folder} has no tokenizer.json, tokenizer.model or tekken.json"
