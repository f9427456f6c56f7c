"""Failures in the shape that a route's clients read."""

from typing import Any

from tokenmill._server.errors import ApiError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def error_body(error: ApiError, path: str) -> dict[str, Any]:
    """Anthropic's under /v1/messages, also if a base URL has added a /v1. Otherwise OpenAI's."""
    return anthropic_error(error) if "/v1/messages" in path else error.body
