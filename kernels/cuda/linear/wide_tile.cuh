#pragma once

// A tile of 128 rows of x by 256 of the weight, as the dense and the expert GEMM hold it. Two
// warpgroups multiply 64 rows each; pairs of sums are numbered as in warp_output.cuh.

#include "kernels/cuda/linear/warp_output.cuh"

namespace tokenmill::linear {

constexpr int kTiledRows = 128;  // of x, and of each half of the weights: gate and up under SwiGLU
constexpr int kTiledStages = 4;
constexpr int kTiledBoxBytes = kTiledRows * kSliceBytes;

struct TiledShared {
  std::byte stages[kTiledStages][3][kTiledBoxBytes];  // x, then the two halves
  std::byte out[8][2][kWarpBoxBytes];                 // two boxes for each warp
  float weight_scales[2][2 * kTiledRows];             // for each warpgroup
  std::uint64_t barriers[kTiledStages][2];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Thread t of a warpgroup brings the scales of row t of each half.
__device__ inline void share_weight_scales(TiledShared& shared, const float (&weight_scales)[2]) {
  const int group = threadIdx.x / 128;
  float* all = shared.weight_scales[group];
  sync_threads(1 + group, 128);
  all[threadIdx.x % 128] = weight_scales[0];
  all[kTiledRows + threadIdx.x % 128] = weight_scales[1];
  sync_threads(1 + group, 128);
}

// `kReread` keeps the compiler from holding scales in registers between calls.
template <class T, bool kReread = false>
__device__ float2 scaled_pair(const TiledShared& shared, const float (&sums)[kTiledRows], int pair,
                              const float (&token_scales)[2]) {
  if constexpr (!std::is_same_v<T, Fp8>) return {sums[2 * pair], sums[2 * pair + 1]};
  const auto* all = reinterpret_cast<const float2*>(shared.weight_scales[threadIdx.x / 128]);
  const float2* own = all + pair / 2 * 4 + threadIdx.x % 4;
  float2 scales;
  if constexpr (kReread) {
    asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(scales.x), "=f"(scales.y)
                 : "r"(shared_address(own)));
  } else {
    scales = *own;
  }
  return {sums[2 * pair] * (token_scales[pair % 2] * scales.x),
          sums[2 * pair + 1] * (token_scales[pair % 2] * scales.y)};
}

// A pair of outputs, from the function that gives scaled sums.
template <bool kGated, class Pairs>
__device__ float2 output_pair(const Pairs& scaled, int pair) {
  const float2 first = scaled(pair);
  if constexpr (!kGated) return first;
  const float2 up = scaled((pair + kTiledRows / 4) % (kTiledRows / 2));
  return {swiglu(first.x, up.x), swiglu(first.y, up.y)};
}

#endif

}  // namespace tokenmill::linear
