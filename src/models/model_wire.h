#pragma once

#include "base/wire.h"
#include "models/model.h"

namespace tokenmill {

TM_WIRE_MEMBERS(EncoderInfo, bidirectional, classifies, width, labels, pooling, pools_prompt,
                normalizes, token_types, pad_token)

// Without the adapters' targets, which point into a rank's own memory.
inline auto wire_members(ModelInfo& info) {
  auto& [architecture, vocab, layers, joined, hidden, input_width, residual_scale, positions,
         end_tokens, dtype, kv_dtype, quantization, bytes, expert_layers, experts, outputs,
         adapter_targets, short_context, wide_spans, encoder, segments, tower, tower_obstacle] =
      info;
  return std::tie(architecture, vocab, layers, joined, hidden, input_width, residual_scale,
                  positions, end_tokens, dtype, kv_dtype, quantization, bytes, expert_layers,
                  experts, outputs, short_context, wide_spans, encoder, segments, tower,
                  tower_obstacle);
}

}  // namespace tokenmill
