#pragma once

#include "kernels/attention/rope.h"
#include "kernels/attention/temperature.h"

// What some families do to heads on their way into attention, and out of it.

namespace tokenmill {

// What the queries of a projection are followed by.
enum class KvColumns : std::uint8_t {
  kKeysAndValues,
  kKeys,  // which, as they are projected, are the values too
  kNone,  // another layer has filled the cache
};

struct HeadRules {
  KvColumns columns = KvColumns::kKeysAndValues;
  bool layer_norm = false;         // norms subtract the mean first
  bool norms_span_heads = false;   // one RMS is taken of all queries, and one of all keys
  bool norms_follow_rope = false;  // not both this and the one before
  float clip = 0;                  // if positive, bounds all heads after any norm that comes first
  bool interleaved = false;        // RoPE pairs 2i with 2i + 1
  float value_epsilon = 0;         // if positive, each value head gets an RMSNorm with no weight
  QueryTemperature temperature{};

  bool plain() const {
    return columns == KvColumns::kKeysAndValues && !layer_norm && !norms_span_heads &&
           !norms_follow_rope && clip == 0 && !interleaved && value_epsilon == 0 &&
           temperature.scale == 0;
  }
};

// `RopeAndCache` in general, which no GEMM has built in. Any even number of elements may rotate,
// and a norm's weight has one row, or one for each head. Heads that are narrower than
// `shape.head_dim` are padded with zeros.
struct PrepareHeads {
  static constexpr const char* kName = "prepare_heads";
  RopeAndCache base{};
  int key_dim = 0;    // of a query or a key head in `base.qkv`; a multiple of 4
  int value_dim = 0;  // likewise
  Matrix queries{};   // the result, [rows, heads * head_dim]; may be those of `base.qkv`
  HeadRules rules{};
  Matrix query_bias{};  // of the norm, shaped like its weight, or absent
  Matrix key_bias{};
  Matrix mean_squares{};  // if norms span heads that other ranks have too: see `MeanSquares`

  // A head's first column in `base.qkv`. Queries, keys and values are numbered in turn.
  TM_PORTABLE int column_of(int head) const {
    const int first_value = base.shape.heads + base.shape.kv_heads;
    if (head < first_value) return head * key_dim;
    if (rules.columns == KvColumns::kKeys) return (head - base.shape.kv_heads) * key_dim;
    return first_value * key_dim + (head - first_value) * value_dim;
  }
  TM_PORTABLE int head_count() const {
    return base.shape.heads + (rules.columns == KvColumns::kNone ? 0 : 2 * base.shape.kv_heads);
  }
  // All the queries of `base.qkv` for 0, and all the keys for 1.
  TM_PORTABLE Matrix normed_part(int index) const {
    const int queries = base.shape.heads * key_dim;
    const int keys = rules.columns == KvColumns::kNone ? 0 : base.shape.kv_heads * key_dim;
    return index == 0 ? base.qkv.col_range(0, queries) : base.qkv.col_range(queries, keys);
  }
  // Whether `base` alone does the same, on any device.
  bool plain() const;

  Cost cost() const { return base.cost(); }
};

// out[row, i] = factor * the mean square of that row of parts[i], which ranks then sum.
struct MeanSquares {
  static constexpr const char* kName = "mean_squares";
  Matrix parts[2] = {};  // [rows, a multiple of 4]; one with no columns gives 0
  float factor = 1;
  Matrix out{};  // [rows, 2] FP32

  Cost cost() const { return {static_cast<double>(parts[0].bytes() + parts[1].bytes()), 0}; }
};

// Drops the padding of attention's heads, and multiplies them by all that is present.
struct FinishHeads {
  static constexpr const char* kName = "finish_heads";
  int heads = 0;
  Matrix in{};  // [rows, heads * head_dim]
  float factor = 1;
  Matrix gate{};          // shaped like `out`, or [rows, heads]
  bool softplus = false;  // of the gate; otherwise its sigmoid
  Matrix mean_squares{};  // of an RMSNorm over all heads: the first column of `MeanSquares`
  Matrix weight{};        // of that norm, [1, out.cols]
  float epsilon = 0;
  Matrix out{};  // [rows, heads * a multiple of 4]; may be `in`

  TM_PORTABLE float gated(float x, float by) const {
    if (!softplus) return x / (1 + expf(-by));
    return x * (by > 20 ? by : log1pf(expf(by)));
  }
  TM_PORTABLE float row_factor(std::int64_t row) const {
    return weight.present() ? factor / sqrtf(*mean_squares.at<float>(row) + epsilon) : factor;
  }

  Cost cost() const { return {static_cast<double>(in.bytes() + gate.bytes() + out.bytes()), 0}; }
};

void validate(const PrepareHeads& op);
void validate(const FinishHeads& op);

void run_cpu(const PrepareHeads& op, ThreadPool& pool);
void run_cuda(const PrepareHeads& op, CudaStream& stream);
void run_cpu(const MeanSquares& op, ThreadPool& pool);
void run_cuda(const MeanSquares& op, CudaStream& stream);
void run_cpu(const FinishHeads& op, ThreadPool& pool);
void run_cuda(const FinishHeads& op, CudaStream& stream);

}  // namespace tokenmill
