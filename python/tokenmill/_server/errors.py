"""Failures in OpenAI's shape."""

import re
from typing import Any

from tokenmill.errors import EngineNotReadyError, EngineStoppedError, QueueFullError, RequestError

_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error"}
_TYPES[503] = _TYPES[500]


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        # A message can quote a request, at any length.
        super().__init__(message[:1000].encode(errors="replace").decode())
        self.status = status
        self.param = param and param[:200]
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(self.status, {})


class PromptTooLongError(ApiError):
    """Gateways and agents know an overflow by these words, or by the code."""

    def __init__(self, tokens: int, maximum: int, why: str) -> None:
        message = f"prompt is too long: {tokens} tokens > {maximum} maximum ({why})"
        super().__init__(400, message, code="context_length_exceeded")


class ClientLeftError(Exception):
    """There is nobody to answer."""


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", param=param)


def cut_by_pause() -> ApiError:
    """For a route that cannot give a part of its answer."""
    return ApiError(503, "a pause has cancelled the request", code="engine_not_ready")


def as_api_error(error: Exception) -> ApiError | None:
    """None for an error that is the server's own fault."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValueError | NotImplementedError):
        return ApiError(400, re.sub(r"^request (\d+): ", r"prompt \1: ", str(error)))
    if isinstance(error, QueueFullError):
        return ApiError(503, str(error), code="queue_full")
    if isinstance(error, EngineNotReadyError) or isinstance(error.__cause__, EngineNotReadyError):
        return ApiError(503, str(error), code="engine_not_ready")
    if isinstance(error, EngineStoppedError):
        return ApiError(503, str(error), code="engine_stopped")
    if isinstance(error, RequestError):
        return ApiError(500, str(error))
    return None
