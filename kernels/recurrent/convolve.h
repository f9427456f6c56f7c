#pragma once

#include "base/matrix.h"
#include "kernels/recurrent/plan.h"

namespace tokenmill {

constexpr int kConvolutionTaps = 4;

// out = silu(bias + a weighted sum of each channel's last four inputs), in FP32. Inputs before
// position 0 are zero. Rows start at multiples of 16 bytes, and inert ones are left unwritten.
struct Convolve {
  static constexpr const char* kName = "convolve";
  static constexpr int kHistory = kConvolutionTaps - 1;
  Batch batch{};
  RecurrentPlan plan{};
  Matrix in{};                     // [rows, channels]; channels is a multiple of 8
  const float* weights = nullptr;  // [channels, taps], the oldest input's first
  const float* bias = nullptr;     // [channels], or null
  // Where in a page its window is: [kHistory + drafts, channels] of the input's type, the inputs
  // before the checkpoint and then those of the drafts.
  std::int64_t window = 0;
  Matrix out{};  // like `in`, and apart from it

  Cost cost() const { return {static_cast<double>(in.bytes() + out.bytes()), 0}; }

  static std::int64_t window_bytes(std::int64_t channels, DType dtype, int drafts) {
    return (kHistory + drafts) * channels * size_of(dtype);
  }
  TM_PORTABLE Matrix window_in(std::byte* page) const {
    return {page + window, in.dtype, kHistory + kMaxDrafts, in.cols, in.cols};
  }
  // The input of a span's token, from -kHistory on; null stands for zeros. Row i of the new window
  // is token `certain - kHistory + i`, which is never in an earlier row of the old one.
  TM_PORTABLE const void* input(const RecurrentSpan& span, int token, int channel) const {
    if (token >= 0) return in.at(span.first_row + token, channel);
    if (span.start + token < 0) return nullptr;
    return window_in(span.page).at(span.replayed + kHistory + token, channel);
  }
};

void validate(const Convolve& op);
void run_cpu(const Convolve& op, ThreadPool& pool);
void run_cuda(const Convolve& op, CudaStream& stream);

}  // namespace tokenmill
