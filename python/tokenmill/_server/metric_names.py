"""Each measure, with our name for it and those that vLLM's and TensorRT-LLM's dashboards read."""

from typing import NamedTuple


class Measure(NamedTuple):
    meaning: str
    own: str | None = None
    vllm: str | None = None  # These two may hold several names, with spaces between them.
    trtllm: str | None = None

    def foreign_names(self) -> list[str]:
        vllm = [f"vllm:{name}" for name in (self.vllm or "").split()]
        return vllm + [f"trtllm_{name}" for name in (self.trtllm or "").split()]


def _alike(meaning: str, name: str, own: str | None = None) -> Measure:
    return Measure(meaning, own, name, name)


# These two by the engine's name for each value that it has.
GAUGES = {
    "queued_requests": _alike(
        "Prompts that wait to start.", "num_requests_waiting", "queued_requests"
    ),
    "active_requests": _alike(
        "Prompts that have started and not ended.", "num_requests_running", "active_requests"
    ),
    "max_blocks": Measure("Blocks in the KV cache.", "max_blocks", None, "kv_cache_max_blocks"),
    "used_blocks": Measure(
        "Blocks that running requests hold.", "used_blocks", None, "kv_cache_used_blocks"
    ),
    "cached_blocks": Measure("Blocks that are kept for reuse.", "cached_blocks"),
    "tokens_per_block": Measure("Tokens in a block.", trtllm="kv_cache_tokens_per_block"),
    "used_share": Measure(
        "The share of the KV cache that running requests hold, from 0 to 1.",
        vllm="kv_cache_usage_perc gpu_cache_usage_perc",
        trtllm="kv_cache_utilization",
    ),
}
COUNTERS = {
    "finished_requests": Measure("Prompts that have ended, in any way.", "finished_requests"),
    "steps": Measure("Steps of the engine.", "steps"),
    "prompt_tokens": Measure("Prompt tokens computed.", "prompt_tokens"),
    "cached_tokens": Measure("Prompt tokens that the cache supplied.", "cached_tokens"),
    # The engine's two count a prompt again after a preemption, and these two do not.
    "reused_tokens": Measure(
        "Prompt tokens found in the cache.", None, "prefix_cache_hits", "prompt_cached_tokens"
    ),
    "all_prompt_tokens": Measure(
        "Prompt tokens, computed or cached.",
        vllm="prompt_tokens prefix_cache_queries",
        trtllm="prompt_tokens",
    ),
    "generated_tokens": _alike("Tokens generated.", "generation_tokens", "generated_tokens"),
    "drafted_tokens": Measure(
        "Draft tokens checked.", "drafted_tokens", "spec_decode_num_draft_tokens"
    ),
    "accepted_drafts": Measure(
        "Draft tokens accepted.", "accepted_drafts", "spec_decode_num_accepted_tokens"
    ),
    "draft_checks": Measure(
        "Times that a sequence had drafts in a step.", "draft_checks", "spec_decode_num_drafts"
    ),
    "preemptions": Measure(
        "Sequences paused for lack of blocks.", "preemptions", "num_preemptions"
    ),
    "evicted_blocks": Measure("Cached blocks dropped.", "evicted_blocks"),
}
FINISHED = _alike("Choices that have ended.", "request_success")

TIMES = {
    "queue": _alike("From a prompt's arrival to its first step.", "request_queue_time_seconds"),
    "prefill": _alike(
        "From a prompt's first step to its first token.", "request_prefill_time_seconds"
    ),
    "decode": _alike("From a prompt's first token to its last.", "request_decode_time_seconds"),
    "inference": _alike(
        "From a prompt's first step to its last token.", "request_inference_time_seconds"
    ),
    "first_token": _alike(
        "From a prompt's arrival in the engine to its first token.",
        "time_to_first_token_seconds",
        "time_to_first_token_seconds",
    ),
    "whole": _alike(
        "From a prompt's arrival in the engine to its last token.",
        "e2e_request_latency_seconds",
        "request_seconds",
    ),
    "per_token": Measure(
        "A prompt's mean time for each token after the first.",
        vllm="request_time_per_output_token_seconds",
        trtllm="time_per_output_token_seconds",
    ),
    "inter_token": Measure(
        "Between one step's tokens for a prompt and the next's.",
        vllm="inter_token_latency_seconds time_per_output_token_seconds",
    ),
}
LENGTHS = {
    "prompt": Measure("Tokens in a prompt.", vllm="request_prompt_tokens"),
    "choice": Measure("Tokens in a choice.", vllm="request_generation_tokens"),
    "longest_choice": Measure(
        "Tokens in a prompt's longest choice.", vllm="request_max_num_generation_tokens"
    ),
}
