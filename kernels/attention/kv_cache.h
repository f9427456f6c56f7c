#pragma once

#include "base/dtype.h"
#include "kernels/common/visibility.h"
#include "plan/state_layout.h"

namespace tokenmill {

constexpr int kMaxPlainHeadDim = 256;
constexpr int kMaxHeadDim = 512;

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;  // divides `heads`
  int head_dim = 0;  // in the cache: a multiple of 8 up to 256, or 512
  Visibility visibility{};
};

// One layer's keys and values. Its part of a page is [2, kv_heads, page_tokens, head_dim], keys
// first. FP8 holds value / scale, keys after RoPE.
struct KvCache {
  StateRef state{};
  DType dtype = DType::kBF16;  // the activations' type, or FP8 if head_dim is a multiple of 16
  float key_scale = 1;
  float value_scale = 1;
};

inline std::int64_t kv_bytes_per_token(const AttentionShape& shape, DType dtype) {
  return std::int64_t{2} * shape.kv_heads * shape.head_dim * size_of(dtype);
}

// Throws, naming `op`, unless the kernels can run this shape with these types.
void check_kv_cache(const char* op, const AttentionShape& shape, const KvCache& cache,
                    DType activations);

}  // namespace tokenmill
