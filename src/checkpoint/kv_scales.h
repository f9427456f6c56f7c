#pragma once

#include "checkpoint/linear_weights.h"

namespace tokenmill {

// What an attention layer's keys and values are made from.
struct KvSource {
  std::string module{};  // such as "model.layers.0.self_attn"
  Slice outputs{};       // this rank's rows of k_proj and of v_proj
  std::int64_t inputs = 0;
  std::vector<std::string> input_norms{};  // modules beside that one, whose outputs it reads
  bool bias = false;
  bool head_norms = false;
  bool one_plus = false;  // norms multiply by 1 + their stored weights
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
