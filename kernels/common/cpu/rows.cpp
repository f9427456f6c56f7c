#include "kernels/common/cpu/rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/common/cpu/simd.h"

namespace tokenmill {
namespace {

const std::array<float, 256>& fp8_values() {
  static const std::array<float, 256> table = [] {
    std::array<std::uint8_t, 256> codes{};
    std::iota(codes.begin(), codes.end(), 0);
    std::array<float, 256> values{};
    widen(codes.data(), DType::kFp8, values.data(), 256);
    return values;
  }();
  return table;
}

// How many consecutive values of a row share a scale.
std::int64_t scale_run(const Operand& operand) {
  const bool grouped = operand.scaling == Scaling::kGroup || operand.scaling == Scaling::kBlock;
  return grouped ? kScaleBlock : operand.values.cols;
}

}  // namespace

float* thread_floats(ScratchUse use, std::int64_t count) {
  struct alignas(64) Line {
    float values[simd::kLanes];
  };
  thread_local std::array<std::vector<Line>, static_cast<std::size_t>(ScratchUse::kCount)> arrays;
  std::vector<Line>& lines = arrays[static_cast<std::size_t>(use)];
  const auto needed = static_cast<std::size_t>(ceil_div(count, simd::kLanes));
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<float*>(lines.data());
}

void load_row(const Operand& in, std::int64_t row, float* values) {
  const std::int64_t cols = in.values.cols;
  if (in.scaling == Scaling::kNone) {
    return simd::widen(in.values.at(row), in.values.dtype, values, cols);
  }
  const std::array<float, 256>& table = fp8_values();
  const auto* codes = in.values.at<std::uint8_t>(row);
  const std::int64_t run = scale_run(in);
  for (std::int64_t first = 0; first < cols; first += run) {
    const float scale = in.scales[scale_index(in, row, first)];
    const std::int64_t end = std::min(first + run, cols);
    for (std::int64_t i = first; i < end; ++i) values[i] = table[codes[i]] * scale;
  }
}

void store_row(float* values, const Operand& out, std::int64_t row, DType through) {
  const std::int64_t cols = out.values.cols;
  if (out.scaling != Scaling::kNone) {
    round_values(values, cols, through);
    const std::int64_t run = scale_run(out);
    for (std::int64_t first = 0; first < cols; first += run) {
      const std::int64_t end = std::min(first + run, cols);
      float& scale = out.scales[scale_index(out, row, first)];
      if (out.scaling != Scaling::kTensor) {
        float largest = 0;
        for (std::int64_t i = first; i < end; ++i) largest = std::max(largest, std::abs(values[i]));
        scale = largest / kFp8Max;
      }
      const float inverse = inverse_scale(scale);
      for (std::int64_t i = first; i < end; ++i) values[i] *= inverse;
    }
  }
  simd::narrow(values, out.values.at(row), out.values.dtype, cols);
}

void round_values(float* values, std::int64_t count, DType dtype) {
  if (dtype == DType::kF32) return;
  constexpr std::int64_t kPiece = 1024;
  std::uint16_t codes[kPiece];
  for (std::int64_t first = 0; first < count; first += kPiece) {
    simd::narrow(values + first, codes, dtype, std::min(kPiece, count - first));
    simd::widen(codes, dtype, values + first, std::min(kPiece, count - first));
  }
}

void add_values(float* values, const float* other, std::int64_t count) {
  simd::dispatch([=]<class V>() {
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      const std::int64_t left = count - i;
      simd::store_first(
          simd::load_first<V>(values + i, left) + simd::load_first<V>(other + i, left), values + i,
          left);
    }
  });
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, halved.
void apply_gelu(float* values, std::int64_t count) {
  simd::dispatch([=]<class V>() {
    const V one = V::splat(1);
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      const V x = simd::load_first<V>(values + i, count - i);
      const V t = one / fma(max(x, V() - x), V::splat(0.23164189F), one);
      V series = fma(t, V::splat(0.5307027145F), V::splat(-0.7265760135F));
      series = fma(series, t, V::splat(0.7107068705F));
      series = fma(series, t, V::splat(-0.142248368F));
      series = fma(series, t, V::splat(0.127414796F));
      const V tail = series * t * exp(x * x * V::splat(-0.5F));
      simd::store_first(x * if_less(x, V(), tail, one - tail), values + i, count - i);
    }
  });
}

void apply_swiglu(float* gate, const float* up, std::int64_t count) {
  simd::dispatch([=]<class V>() {
    for (std::int64_t i = 0; i < count; i += simd::kLanes) {
      const V g = simd::load_first<V>(gate + i, count - i);
      const V silu = g / (V::splat(1) + exp(V() - g));
      simd::store_first(silu * simd::load_first<V>(up + i, count - i), gate + i, count - i);
    }
  });
}

}  // namespace tokenmill
