#pragma once

#include "base/matrix.h"
#include "kernels/attention/kv_cache.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"

namespace tokenmill {

// Each row's rotations, once per step for all layers. The angle is RoPE position * frequency,
// rounded to FP32 as transformers rounds it.
struct RopeAngles {
  static constexpr const char* kName = "rope_angles";
  Batch batch{};
  const float* frequencies = nullptr;       // [rotated / 2]
  float factor = 1;                         // multiplies cosines and sines
  Matrix out{};                             // [rows, rotated] FP32: cosines, then sines
  const float* long_frequencies = nullptr;  // if set, these two serve spans with `long_rope`
  float long_factor = 1;
  const float* axes = nullptr;  // [rotated / 2]: with M-RoPE, each frequency's, from 0 to 2

  TM_PORTABLE int position(std::int64_t row, std::int64_t pair) const {
    const bool has_axes = axes != nullptr && batch.segment_rows != nullptr;
    return batch.rope_position(row, has_axes ? static_cast<int>(axes[pair]) : 0);
  }
  // For a row of a span.
  TM_PORTABLE bool is_long(std::int64_t row) const {
    return long_frequencies != nullptr && batch.spans[batch.row_spans[row]].long_rope != 0;
  }
  Cost cost() const { return {static_cast<double>(out.bytes()), 0}; }
};

// Normalises each query and key head if there are weights for that, rotates their first
// `angles.cols` elements (a multiple of 8; i pairs with i + angles.cols / 2), leaves the queries in
// place and writes keys and values to the cache. Heads are at most `kMaxPlainHeadDim` wide.
struct RopeAndCache {
  static constexpr const char* kName = "rope_and_cache";
  Batch batch{};
  AttentionShape shape{};
  Matrix qkv{};         // [rows, (heads + 2 * kv_heads) * head_dim]
  Matrix angles{};      // from `RopeAngles`
  Matrix query_norm{};  // [1, head_dim], or absent
  Matrix key_norm{};    // likewise
  float epsilon = 0;
  KvCache cache{};

  Cost cost() const { return {2.0 * static_cast<double>(qkv.bytes()), 0}; }
};

void run_cpu(const RopeAngles& op, ThreadPool& pool);
void run_cuda(const RopeAngles& op, CudaStream& stream);
void run_cpu(const RopeAndCache& op, ThreadPool& pool);
void run_cuda(const RopeAndCache& op, CudaStream& stream);

}  // namespace tokenmill
