#pragma once

#include "kernels/mla/mla.h"

// Multi-head latent attention (MLA) in its expanded form, for wide spans: under a third of the
// absorbed form's arithmetic. Their contexts (see `WideSpans`) are taken a chunk at a time:
// `GatherLatents`, a GEMM that makes every head's keys and values from the latents, then
// `AttendExpanded`.

namespace tokenmill {

// The sizes of a head in the expanded form: those of DeepSeek-V2 and V3, and of Kimi K2.
constexpr int kExpandedKeyDim = 128;
constexpr int kExpandedRopeDim = 64;
constexpr int kExpandedValueDim = 128;

// Whether `AttendExpanded` is the faster form on this stream.
bool prefers_expanded(Stream& stream);
bool prefers_expanded_cuda(const CudaStream& stream);

// Copies a chunk of the wide spans' cached lines in a 16-bit type, with zeros between and after the
// spans.
struct GatherLatents {
  static constexpr const char* kName = "gather_latents";
  Batch batch{};
  LatentCache cache{};
  void* plan = nullptr;  // as `PlanMla` left it, with `expands`
  int first = 0;         // of the chunk in the contexts; a multiple of `WideSpans::kAlignment`
  Matrix lines{};        // [a multiple of that too, line]

  TM_PORTABLE MlaShape shape() const {
    return {.rank = static_cast<int>(lines.cols) - kExpandedRopeDim, .rope_dim = kExpandedRopeDim};
  }
  Cost cost() const { return {2.0 * static_cast<double>(lines.bytes()), 0}; }
};

// Causal attention of the wide spans' rows over one chunk. Chunks must come in order: a span that
// began in an earlier one goes on from its rows of `out` and `log_sums`. Other rows are left alone.
struct AttendExpanded {
  static constexpr const char* kName = "expanded_attention";
  Batch batch{};
  int heads = 0;
  void* plan = nullptr;
  int first = 0;
  HeadMatrices queries{};          // [rows, key_dim]
  HeadMatrices rotated_queries{};  // [rows, rope_dim]
  Matrix keys_values{};            // [chunk, heads * (key_dim + value_dim)]
  Matrix rotated_keys{};           // [chunk, rope_dim], which all heads share
  float softmax_scale = 1;
  Matrix log_sums{};  // [rows, heads] FP32: the base-2 log of each softmax's sum so far
  Matrix out{};       // [rows, heads * value_dim]

  Cost cost() const {
    const double share = static_cast<double>(keys_values.rows) / batch.wide.context;
    return {static_cast<double>(keys_values.bytes()) + 2.5 * static_cast<double>(out.bytes()),
            2 * share * batch.attended_pairs * heads *
                (kExpandedKeyDim + kExpandedRopeDim + kExpandedValueDim)};
  }
};

void validate(const GatherLatents& op);
void validate(const AttendExpanded& op);

void run_cpu(const GatherLatents& op, ThreadPool& pool);
void run_cuda(const GatherLatents& op, CudaStream& stream);
void run_cpu(const AttendExpanded& op, ThreadPool& pool);
void run_cuda(const AttendExpanded& op, CudaStream& stream);

}  // namespace tokenmill
