#pragma once

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/mla/mla.h"

namespace tokenmill::latent {

// Takes chunk `index`, of 16 bytes, of a line in an FP8 cache to its place in a 16-bit `line`.
template <class T>
__device__ void widen_chunk(const uint4& chunk, int index, int rank, float scale, uint4* line) {
  if (index >= rank / 16) {
    line[index + rank / 16] = chunk;
    return;
  }
  const auto scaled = [&](std::uint32_t halves) {
    const float2 pair = ptx::unpack(halves, DType::kF16);
    return ptx::pack<T>(pair.x * scale, pair.y * scale);
  };
  const auto widen = [&](std::uint32_t first, std::uint32_t second) {
    const uint2 low = ptx::widen_fp8(first);
    const uint2 high = ptx::widen_fp8(second);
    return uint4{scaled(low.x), scaled(low.y), scaled(high.x), scaled(high.y)};
  };
  line[2 * index] = widen(chunk.x, chunk.y);
  line[2 * index + 1] = widen(chunk.z, chunk.w);
}

}  // namespace tokenmill::latent
