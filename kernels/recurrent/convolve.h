#pragma once

#include "base/matrix.h"
#include "kernels/recurrent/plan.h"

namespace tokenmill {

constexpr int kConvolutionTaps = 4;  // of Mamba-2 and GDN
constexpr int kMostGatedTaps = 8;

// With y = bias + a weighted sum of each channel's last `taps` inputs, in FP32: out = silu(y), or
// with gates out = out_gate * y, where the inputs are in_gate * in, rounded to their type. Inputs
// before position 0 are zero. Rows start at multiples of 16 bytes, and inert ones are left
// unwritten.
struct Convolve {
  static constexpr const char* kName = "convolve";
  Batch batch{};
  RecurrentPlan plan{};
  Matrix in{};                     // [rows, channels]; channels is a multiple of 8
  Matrix in_gate{};                // like `in`, or absent
  Matrix out_gate{};               // likewise: both or neither
  int taps = kConvolutionTaps;     // with gates, from 1 to `kMostGatedTaps`
  const float* weights = nullptr;  // [channels, taps], the oldest input's first
  const float* bias = nullptr;     // [channels], or null
  // Where in a page its window is: [history + drafts, channels] of the input's type, the inputs
  // before the checkpoint and then those of the drafts.
  std::int64_t window = 0;
  Matrix out{};  // like `in`, and apart from it

  Cost cost() const { return {static_cast<double>(in.bytes() + out.bytes()), 0}; }

  TM_PORTABLE int history() const { return taps - 1; }
  std::int64_t window_bytes(std::int64_t channels, DType dtype, int drafts) const {
    return (history() + drafts) * channels * size_of(dtype);
  }
  TM_PORTABLE Matrix window_in(std::byte* page) const {
    return {page + window, in.dtype, history() + kMaxDrafts, in.cols, in.cols};
  }
  // The input of a token before a span's first, which is token 0; null stands for zeros. Row i of
  // the new window is token `certain - history + i`, which is never in an earlier row of the old.
  TM_PORTABLE const void* earlier_input(const RecurrentSpan& span, int token, int channel) const {
    if (span.start + token < 0 || token < -history()) return nullptr;
    return window_in(span.page).at(span.replayed + history() + token, channel);
  }
};

void validate(const Convolve& op);
void run_cpu(const Convolve& op, ThreadPool& pool);
void run_cuda(const Convolve& op, CudaStream& stream);

}  // namespace tokenmill
