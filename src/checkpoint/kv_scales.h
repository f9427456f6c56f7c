#pragma once

#include "checkpoint/linear_weights.h"

namespace tokenmill {

struct StoredNorm {
  std::string module{};
  bool one_plus = false;  // it multiplies by 1 + the stored weight
  bool bias = false;
  int ones = 0;  // if positive, it stores nothing and has this many gains of 1
};

// What an attention layer's keys and values are made from.
struct KvSource {
  std::string module{};            // such as "model.layers.0.self_attn"
  std::vector<LinearPart> keys{};  // this rank's rows
  std::vector<LinearPart> values{};
  std::vector<StoredNorm> input_norms{};  // side by side; without any, nothing bounds the input
  std::vector<StoredNorm> key_norms{};    // those that any key passes
  int normed_keys = 0;                    // elements that such a norm sees at once
  int normed_values = 0;  // the same for a norm of the values, which has no weight; 0 is none
  bool bias = false;
  float rope_factor = 1;
};

struct KvScales {
  float key = 1;
  float value = 1;
};

// The checkpoint's scales for an FP8 KV cache, and 1 unless the cache is `fp8`. Where it has none,
// each is the least power of two at which no input can saturate the cache.
Derived<KvScales> derive_kv_scales(const KvSource& source, bool fp8, WeightLoader& loader);

}  // namespace tokenmill
