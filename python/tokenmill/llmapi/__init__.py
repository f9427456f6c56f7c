"""The LLM class and its configuration."""

from tokenmill._request_output import RequestOutput
from tokenmill.disaggregated_params import DisaggregatedParams
from tokenmill.executor import CompletionOutput, LoRARequest, RequestError
from tokenmill.llmapi import llm_args
from tokenmill.llmapi._async_llm import AsyncLLM
from tokenmill.llmapi.llm import LLM, EncoderOutput
from tokenmill.llmapi.llm_args import *  # noqa: F403
from tokenmill.llmapi.mm_encoder import MultimodalEncoder
from tokenmill.sampling_params import GuidedDecodingParams, SamplingParams

__all__ = ["LLM", "CompletionOutput", "GuidedDecodingParams", "LoRARequest", "RequestError"]
__all__ += ["AsyncLLM", "EncoderOutput", "RequestOutput", "SamplingParams"]
__all__ += ["DisaggregatedParams", "MultimodalEncoder"]
__all__ += llm_args.__all__
