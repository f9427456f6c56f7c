#pragma once

#include <cmath>
#include <numbers>

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill::attention {

using namespace ptx;

// Finite, so that a row that has seen only masked scores has weights of 0 and not NaN.
constexpr float kNoPeak = -1e30F;

__device__ inline float sink_logit(float sink) {
  return fmaxf(sink * std::numbers::log2e_v<float>, kNoPeak);
}

__device__ inline float fast_tanh(float x) {
  float y = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The part of a soft cap that is not linear.
template <int kFragments>
__device__ void take_tanh(float (&scores)[kFragments][4], float factor) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) {
    scores[i / 4][i % 4] = fast_tanh(scores[i / 4][i % 4] * factor);
  }
}

// The online softmax of the two rows that a lane has in a tensor-core fragment, in base 2.
struct RunningSoftmax {
  // Weights may reach 2 to this power before the peak moves, so outputs are seldom rescaled.
  static constexpr float kHeadroom = 8;

  float peak[2] = {kNoPeak, kNoPeak};
  float total[2] = {};  // this lane's columns only
  float decay[2] = {};

  // Makes a sink, in natural units, the row's first score.
  __device__ void start_with(int row, float sink) {
    peak[row] = sink_logit(sink);
    total[row] = threadIdx.x % 4 == 0 ? 1 : 0;
  }

  // Turns scores, in fragments of eight columns, into weights. The whole warp calls `on_move` if
  // the outputs so far need `rescale`.
  template <int kFragments, class OnMove>
  __device__ void weigh(float (&scores)[kFragments][4], const float (&scales)[2],
                        const OnMove& on_move) {
    raise_peaks(scores, scales, on_move);
    exponentiate(scores, scales);
  }

  template <int kFragments, class OnMove>
  __device__ void raise_peaks(const float (&scores)[kFragments][4], const float (&scales)[2],
                              const OnMove& on_move) {
    float top[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float even = scores[0][2 * row];
      float odd = scores[0][2 * row + 1];
#pragma unroll
      for (int i = 1; i < kFragments; ++i) {
        even = fmaxf(even, scores[i][2 * row]);
        odd = fmaxf(odd, scores[i][2 * row + 1]);
      }
      top[row] = fmaxf(even, odd) * scales[row];
    }
    if (__any_sync(kAllLanes, top[0] > peak[0] + kHeadroom || top[1] > peak[1] + kHeadroom)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        // Each row decides for itself, so that its neighbours cannot change its bits.
        const float own = quad_max(top[row]);
        const float higher = own > peak[row] + kHeadroom ? own : peak[row];
        decay[row] = fast_exp2(peak[row] - higher);
        total[row] *= decay[row];
        peak[row] = higher;
      }
      on_move();
    }
  }

  template <int kFragments>
  __device__ void exponentiate(float (&scores)[kFragments][4], const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        scores[i][j] = fast_exp2(fmaf(scores[i][j], scales[j / 2], -peak[j / 2]));
        total[j / 2] += scores[i][j];
      }
    }
  }

  template <int kFragments>
  __device__ void rescale(float (&outputs)[kFragments][4]) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) outputs[i][j] *= decay[j / 2];
    }
  }
};

__device__ inline float4 scaled(float4 x, float factor) {
  return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

// Four outputs of a row, not yet normalised, over some of its keys.
struct PartialOutput {
  float4 values{};
  float peak = kNoPeak;
  float total = 0;

  __device__ void add(float4 x, float weight) {
    values = {fmaf(x.x, weight, values.x), fmaf(x.y, weight, values.y), fmaf(x.z, weight, values.z),
              fmaf(x.w, weight, values.w)};
  }

  // A part whose peak is minus infinity adds nothing.
  template <int kParts>
  __device__ void absorb(const PartialOutput (&parts)[kParts]) {
    float higher = peak;
#pragma unroll
    for (const PartialOutput& part : parts) higher = fmaxf(higher, part.peak);
    const float decay = fast_exp2(peak - higher);
    values = scaled(values, decay);
    total *= decay;
    peak = higher;
#pragma unroll
    for (const PartialOutput& part : parts) {
      const float weight = fast_exp2(part.peak - higher);
      add(part.values, weight);
      total = fmaf(part.total, weight, total);
    }
  }

  __device__ float4 finish(float scale) const { return scaled(values, __fdividef(scale, total)); }
};

// Four columns of the merge of other blocks' parts, in order. `row_of(part)` has `width` outputs,
// then the peak and the total.
template <int kInFlight, class RowOf>
__device__ PartialOutput merge_parts(int count, int width, int col, const RowOf& row_of) {
  PartialOutput sum;
#pragma unroll 1
  for (int first = 0; first < count; first += kInFlight) {
    PartialOutput parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float* row = row_of(min(first + i, count - 1));
      const float2 scales = __ldcg(reinterpret_cast<const float2*>(row + width));
      parts[i] = {__ldcg(reinterpret_cast<const float4*>(row + col)),
                  first + i < count ? scales.x : -INFINITY, scales.y};
    }
    sum.absorb(parts);
  }
  return sum;
}

}  // namespace tokenmill::attention
