#include "kernels/recurrent/convolve.h"

#include <algorithm>

#include "kernels/common/cpu/rows.h"
#include "kernels/common/cpu/simd.h"

namespace tokenmill {
namespace {

constexpr int kConvolvedAtOnce = 256;  // channels

void convolve_span(const Convolve& op, const RecurrentSpan& span, int first, int count) {
  float inputs[kConvolutionTaps][kConvolvedAtOnce];  // a ring
  float sums[kConvolvedAtOnce];
  float ones[kConvolvedAtOnce];
  std::fill_n(ones, count, 1.0F);
  const auto place = [&](int token) {
    return inputs[(token + kConvolutionTaps) % kConvolutionTaps];
  };
  const auto load = [&](int token, float* values) {
    const void* source = op.input(span, token, first);
    if (source != nullptr) return simd::widen(source, op.in.dtype, values, count);
    std::fill_n(values, count, 0.0F);
  };
  for (int token = -Convolve::kHistory; token < span.tokens; ++token) {
    load(token, place(token));
    if (token < 0) continue;
    for (int i = 0; i < count; ++i) sums[i] = op.bias != nullptr ? op.bias[first + i] : 0;
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      const float* values = place(token - Convolve::kHistory + tap);
      const float* weights = op.weights + first * kConvolutionTaps + tap;
      for (int i = 0; i < count; ++i) sums[i] += weights[i * kConvolutionTaps] * values[i];
    }
    apply_swiglu(sums, ones, count);
    simd::narrow(sums, op.out.at(span.first_row + token, first), op.out.dtype, count);
  }
  const auto keep = [&](std::byte* page, int after, int drafts) {
    for (int row = 0; row < Convolve::kHistory + drafts; ++row) {
      load(after - Convolve::kHistory + row, sums);
      simd::narrow(sums, op.window_in(page).at(row, first), op.in.dtype, count);
    }
  };
  if (span.snapshot_after > 0) keep(span.snapshot_page, span.snapshot_after, 0);
  keep(span.page, span.certain, span.tokens - span.certain);
}

}  // namespace

void run_cpu(const Convolve& op, ThreadPool& pool) {
  validate(op);
  const auto channels = static_cast<int>(op.in.cols);
  const std::int64_t pieces = ceil_div(channels, kConvolvedAtOnce);
  pool.for_each(op.batch.span_count * pieces, [&](std::int64_t task, int /*thread*/) {
    const RecurrentSpan& span = op.plan.spans[task / pieces];
    const int first = static_cast<int>(task % pieces) * kConvolvedAtOnce;
    if (span.tokens > 0)
      convolve_span(op, span, first, std::min(kConvolvedAtOnce, channels - first));
  });
}

}  // namespace tokenmill
