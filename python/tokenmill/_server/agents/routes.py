"""OpenAI's Responses API and Anthropic's Messages API, which coding agents speak."""

import functools
from collections.abc import Awaitable, Callable

from fastapi import Request, Response

from tokenmill._server import bodies
from tokenmill._server.agents.messages_body import CountBody
from tokenmill._server.agents.messages_reply import MessagesReply
from tokenmill._server.agents.reply import AgentReply
from tokenmill._server.agents.request import AgentBody
from tokenmill._server.agents.responses_body import ResponsesBody
from tokenmill._server.agents.responses_reply import ResponsesReply, StreamedOverflowError
from tokenmill._server.chat_reply import prompt_tokens
from tokenmill._server.keys import Caller
from tokenmill._server.reply import Json
from tokenmill._server.responses import json_response
from tokenmill._server.service import Handler, Route, Service


def agent_routes(
    service: Service, generate: Callable[[type[AgentReply], Request], Awaitable[Response]]
) -> list[Route]:
    """`generate` is what answers chat's requests."""

    async def responses(request: Request) -> Response:
        try:
            return await generate(ResponsesReply, request)
        except StreamedOverflowError as overflow:
            service.metrics.refused.labels(400).inc()
            return Response(overflow.events, media_type="text/event-stream")

    def counter(kind: type[AgentBody], **head: str) -> Handler:
        def count(caller: Caller, sent: Json) -> Response:
            model, body = service.model.named_in(sent), bodies.check(kind, sent)
            model.check(body)
            if isinstance(body, ResponsesBody):
                body.recall(model.responses, caller, sent)
            tokens = prompt_tokens(
                model, bodies.check(bodies.ChatBody, body.as_chat(model)), caller
            )
            return json_response({**head, "input_tokens": len(tokens)})

        async def answer(request: Request) -> Response:
            return await service.read(request, functools.partial(count, service.caller(request)))

        return answer

    input_tokens = counter(ResponsesBody, object="response.input_tokens")
    return [
        ("POST", "/v1/responses", responses),
        ("POST", "/v1/responses/input_tokens", input_tokens),
        ("POST", "/v1/messages", functools.partial(generate, MessagesReply)),
        ("POST", "/v1/messages/count_tokens", counter(CountBody)),
    ]
