#pragma once

#include "kernels/attention/kv_cache.h"
#include "kernels/common/batch.h"
#include "kernels/common/op.h"
#include "kernels/common/operand.h"

namespace tokenmill {

// Cuts a step's attention into work for the device, once for all layers of one shape and kind of
// state. No length reaches the host, so a captured launch serves every batch of its bucket.
struct PlanAttention {
  static constexpr const char* kName = "plan_attention";
  Batch batch{};
  AttentionShape shape{};
  KvCache cache{};                    // of any of those layers
  void* workspace = nullptr;          // `attention_workspace_bytes`, in any state
  bool bidirectional_images = false;  // as in those layers' `PagedAttention`
};

// The cache index after the last that a row of a span sees, if images are bidirectional. It never
// falls from one row to the next.
TM_PORTABLE int bidirectional_end(const Batch& batch, const BatchSpan& span, int token) {
  const int own = Visibility::end(span.start + token);
  const int image = batch.segment_rows[span.first_row + token].image_end;
  const int last = span.start + span.tokens;
  return image < own ? own : (image < last ? image : last);
}

// What happens to scores between `softmax_scale` and the softmax.
struct ScoreRules {
  float softcap = 0;              // if positive, a score is this times the tanh of itself over this
  const float* slopes = nullptr;  // ALiBi's, [heads]: a score loses this for each token of distance
  const float* sinks = nullptr;   // [heads]: one more score, which has no value

  // Then the output cannot have group scales.
  TM_PORTABLE bool change_scores() const { return softcap > 0 || slopes != nullptr; }
};

// Causal attention over paged KV for any mix of prompt, decode and draft spans. The spans' own keys
// and values are already in the cache, and earlier ones were before `PlanAttention` and
// `RopeAngles` ran.
struct PagedAttention {
  static constexpr const char* kName = "attention";
  Batch batch{};
  AttentionShape shape{};
  Matrix queries{};  // [rows, heads * head_dim]
  KvCache cache{};
  float softmax_scale = 1;
  void* workspace = nullptr;  // as `PlanAttention` or an earlier layer left it
  // [rows, heads * head_dim], of the queries' type, or FP8 with a static scale or, for heads of
  // 128, group scales. Inert rows may be left unwritten.
  Operand out{};
  bool follows_gemm = false;  // RoPE had no kernel of its own. It changes no result
  ScoreRules scores{};
  // A row of an image also sees the image's later rows in its span.
  bool bidirectional_images = false;

  PlanAttention plan() const { return {batch, shape, cache, workspace, bidirectional_images}; }

  // Over a long context in an FP8 cache, Hopper multiplies the keys as they are stored: it rounds
  // each head of a wide span's queries to FP8, scaled to its largest value. Weights and values are
  // still multiplied in FP16, so no long sum is made in the FP8 tensor cores' short accumulators.
  bool may_round_queries() const {
    constexpr int kLongContext = 4096;
    return cache.dtype == DType::kFp8 && shape.head_dim == 128 && !scores.change_scores() &&
           batch.wide.longest - shape.visibility.begin(batch.wide.longest) > kLongContext;
  }

  Cost cost() const {
    return {batch.context_tokens * static_cast<double>(kv_bytes_per_token(shape, cache.dtype)) +
                static_cast<double>(queries.bytes() + out.values.bytes()),
            4 * batch.attended_pairs * shape.heads * shape.head_dim};
  }
};

// Uses only the batch's counts, and never shrinks as they grow.
std::int64_t attention_workspace_bytes(const Batch& batch, const AttentionShape& shape,
                                       Stream& stream);
std::int64_t cuda_attention_workspace_bytes(const Batch& batch, const AttentionShape& shape,
                                            CudaStream& stream);

// Throws unless the kernels can run these shapes and types.
void check_attention(const PagedAttention& op);

void run_cpu(const PlanAttention& op, ThreadPool& pool);
void run_cuda(const PlanAttention& op, CudaStream& stream);
void run_cpu(const PagedAttention& op, ThreadPool& pool);
void run_cuda(const PagedAttention& op, CudaStream& stream);

}  // namespace tokenmill
