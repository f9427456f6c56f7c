#pragma once

#include "models/families/decoder_config.h"

namespace tokenmill {

// DeepSeek's keys for MLA. `c` has read the heads and RoPE, for a head of the rotated part alone.
MlaSpec read_mla(const ModelConfig& config, const DecoderConfig& c, bool interleaved);

}  // namespace tokenmill
