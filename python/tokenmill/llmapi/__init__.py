"""The LLM class and its configuration."""

from tokenmill._request_output import RequestOutput
from tokenmill.executor import CompletionOutput, LoRARequest, RequestError
from tokenmill.llmapi.llm import LLM
from tokenmill.llmapi.llm_args import (
    CapacitySchedulerPolicy,
    ContextChunkingPolicy,
    CudaGraphConfig,
    DraftTargetDecodingConfig,
    DynamicBatchConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    KvCacheConfig,
    KvCacheRetentionConfig,
    LlmArgs,
    MoeConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    PeftCacheConfig,
    SADecodingConfig,
    SchedulerConfig,
    TorchLlmArgs,
    UserProvidedDecodingConfig,
    WaitingQueuePolicy,
)
from tokenmill.lora_helper import LoraConfig
from tokenmill.sampling_params import GuidedDecodingParams, SamplingParams

__all__ = [
    "LLM",
    "CapacitySchedulerPolicy",
    "CompletionOutput",
    "ContextChunkingPolicy",
    "CudaGraphConfig",
    "DraftTargetDecodingConfig",
    "DynamicBatchConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "KvCacheRetentionConfig",
    "LlmArgs",
    "LoRARequest",
    "LoraConfig",
    "MTPDecodingConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "PeftCacheConfig",
    "RequestError",
    "RequestOutput",
    "SADecodingConfig",
    "SamplingParams",
    "SchedulerConfig",
    "TorchLlmArgs",
    "UserProvidedDecodingConfig",
    "WaitingQueuePolicy",
]
