"""From a table of routes to an ASGI application, in which every failure has its API's shape."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from prometheus_client import Counter
from starlette.exceptions import HTTPException

from tokenmill._server.errors import ApiError, ClientLeftError
from tokenmill._server.request_log import RequestLog, entry_of
from tokenmill._server.responses import error_response
from tokenmill._server.service import Handler, Route
from tokenmill._server.settings import ServerSettings


def build_app(
    table: Sequence[Route], refused: Counter, settings: ServerSettings, replica: int | None = None
) -> FastAPI:
    def guarded(path: str, handle: Handler) -> Handler:
        async def endpoint(request: Request) -> Response:
            entry = entry_of(request.scope)
            entry.route = path
            try:
                return await handle(request)
            except ClientLeftError:
                entry.outcome = "abandoned"
                return Response(status_code=400)
            except Exception as error:
                return error_response(refused, error, request.scope)

        return endpoint

    async def no_route(request: Request, error: Exception) -> Response:
        status = error.status_code if isinstance(error, HTTPException) else 404
        path = request.scope["path"][:200]
        message = f"there is no route {request.method} {path}"
        if f"/v1{path}" in [route[1] for route in table]:
            message += "; a client's base URL ends in /v1"
        response = error_response(refused, ApiError(status, message), request.scope)
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    # FastAPI's own pages would load scripts from elsewhere, and a redirect would trust Host.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_exception_handler(HTTPException, no_route)
    app.add_middleware(RequestLog, writes=settings.log_requests, replica=replica)
    for method, path, handle in table:
        app.add_route(path, guarded(path, handle), [method])
    return app
