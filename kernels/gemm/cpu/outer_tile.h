#pragma once

#include "kernels/gemm/cpu/dot_tile.h"

// The CPU's GEMM for many rows with AVX2, whose 16 registers leave a tile of dot products waiting
// for its loads. Here a lane is an output instead, so both operands are transposed first. The bits
// are those of dot_tile.h: each of its 16 running sums is made by itself, as a chain over every
// sixteenth input, and they are added in the same pairs.

namespace tokenmill::simd {

constexpr int kOuterRows = 6;

// A transposed tile of `width` rows is [kLanes chains, steps + 1, width]. The spare step keeps the
// chains in different cache sets.
struct OuterLayout {
  explicit OuterLayout(std::int64_t inputs) : steps(round_up(inputs, kDotStep) / kLanes) {}
  std::int64_t chain_floats(int width) const { return (steps + 1) * width; }
  std::int64_t tile_floats(int width) const { return kLanes * chain_floats(width); }

  std::int64_t steps;
};

template <class V>
constexpr bool kHasOuterTile = false;

#ifdef __x86_64__
template <>
inline constexpr bool kHasOuterTile<Avx2> = true;

// Each lane of the first `kCount` vectors goes to its chain. Chains are `stride` apart.
template <int kCount>
TM_AVX2 inline void store_transposed(const __m256 (&rows)[8], int first_lane, float* out,
                                     std::int64_t stride) {
  // Neighbouring chains are those that `sum` adds first.
  constexpr int kChainOf[kLanes] = {0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15};
  __m256 pairs[8];
  __m256 quads[8];
  TM_UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  TM_UNROLL for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  TM_UNROLL for (int i = 0; i < 8; ++i) {
    const __m256 lane = i < 4 ? _mm256_permute2f128_ps(quads[i % 4], quads[4 + i % 4], 0x20)
                              : _mm256_permute2f128_ps(quads[i % 4], quads[4 + i % 4], 0x31);
    std::memcpy(out + kChainOf[first_lane + i] * stride, &lane, kCount * sizeof(float));
  }
}

// Writes `kCount` of the `width` columns of a transposed tile. Rows are `inputs` long. Those from
// `count` on repeat the last.
template <int kCount, class T>
TM_AVX2 inline void transpose_rows(const Avx2& level, const T* source, std::int64_t stride,
                                   int count, std::int64_t inputs, int width, float* out) {
  const OuterLayout layout(inputs);
  const T* rows[8];
  TM_UNROLL for (int r = 0; r < 8; ++r) rows[r] = source + std::min(r, count - 1) * stride;
  T padded[8][kDotStep] = {};
  for (std::int64_t k = 0, at = 0; k < inputs; k += kDotStep, at += kDotStep) {
    if (k + kDotStep > inputs) {
      for (int r = 0; r < 8; ++r) {
        std::memcpy(padded[r], rows[r] + k, (inputs - k) * sizeof(T));
        rows[r] = padded[r];
      }
      at = 0;
    }
    TM_UNROLL for (int half = 0; half < 2; ++half) {
      __m256 low[8];
      __m256 high[8];
      TM_UNROLL for (int r = 0; r < 8; ++r) {
        const Avx2 values = load_half_step(level, rows[r] + at, half);
        low[r] = values.low;
        high[r] = values.high;
      }
      float* step = out + (k / kLanes + half) * width;
      store_transposed<kCount>(low, 0, step, layout.chain_floats(width));
      store_transposed<kCount>(high, 8, step, layout.chain_floats(width));
    }
  }
}

// `x` is a tile of `kOuterRows`, and `weights` one of `kLanes`. `sums` is as in `DotPanel`.
TM_AVX2 inline void outer_tile(const Avx2& /*level*/, const float* x, const float* weights,
                               std::int64_t steps, float* sums) {
  alignas(64) float waiting[4][kOuterRows][kLanes];  // sums of 1, 2, 4 and 8 chains
  for (int chain = 0; chain < kLanes; ++chain, x += kOuterRows, weights += kLanes) {
    auto totals = zeros<Avx2, kOuterRows>();
#pragma GCC unroll 2
    for (std::int64_t step = 0; step < steps; ++step, x += kOuterRows, weights += kLanes) {
      const Avx2 w = Avx2::load(weights);
      TM_UNROLL for (int r = 0; r < kOuterRows; ++r) {
        totals[r] = fma(Avx2::splat(x[r]), w, totals[r]);
      }
    }
    int level = 0;
    for (; (chain >> level & 1) != 0; ++level) {
      TM_UNROLL for (int r = 0; r < kOuterRows; ++r) {
        totals[r] = Avx2::load(waiting[level][r]) + totals[r];
      }
    }
    float* to = level < 4 ? waiting[level][0] : sums;
    const std::int64_t stride = level < 4 ? kLanes : kPanelOutputs;
    TM_UNROLL for (int r = 0; r < kOuterRows; ++r) totals[r].store(to + r * stride);
  }
}
#endif

}  // namespace tokenmill::simd
