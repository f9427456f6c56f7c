#pragma once

#include <optional>

#include "checkpoint/linear_weights.h"

namespace tokenmill {

struct StoredNorm {
  std::string module{};
  bool one_plus = false;  // it multiplies by 1 + the stored weight
  bool bias = false;
};

// What an attention layer's keys and values are made from.
struct KvSource {
  std::string module{};  // such as "model.layers.0.self_attn"
  LinearPart keys{};     // this rank's rows
  LinearPart values{};
  std::vector<StoredNorm> input_norms{};  // side by side; without any, nothing bounds the input
  std::optional<StoredNorm> key_norm{};
  bool bias = false;
  float rope_factor = 1;
};

struct KvScales {
  float key = 1;
  float value = 1;
};

// The checkpoint's scales for an FP8 KV cache, and 1 unless the cache is `fp8`. Where it has none,
// each is the least power of two at which no input can saturate the cache.
KvScales find_kv_scales(const KvSource& source, bool fp8, WeightLoader& loader);

}  // namespace tokenmill
