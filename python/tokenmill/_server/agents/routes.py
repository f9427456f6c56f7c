"""OpenAI's Responses API and Anthropic's Messages API, which coding agents speak."""

import functools
from collections.abc import Awaitable, Callable

from fastapi import Request, Response

from tokenmill._server import bodies, conversation
from tokenmill._server.agents.messages_body import CountBody
from tokenmill._server.agents.messages_reply import MessagesReply
from tokenmill._server.agents.reply import AgentReply
from tokenmill._server.agents.responses_reply import ResponsesReply, StreamedOverflowError
from tokenmill._server.keys import Caller
from tokenmill._server.reply import Json
from tokenmill._server.responses import json_response
from tokenmill._server.service import Service
from tokenmill._text import tool_formats


def agent_routes(
    service: Service,
    identify: Callable[[Request], Caller],
    generate: Callable[[type[AgentReply], Request], Awaitable[Response]],
) -> list[tuple[str, str, Callable[[Request], Awaitable[Response]]]]:
    """`generate` is what answers chat's requests."""

    async def responses(request: Request) -> Response:
        try:
            return await generate(ResponsesReply, request)
        except StreamedOverflowError as overflow:
            service.metrics.refused.labels(400).inc()
            return Response(overflow.events, media_type="text/event-stream")

    def count(sent: Json) -> Response:
        model, body = service.model.named_in(sent), bodies.check(CountBody, sent)
        model.check(body)
        chat = bodies.check(bodies.ChatBody, body.as_chat(model))
        template = model.tokenizer._choose_template(model.settings.chat_template, bool(chat.tools))
        written = tool_formats.choose_format(model.settings.tool_parser, template)
        text = conversation.render(chat, model.tokenizer, template, written)
        return json_response({"input_tokens": len(model.tokenizer.encode(text, False))})

    async def count_tokens(request: Request) -> Response:
        identify(request)
        return await service.read(request, count)

    return [
        ("POST", "/v1/responses", responses),
        ("POST", "/v1/messages", functools.partial(generate, MessagesReply)),
        ("POST", "/v1/messages/count_tokens", count_tokens),
    ]
