#pragma once

namespace tokenmill::attention {

// Spelled out, so that RoPE gives the same bits in its own kernel and in a GEMM's.
__device__ inline void rotate(float& low, float& high, float cosine, float sine) {
  const float old = low;
  low = fmaf(old, cosine, -__fmul_rn(high, sine));
  high = fmaf(high, cosine, __fmul_rn(old, sine));
}

}  // namespace tokenmill::attention
