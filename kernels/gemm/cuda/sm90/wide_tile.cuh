#pragma once

// A tile of 128 rows of x by 256 of the weight, as the dense and the expert GEMM hold it. Two
// warpgroups multiply 64 rows each; pairs of sums are numbered as in warp_output.cuh.

#include "kernels/gemm/cuda/sm90/warp_output.cuh"
#include "kernels/pointwise/cuda/gate.cuh"

namespace tokenmill::linear {

constexpr int kTiledRows = 128;  // of x, and of each half of the weights: gate and up under kGlu
constexpr int kTiledBuffers = 4;
constexpr int kTiledBoxBytes = kTiledRows * kSliceBytes;

struct TiledShared {
  std::byte buffers[kTiledBuffers][3][kTiledBoxBytes];  // x, then the two halves
  std::byte out[8][2][kWarpBoxBytes];                   // two boxes for each warp
  float weight_scales[2][2 * kTiledRows];               // for each warpgroup
  std::uint64_t barriers[kTiledBuffers][2];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Thread t of a warpgroup brings the scales of row t of each half.
template <int kHalfRows = kTiledRows>
__device__ void share_weight_scales(TiledShared& shared, const float (&weight_scales)[2]) {
  const int group = threadIdx.x / 128;
  float* all = shared.weight_scales[group];
  ptx::meet(1 + group, 128);
  if (threadIdx.x % 128 < kHalfRows) {
    all[threadIdx.x % 128] = weight_scales[0];
    all[kHalfRows + threadIdx.x % 128] = weight_scales[1];
  }
  ptx::meet(1 + group, 128);
}

template <class T, int kHalfRows>
__device__ float2 scaled_pair(const TiledShared& shared, const float (&sums)[kHalfRows], int pair,
                              const float (&token_scales)[2]) {
  if constexpr (!std::is_same_v<T, Fp8>) return {sums[2 * pair], sums[2 * pair + 1]};
  const auto* all = reinterpret_cast<const float2*>(shared.weight_scales[threadIdx.x / 128]);
  const float2 scales = all[pair / 2 * 4 + threadIdx.x % 4];
  return {sums[2 * pair] * (token_scales[pair % 2] * scales.x),
          sums[2 * pair + 1] * (token_scales[pair % 2] * scales.y)};
}

// The codes of a pair of outputs, from the function that gives scaled sums. A gate is plain SiLU.
template <class Out, bool kGated, int kHalfRows = kTiledRows, class Pairs>
__device__ std::uint32_t output_codes(const Pairs& scaled, int pair) {
  const float2 first = scaled(pair);
  if constexpr (!kGated) return narrow_pair<Out>(first);
  const float2 up = scaled((pair + kHalfRows / 4) % (kHalfRows / 2));
  constexpr auto kGate = std::is_same_v<Out, Fp8> ? swiglu_for_fp8 : swiglu;
  return narrow_pair<Out>({kGate(first.x, up.x), kGate(first.y, up.y)});
}

#endif

}  // namespace tokenmill::linear
