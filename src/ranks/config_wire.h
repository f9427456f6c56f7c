#pragma once

#include "base/wire.h"
#include "tokenmill/config.h"

namespace tokenmill {

TM_WIRE_MEMBERS(EngineConfig, model, config_overrides, device, dtype, load_format, quantization,
                max_batch_size, max_num_tokens, max_seq_len, max_input_len,
                fail_if_sequence_does_not_fit, chunked_prefill, steps_in_flight, stream_interval,
                cpu_threads, kv_cache, scheduler, graphs, speculation, lora, parallel,
                force_async_readback, batched_logits_processor, iteration_stats_size, request_stats,
                profile_kernels, replayed_routes, deterministic)
TM_WIRE_MEMBERS(KvCacheConfig, free_memory_fraction, max_tokens, max_bytes, tokens_per_block, dtype,
                recurrent_dtype, block_reuse, partial_reuse, copy_on_partial_reuse,
                host_cache_bytes, offload_min_priority, max_attention_window, event_buffer_size)
TM_WIRE_MEMBERS(GraphConfig, enabled, padding, max_tokens, sizes)
TM_WIRE_MEMBERS(SpeculationConfig, method, max_drafts, schedule, model, ngram, eagle3_layers,
                relaxed, drafter)
TM_WIRE_MEMBERS(LoraConfig, reserve, max_rank, modules, max_device_adapters, device_memory_fraction,
                max_host_adapters, host_bytes)

// Not how the ranks were started.
inline auto wire_members(ParallelConfig& config) {
  return std::tie(config.tensor, config.pipeline, config.experts, config.gpus_per_node);
}

}  // namespace tokenmill
