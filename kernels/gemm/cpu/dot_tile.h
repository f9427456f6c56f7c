#pragma once

#include <algorithm>

#include "kernels/common/cpu/simd.h"

// The register-blocked core of the CPU's GEMM. Every output is one vector of 16 running sums that
// takes the inputs in order, 32 per step, and is added up at the end. The tile's shape and the cuts
// along the inputs therefore change no bit.

namespace tokenmill::simd {

constexpr int kDotStep = 2 * kLanes;

// One of the two vectors of a step. For bfloat16 on x86 they are the even and the odd values, which
// widen in one instruction; activations are packed by the same function, so the lanes agree.
template <class V, class T>
V load_half_step(const V& /*level*/, const T* step, int half) {
  return V::load(step + half * kLanes);
}

template <int kCount, class V>
void store_sums(const V* vectors, float* sums) {
  TM_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = sum(vectors[i]);
}

#ifdef __x86_64__
TM_AVX2 inline __m256 half_of_pairs(const BFloat16* pairs, int half) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(pairs));
  return _mm256_castsi256_ps(half == 0 ? _mm256_slli_epi32(bits, 16)
                                       : _mm256_and_si256(bits, _mm256_set1_epi32(-65536)));
}

TM_AVX2 inline Avx2 load_half_step(const Avx2& /*level*/, const BFloat16* step, int half) {
  const BFloat16* pairs = step + static_cast<std::ptrdiff_t>(half) * kLanes;
  return {half_of_pairs(pairs, 0), half_of_pairs(pairs, 1)};
}

TM_AVX512 inline Avx512 load_half_step(const Avx512& /*level*/, const BFloat16* step, int half) {
  const __m512i bits = _mm512_loadu_si512(step);
  return Avx512(_mm512_castsi512_ps(half == 0 ? _mm512_slli_epi32(bits, 16)
                                              : _mm512_and_si512(bits, _mm512_set1_epi32(-65536))));
}

// Four sums for less than the price of two, each in the order of `sum`.
template <>
TM_AVX512 inline void store_sums<4>(const Avx512* v, float* sums) {
  const __m512 ab = _mm512_shuffle_f32x4(v[0].all, v[1].all, 0x44) +
                    _mm512_shuffle_f32x4(v[0].all, v[1].all, 0xee);
  const __m512 cd = _mm512_shuffle_f32x4(v[2].all, v[3].all, 0x44) +
                    _mm512_shuffle_f32x4(v[2].all, v[3].all, 0xee);
  const __m512 fours = _mm512_shuffle_f32x4(ab, cd, 0x88) + _mm512_shuffle_f32x4(ab, cd, 0xdd);
  const __m512 twos = fours + _mm512_permute_ps(fours, 0x4e);
  const __m512 ones = twos + _mm512_permute_ps(twos, 0xb1);
  _mm_storeu_ps(sums, _mm512_castps512_ps128(_mm512_maskz_compress_ps(0x1111, ones)));
}
#endif

// Reorders a row of whole steps, in place, to the lanes that `load_half_step` gives T.
template <class V, class T>
void pack_steps(float* values, std::int64_t count) {
  if constexpr (std::is_same_v<T, BFloat16> && !std::is_same_v<V, Generic>) {
    for (float* step = values; step < values + count; step += kDotStep) {
      T codes[kDotStep];
      V::load(step).store(codes);
      V::load(step + kLanes).store(codes + kLanes);
      load_half_step(V(), codes, 0).store(step);
      load_half_step(V(), codes, 1).store(step + kLanes);
    }
  }
}

constexpr int kPanelOutputs = 64;

// Some rows of packed activations against up to `kPanelOutputs` rows of weights.
template <class T>
struct DotPanel {
  const float* x;  // zero from `inputs` to the end of the step
  std::int64_t x_stride;
  const T* weights;
  std::int64_t weight_stride;
  std::int64_t inputs;
  int outputs;
  float* sums;  // [rows, kPanelOutputs]
};

