#pragma once

#include "kernels/attention/cuda/plan.h"
#include "kernels/attention/cuda/softmax.cuh"

namespace tokenmill::attention {

__device__ inline float static_out_factor(const Problem& problem) {
  return problem.out.scaling == Scaling::kTensor ? inverse_scale(*problem.out.scales) : 1;
}

// Where one head of a row goes. FP8 gets the bits that converting the 16-bit result would give.
struct HeadOutput {
  __device__ HeadOutput(const Problem& problem, const RowRange& rows, int row, int kv_head)
      : values(static_cast<std::byte*>(problem.out.values.data) +
               (problem.element(problem.out.values, rows, row, kv_head)
                << (problem.out.scaling == Scaling::kNone ? 1 : 0))),
        scale(problem.group_scale(rows, row, kv_head)) {}

  // Four columns. Under group scales, a warp calls it for the whole head.
  template <bool kMayScaleHeads>
  __device__ void write(const Problem& problem, int col, const PartialOutput& sum,
                        float static_factor) const {
    float4 x = sum.finish(problem.value_scale);
    float factor = static_factor;
    if (problem.out.scaling != Scaling::kNone) {
      const DType dtype = problem.queries.dtype;
      x = widen_4({pack(x.x, x.y, dtype), pack(x.z, x.w, dtype)}, dtype);
    }
    if (kMayScaleHeads && problem.out.scaling == Scaling::kGroup) {
      const float largest = fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
      factor = inverse_scale(*scale = lane_max(largest) / kFp8Max);
    }
    store_4(values, col, problem.out.values.dtype, scaled(x, factor));
  }

  void* values;
  float* scale;
};

}  // namespace tokenmill::attention
