"""The routes."""

import functools
import time

from fastapi import FastAPI, Request, Response

import tokenmill
from tokenmill import SamplingParams
from tokenmill._server import bodies
from tokenmill._server.agents.routes import agent_routes
from tokenmill._server.app import build_app
from tokenmill._server.chat_reply import ChatReply
from tokenmill._server.completion_reply import CompletionReply
from tokenmill._server.departure import while_connected
from tokenmill._server.encoders.routes import encoder_routes, require_generator
from tokenmill._server.errors import ApiError, invalid
from tokenmill._server.metrics import MEDIA_TYPE, asks_for_text
from tokenmill._server.reply import Json
from tokenmill._server.responses import ReplyResponse, json_response
from tokenmill._server.service import Route, Service
from tokenmill._server.tokenizing import tokenize
from tokenmill._server.trainer_routes import trainer_routes


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._model = service.model
        self._started = int(time.time())

    async def health(self, request: Request) -> Response:
        self._service.check_health()
        return Response()

    async def health_generate(self, request: Request) -> Response:
        self._service.caller(request)
        self._service.check_health()
        if encoder := self._service.llm._encoder:
            await self._service.run(request, encoder.probe())
            return Response()
        probe = self._service.llm.generate_async([0], SamplingParams(max_tokens=1))
        try:
            await while_connected(request, probe.aresult())
        finally:
            probe.abort()
        self._service.check_health()
        return Response()

    async def version(self, request: Request) -> Response:
        return json_response({"version": tokenmill.__version__})

    async def models(self, request: Request) -> Response:
        self._service.caller(request)
        name = request.path_params.get("name")
        if name is not None:
            adapter = self._model.find_adapter(name)
            return json_response(self._card(name, is_adapter=adapter is not None))
        cards = [self._card(name, is_adapter=False) for name in self._model.settings.model_names]
        cards += [self._card(name, is_adapter=True) for name in self._model.adapters.names()]
        return json_response({"object": "list", "data": cards})

    def _card(self, name: str, is_adapter: bool) -> Json:
        card = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenmill",
            "max_model_len": self._model.max_seq_len,
        }
        return card | {"parent": self._model.name} if is_adapter else card

    async def load_adapter(self, request: Request) -> Response:
        self._service.require_operator(request)
        body = await self._service.read(
            request, lambda sent: bodies.check(bodies.LoadAdapterBody, sent)
        )
        load = functools.partial(self._model.adapters.load, body.lora_name, body.lora_path)
        await self._service.in_thread(load, slow=True)
        return json_response(self._card(body.lora_name, is_adapter=True))

    async def unload_adapter(self, request: Request) -> Response:
        def answer(sent: Json) -> Response:
            name = bodies.check(bodies.UnloadAdapterBody, sent).lora_name
            self._model.adapters.unload(name)
            return json_response({"id": name, "object": "model", "deleted": True})

        self._service.require_operator(request)
        return await self._service.read(request, answer)

    async def generate(self, kind: type[ChatReply | CompletionReply], request: Request) -> Response:
        caller = self._service.caller(request)
        require_generator(self._service)
        reply = await self._service.read(
            request, lambda sent: kind(self._model.named_in(sent), sent, caller)
        )
        return ReplyResponse(self._service, reply)

    async def tokenize(self, request: Request) -> Response:
        caller = self._service.caller(request)
        return await self._service.read(
            request, lambda sent: json_response(tokenize(self._model, sent, caller))
        )

    async def detokenize(self, request: Request) -> Response:
        def answer(sent: Json) -> Response:
            body = bodies.check(bodies.DetokenizeBody, sent)
            self._model.check(body)
            model = self._model.named_in(sent)
            if (top := max(body.tokens, default=0)) >= (size := model.facts.vocab_size):
                raise invalid("tokens", f"has {top}: ids go from 0 to {size - 1}")
            if len(body.tokens) > (limit := self._model.max_seq_len):
                raise invalid("tokens", f"has {len(body.tokens)} ids, and the limit is {limit}")
            text = model.tokenizer.decode(body.tokens, body.skip_special_tokens)
            return json_response({"prompt": text})

        self._service.caller(request)
        return await self._service.read(request, answer)

    async def metrics(self, request: Request) -> Response:
        """TensorRT-LLM has each step's statistics here, and vLLM has Prometheus's text."""
        answer = self.prometheus if asks_for_text(request.headers) else self.iterations
        response = await answer(request)
        response.headers["vary"] = "accept"
        return response

    async def iterations(self, request: Request) -> Response:
        self._service.keys.require_observer(request.headers)
        llm = self._service.llm
        if not (llm.args.enable_iter_perf_stats or llm.args.enable_iter_req_stats):
            raise ApiError(404, "/metrics is off: enable_iter_perf_stats is false")
        return await self._service.in_thread(lambda: json_response(llm.get_stats(0)), slow=True)

    async def prometheus(self, request: Request) -> Response:
        self._service.keys.require_observer(request.headers)
        return Response(self._service.metrics.text(), media_type=MEDIA_TYPE)

    async def cache_events(self, request: Request) -> Response:
        self._service.require_operator(request)
        llm = self._service.llm
        if not (llm.args.kv_cache_config and llm.args.kv_cache_config.event_buffer_max_size):
            raise ApiError(404, "/kv_cache_events needs kv_cache_config.event_buffer_max_size")
        return await self._service.in_thread(
            lambda: json_response(llm.get_kv_cache_events(0)), slow=True
        )


def make_app(service: Service, replica: int | None = None) -> FastAPI:
    """A family of routes is a function from the service to a part of the table."""
    routes = _Routes(service)
    table: list[Route] = [
        ("POST", "/v1/chat/completions", functools.partial(routes.generate, ChatReply)),
        ("POST", "/v1/completions", functools.partial(routes.generate, CompletionReply)),
        *agent_routes(service, routes.generate),
        *encoder_routes(service),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.models),
        ("POST", "/v1/load_lora_adapter", routes.load_adapter),
        ("POST", "/v1/unload_lora_adapter", routes.unload_adapter),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
        ("GET", "/health", routes.health),
        ("GET", "/health_generate", routes.health_generate),
        ("GET", "/version", routes.version),
        ("GET", "/metrics", routes.metrics),
        ("GET", "/prometheus/metrics", routes.prometheus),
        ("POST", "/kv_cache_events", routes.cache_events),
        *trainer_routes(service),
    ]
    return build_app(table, service.metrics.refused, service.settings, replica)
