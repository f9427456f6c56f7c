#pragma once

#include "models/families/decoder_config.h"

// The multipliers that every Granite has, and the experts of some.

namespace tokenmill {

// `attention_bias` and `attention_multiplier`.
void read_granite_attention(DecoderConfig& c, const ModelConfig& config);
// Granite with sliding layers: their windows, and attention in each with its sinks and its own
// RoPE.
DecoderConfig granite_swa_config(const ModelConfig& config, DecoderDefaults defaults);
AttentionSpec granite_swa_attention(const ModelConfig& config, const DecoderConfig& c, int layer);
// Those of the embeddings, the branches and the logits.
ModelSpec with_granite_multipliers(ModelSpec spec, const ModelConfig& config);
// The experts, and the shared one if `shared_intermediate_size` is positive.
MoeSpec read_granite_experts(const ModelConfig& config, const DecoderConfig& c);

}  // namespace tokenmill
