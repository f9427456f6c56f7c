#pragma once

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/ptx.cuh"

// 16-bit values whose type is known only at run time, which halves the number of kernels.

namespace tokenmill::recurrent {

using ptx::pack;
using ptx::widen_4;

__device__ inline void widen_8(uint4 words, DType dtype, float (&values)[8]) {
  const std::uint32_t pairs[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = ptx::unpack(pairs[i], dtype);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ inline uint4 narrow_8(const float (&values)[8], DType dtype) {
  return {pack(values[0], values[1], dtype), pack(values[2], values[3], dtype),
          pack(values[4], values[5], dtype), pack(values[6], values[7], dtype)};
}

__device__ inline float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

}  // namespace tokenmill::recurrent