// `totals` is [kRows, kCols].
template <int kRows, class V, int kCols, class T>
void dot_step(V* totals, const float* x, std::int64_t x_stride, const T* const (&weights)[kCols],
              std::int64_t k) {
  TM_UNROLL for (int half = 0; half < 2; ++half) {
    auto w = zeros<V, kCols>();
    TM_UNROLL for (int c = 0; c < kCols; ++c) w[c] = load_half_step(w[c], weights[c] + k, half);
    TM_UNROLL for (int r = 0; r < kRows; ++r) {
      const V value = V::load(x + r * x_stride + static_cast<std::ptrdiff_t>(half) * kLanes);
      TM_UNROLL for (int c = 0; c < kCols; ++c) {
        totals[r * kCols + c] = fma(value, w[c], totals[r * kCols + c]);
      }
    }
    // Keeps the compiler from holding a step's weights in registers that the totals need.
    asm volatile("" ::: "memory");
  }
}

template <class V, int kRows, int kCols, class T>
void dot_panel(const DotPanel<T> panel) {
  // The inputs are cut so that the activations of a cut stay in the first-level cache.
  constexpr std::int64_t kMostPerCut = 4608 / kRows;
  const std::int64_t cuts = ceil_div(panel.inputs, kMostPerCut);
  const std::int64_t cut = round_up(ceil_div(panel.inputs, cuts), kDotStep);
  // One row runs at the speed of memory, which needs several kilobytes on their way.
  const std::int64_t tiles_ahead = kRows == 1 && panel.inputs <= 1024 ? 2 : 1;
  const std::uintptr_t ahead = tiles_ahead * kCols * panel.weight_stride * sizeof(T);
  alignas(64) float carried[kPanelOutputs][kRows][kLanes];

  for (std::int64_t begin = 0; begin < panel.inputs; begin += cut) {
    const std::int64_t end = std::min(begin + cut, panel.inputs);
    for (int first = 0; first < panel.outputs; first += kCols) {
      const T* weights[kCols];
      auto totals = zeros<V, kRows * kCols>();
      TM_UNROLL for (int c = 0; c < kCols; ++c) {
        weights[c] = panel.weights + std::min(first + c, panel.outputs - 1) * panel.weight_stride;
      }
      if (begin > 0) {
        TM_UNROLL for (int i = 0; i < kRows * kCols; ++i) {
          totals[i] = V::load(carried[first + i % kCols][i / kCols]);
        }
      }
      std::int64_t k = begin;
      for (; k + kDotStep <= end; k += kDotStep) {
        TM_UNROLL for (int c = 0; c < kCols; ++c) {
          const std::uintptr_t next = reinterpret_cast<std::uintptr_t>(weights[c] + k) + ahead;
          // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the weights
          __builtin_prefetch(reinterpret_cast<const void*>(next), 0, kRows == 1 ? 2 : 3);
        }
        dot_step<kRows>(totals.data(), panel.x + k, panel.x_stride, weights, k);
      }
      if (k < end) {
        T padded[kCols][kDotStep] = {};
        TM_UNROLL for (int c = 0; c < kCols; ++c) {
          // Eight at a time: a call to memcpy would push the totals out of their registers.
          TM_UNROLL for (int i = 0; i < kDotStep - 8; i += 8) {
            if (k + i < end) std::memcpy(&padded[c][i], weights[c] + k + i, 8 * sizeof(T));
          }
          weights[c] = padded[c];
        }
        dot_step<kRows>(totals.data(), panel.x + k, panel.x_stride, weights, 0);
      }
      if (end < panel.inputs) {
        TM_UNROLL for (int i = 0; i < kRows * kCols; ++i) {
          totals[i].store(carried[first + i % kCols][i / kCols]);
        }
      } else {
        TM_UNROLL for (std::int64_t r = 0; r < kRows; ++r) {
          store_sums<kCols>(&totals[r * kCols], panel.sums + r * kPanelOutputs + first);
        }
      }
    }
  }
}

}  // namespace tokenmill::simd
