#include "kernels/recurrent/convolve.h"

#include <algorithm>

#include "kernels/common/cpu/rows.h"
#include "kernels/common/cpu/simd.h"

namespace tokenmill {
namespace {

constexpr int kConvolvedAtOnce = 256;  // channels

void convolve_span(const Convolve& op, const RecurrentSpan& span, int first, int count) {
  float inputs[kMostGatedTaps][kConvolvedAtOnce];  // a ring
  float sums[kConvolvedAtOnce];
  float factors[kConvolvedAtOnce];
  std::fill_n(factors, count, 1.0F);
  const int history = op.history();
  const DType dtype = op.in.dtype;
  const auto place = [&](int token) { return inputs[(token + op.taps) % op.taps]; };
  const auto gate = [&](const Matrix& gates, int token, float* values) {
    simd::widen(gates.at(span.first_row + token, first), dtype, factors, count);
    for (int i = 0; i < count; ++i) values[i] *= factors[i];
  };
  const auto load = [&](int token, float* values) {
    const void* source =
        token < 0 ? op.earlier_input(span, token, first) : op.in.at(span.first_row + token, first);
    if (source == nullptr) return static_cast<void>(std::fill_n(values, count, 0.0F));
    simd::widen(source, dtype, values, count);
    if (token < 0 || !op.in_gate.present()) return;
    gate(op.in_gate, token, values);
    round_values(values, count, dtype);
  };
  for (int token = -history; token < span.tokens; ++token) {
    load(token, place(token));
    if (token < 0) continue;
    for (int i = 0; i < count; ++i) sums[i] = op.bias != nullptr ? op.bias[first + i] : 0;
    for (int tap = 0; tap < op.taps; ++tap) {
      const float* values = place(token - history + tap);
      const float* weights = op.weights + first * op.taps + tap;
      for (int i = 0; i < count; ++i) sums[i] += weights[i * op.taps] * values[i];
    }
    op.out_gate.present() ? gate(op.out_gate, token, sums) : apply_swiglu(sums, factors, count);
    simd::narrow(sums, op.out.at(span.first_row + token, first), dtype, count);
  }
  const auto keep = [&](std::byte* page, int after, int drafts) {
    for (int row = 0; row < history + drafts; ++row) {
      load(after - history + row, sums);
      simd::narrow(sums, op.window_in(page).at(row, first), dtype, count);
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
