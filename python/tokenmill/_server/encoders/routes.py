"""The routes of a model that embeds, reranks or classifies."""

import functools
from typing import Any

from fastapi import Request, Response

from tokenmill._server.encoders import answers, openai_ids
from tokenmill._server.errors import ApiError
from tokenmill._server.service import Route, Service

_PATHS: dict[str, type[answers.Answer[Any]]] = {
    "/v1/embeddings": answers.Embeddings,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), answers.Ranking),
    **dict.fromkeys(("/v1/score", "/score"), answers.Scores),
    "/classify": answers.Classes,
    "/pooling": answers.Pooling,
}


def encoder_routes(service: Service) -> list[Route]:
    if service.settings.openai_token_ids:
        if service.llm._encoder is None:
            raise ValueError("--openai-token-ids is for /v1/embeddings, and this model generates")
        openai_ids.load_vocabulary()

    async def encode(kind: type[answers.Answer[Any]], request: Request) -> Response:
        caller, model = service.caller(request), service.model
        if (encoder := service.llm._encoder) is None:
            advice = "serve an embedding model or a reranker, or give --encode-only"
            raise ApiError(400, f"{model.name} is loaded to generate text: {advice}")
        answer = await service.read(
            request, lambda sent: kind(encoder, model.named_in(sent), sent, caller)
        )
        await service.run(request, answer.requests)
        data = await service.in_thread(answer.whole, slow=answer.is_wordy)
        return Response(data, media_type="application/json")

    return [("POST", path, functools.partial(encode, kind)) for path, kind in _PATHS.items()]


def require_generator(service: Service) -> None:
    if encoder := service.llm._encoder:
        paths = "/v1/rerank, /v1/score or /classify" if encoder.classifies else "/v1/embeddings"
        raise ApiError(400, f"{service.model.name} is an encoder and cannot generate: use {paths}")
