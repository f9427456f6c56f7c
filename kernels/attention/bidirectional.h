#pragma once

#include "base/matrix.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"

// Attention without a cache, over queries, keys and values that lie packed in a step's rows.

namespace tokenmill {

constexpr int kMaxBidirectionalHeadDim = 128;

// A learned term of the scores that depends on how far a key is from the query, as in T5.
struct RelativeBias {
  static constexpr int kReach = 128;  // keys that are further away count as this far
  Matrix table{};                     // [buckets, heads] FP32, or absent
  // [2 * kReach + 1]: the table's row for each value of key - query, from -kReach on.
  const std::int32_t* buckets = nullptr;

  TM_PORTABLE static int index_of(int offset) {
    return kReach + (offset < -kReach ? -kReach : offset > kReach ? kReach : offset);
  }
  TM_PORTABLE float value(int head, int index) const {
    return *table.at<float>(buckets[index], head);
  }
};

// Each span of the batch is a segment, whose rows attend to one another and to no others. No value
// of another segment changes a row's bits. Inert rows of `out` are left as they were.
struct BidirectionalAttention {
  static constexpr const char* kName = "bidirectional_attention";
  Batch batch{};
  int heads = 0;
  int kv_heads = 0;  // divides `heads`
  int head_dim = 0;  // a multiple of 8, up to `kMaxBidirectionalHeadDim`
  int window = 0;    // a row sees those that are fewer than this many away; 0 is all
  float softmax_scale = 1;
  RelativeBias bias{};  // added after the scale
  Matrix qkv{};         // [rows, (heads + 2 * kv_heads) * head_dim], rows 16-byte aligned
  Matrix out{};         // [rows, heads * head_dim], likewise

  // Columns of `qkv`, for a query head.
  TM_PORTABLE int key_column(int head) const {
    return (heads + head / (heads / kv_heads)) * head_dim;
  }
  TM_PORTABLE int value_column(int head) const { return key_column(head) + kv_heads * head_dim; }
  // The keys that a query sees, in a segment of `tokens`. Both ascend with it.
  TM_PORTABLE int first_key(int query) const {
    return window > 0 && query >= window ? query - window + 1 : 0;
  }
  TM_PORTABLE int end_key(int query, int tokens) const {
    return window > 0 && window < tokens - query ? query + window : tokens;
  }

  Cost cost() const {
    const double all = 2 * batch.attended_pairs - batch.context_tokens;
    const double near = (2.0 * window - 1) * batch.context_tokens;
    const double pairs = window > 0 && near < all ? near : all;
    return {static_cast<double>(qkv.bytes() + out.bytes()), 4 * pairs * heads * head_dim};
  }
};

// RoPE in place, for the first `angles.cols` elements of each head of the live rows.
struct RotateHeads {
  static constexpr const char* kName = "rotate_heads";
  Batch batch{};
  Matrix values{};  // [rows, heads * head_dim]
  int head_dim = 0;
  Matrix angles{};           // from `RopeAngles`
  bool interleaved = false;  // see `RopeSpec`
  bool split = false;        // each half of the rotated part has half of the pairs, within itself

  TM_PORTABLE int pairs() const { return static_cast<int>(angles.cols / 2); }
  // A pair's two elements, within a head.
  TM_PORTABLE int first_of(int pair) const {
    if (split && pair >= pairs() / 2) return pair + pairs() / 2;
    return interleaved ? 2 * pair : pair;
  }
  TM_PORTABLE int second_of(int pair) const {
    return first_of(pair) + (interleaved ? 1 : split ? pairs() / 2 : pairs());
  }
  Cost cost() const { return {2.0 * static_cast<double>(values.bytes()), 0}; }
};

void validate(const BidirectionalAttention& op);
void run_cpu(const BidirectionalAttention& op, ThreadPool& pool);
void run_cuda(const BidirectionalAttention& op, CudaStream& stream);
void run_cpu(const RotateHeads& op, ThreadPool& pool);
void run_cuda(const RotateHeads& op, CudaStream& stream);

}  // namespace tokenmill
