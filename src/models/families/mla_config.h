#pragma once

#include "models/families/decoder_config.h"

namespace tokenmill {

// DeepSeek's keys for MLA. `c` has read the heads and RoPE, for a head of the rotated part alone.
// `value_dim` is the default of `v_head_dim`, if it has one, and `compresses_queries` says whether
// `q_lora_rank` must be stated.
MlaSpec read_mla(const ModelConfig& config, const DecoderConfig& c, bool interleaved,
                 int value_dim = 0, bool compresses_queries = true);

}  // namespace tokenmill
