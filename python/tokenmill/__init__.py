"""An LLM inference engine with TensorRT-LLM's Python API."""

from tokenmill import _core
from tokenmill.llmapi import (
    LLM,
    AsyncLLM,
    DisaggregatedParams,
    LlmArgs,
    MultimodalEncoder,
    RequestOutput,
    SamplingParams,
)

__version__ = _core.VERSION
__all__ = ["LLM", "AsyncLLM", "LlmArgs", "RequestOutput", "SamplingParams", "__version__"]
__all__ += ["DisaggregatedParams", "MultimodalEncoder"]
