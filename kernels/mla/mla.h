#pragma once

#include "base/matrix.h"
#include "kernels/attention/kv_cache.h"
#include "kernels/attention/temperature.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"

// Multi-head latent attention (MLA) in its absorbed form. A token caches one line: its latent, then
// its rotated key. For every head the whole line is the key and the latent is the value, so queries
// are mapped into the latent's space first, and results out of it afterwards.

namespace tokenmill {

constexpr int kMaxLatentRank = 512;
constexpr int kMaxLatentRopeDim = 64;

struct MlaShape {
  int heads = 0;
  int rank = 0;      // a multiple of 8
  int rope_dim = 0;  // likewise
  Visibility visibility{};

  TM_PORTABLE int line() const { return rank + rope_dim; }
};

// A layer's part of a page is a line for each token, in the activations' type. In an FP8 cache only
// the latent, whose rank is then a multiple of 16, is FP8: no norm bounds the key.
struct LatentCache {
  StateRef state{};
  float fp8_scale = 0;  // if positive, the cache holds latent / this

  TM_PORTABLE bool fp8() const { return fp8_scale > 0; }
  TM_PORTABLE DType latent_type(DType activations) const {
    return fp8() ? DType::kFp8 : activations;
  }
  TM_PORTABLE int latent_bytes(const MlaShape& shape, DType activations) const {
    return shape.rank * size_of(latent_type(activations));
  }
  TM_PORTABLE int line_bytes(const MlaShape& shape, DType activations) const {
    return latent_bytes(shape, activations) + shape.rope_dim * size_of(activations);
  }
  TM_PORTABLE std::byte* line(const Batch& batch, const BatchSpan& span, int line_bytes,
                              int cache_index) const {
    return batch.page<std::byte>(span, state, cache_index >> batch.page_shift) +
           (cache_index & (batch.page_tokens() - 1)) * line_bytes;
  }
};

// Normalises each live row's latent, rotates its key and caches both. It rotates the end of each
// head of `projected` into the end of that head of `queries`.
struct CacheLatent {
  static constexpr const char* kName = "cache_latent";
  Batch batch{};
  MlaShape shape{};
  Matrix latent{};  // [rows, line]
  Matrix norm{};    // [1, rank]
  float epsilon = 0;
  Matrix projected{};  // [rows, heads * (any width + rope_dim)]
  Matrix angles{};     // from `RopeAngles`
  // Inputs 2i and 2i + 1 are a pair, not i and i + rope_dim / 2. Outputs are in the second order.
  bool interleaved = false;
  Matrix queries{};  // [rows, heads * line]
  LatentCache cache{};
  QueryTemperature temperature{};  // it also scales the rest of each head, where it is

  Cost cost() const {
    return {
        2.0 * batch.rows * (shape.line() + shape.heads * shape.rope_dim) * size_of(latent.dtype),
        0};
  }
};

// One matrix per head, each `step` values after the one before.
struct HeadMatrices {
  Matrix first{};
  std::int64_t step = 0;

  TM_PORTABLE Matrix operator[](int head) const {
    return {first.at(0, head * step), first.dtype, first.rows, first.cols, first.stride};
  }
};

// For each head, out = x * weight^T, summed in FP32. All sizes and strides are multiples of 8.
struct HeadGemm {
  static constexpr const char* kName = "head_gemm";
  int heads = 0;
  HeadMatrices x{};         // [rows, inputs]
  HeadMatrices weight{};    // [outputs, inputs]
  bool transposed = false;  // the weight is [inputs, outputs] instead
  HeadMatrices out{};       // [rows, outputs]

  Cost cost() const {
    return {
        static_cast<double>(heads * (x.first.bytes() + weight.first.bytes() + out.first.bytes())),
        2.0 * static_cast<double>(heads * x.first.rows * x.first.cols * out.first.cols)};
  }
};

// Cuts a step's MLA into work for the device, once for all layers of one shape.
struct PlanMla {
  static constexpr const char* kName = "plan_mla";
  Batch batch{};
  MlaShape shape{};
  bool expands = false;  // wide spans take the form of prefill.h
  void* plan = nullptr;  // `mla_plan_bytes`, in any state
};

std::int64_t mla_plan_bytes(int rows, Stream& stream);
std::int64_t cuda_mla_plan_bytes(int rows);

// Causal attention over cached lines for any mix of spans. Their own lines are already cached, and
// earlier ones were before `PlanMla` ran.
struct AttendAbsorbed {
  static constexpr const char* kName = "absorbed_attention";
  // Of `partials`. Long contexts are cut into parts, to keep the GPU busy.
  static constexpr int kPartialRows = 10240;
  static constexpr int kPartialExtra = 4;

  Batch batch{};
  MlaShape shape{};
  Matrix queries{};  // [rows, heads * line]
  LatentCache cache{};
  float softmax_scale = 1;
  Matrix partials{};  // [kPartialRows, rank + kPartialExtra] FP32, in any state
  // [rows, heads * rank]. Inert rows are left unwritten. If the plan expands, so may be those of
  // wide spans, and `out` may end after the last other row.
  Matrix out{};
  void* plan = nullptr;  // as `PlanMla` left it

  Cost cost() const {
    return {batch.context_tokens * cache.line_bytes(shape, out.dtype) +
                static_cast<double>(queries.bytes() + out.bytes()),
            2 * batch.attended_pairs * shape.heads * (shape.line() + shape.rank)};
  }
};

void validate(const CacheLatent& op);
void validate(const HeadGemm& op);
void validate(const AttendAbsorbed& op);

void run_cpu(const CacheLatent& op, ThreadPool& pool);
void run_cuda(const CacheLatent& op, CudaStream& stream);
void run_cpu(const HeadGemm& op, ThreadPool& pool);
void run_cuda(const HeadGemm& op, CudaStream& stream);
void run_cpu(const PlanMla& op, ThreadPool& pool);
void run_cuda(const PlanMla& op, CudaStream& stream);
void run_cpu(const AttendAbsorbed& op, ThreadPool& pool);
void run_cuda(const AttendAbsorbed& op, CudaStream& stream);

}  // namespace tokenmill
