"""Requests and their results."""

from tokenmill.errors import RequestError
from tokenmill.executor.request import LoRARequest, PromptAdapterRequest
from tokenmill.executor.result import CompletionOutput

__all__ = ["CompletionOutput", "LoRARequest", "PromptAdapterRequest", "RequestError"]
