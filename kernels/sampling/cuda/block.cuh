#pragma once

#include "kernels/common/cuda/warp.cuh"
#include "kernels/sampling/sample_rules.h"

// What the threads of a sampling block share, and how they agree on a value. A function that takes
// `Shared` is called by the whole block, and gives every thread the same answer.
namespace tokenmill::sampling {

constexpr int kThreads = 1024;
constexpr int kBins = 4096;
constexpr int kMaxBoundary = 4096;
constexpr int kMaxCandidates = 2048;
constexpr int kGroups = kThreads / 4;

// Integers in the order of the clean logits that they stand for. -0 ties with +0.
__device__ inline std::uint32_t key_of(float logit) { return ordered(logit + 0.0F); }

// A token with its logit or score, as one integer that is larger if it is likelier or has the
// lower id.
using Pick = unsigned long long;
__device__ inline Pick pick_of(float logit, int token) {
  return Pick{key_of(logit)} << 32 | ~static_cast<std::uint32_t>(token);
}
__device__ inline int picked_token(Pick pick) { return ~static_cast<int>(pick); }
__device__ inline float picked_logit(Pick pick) { return from_ordered(pick >> 32); }

// The best of tokens that come in ascending order.
struct Leader {
  float logit = kBanned;
  int token = 0;

  __device__ void offer(float other_logit, int other_token) {
    if (other_logit > logit) *this = {other_logit, other_token};
  }
  __device__ Pick pick() const { return pick_of(logit, token); }
};

struct Shared {
  std::uint32_t bin_low[kBins];  // 64-bit sums in halves, as only 32-bit atomics are native here
  std::uint32_t bin_high[kBins];
  float boundary[kMaxBoundary];  // the logits of the bin that holds a threshold
  Pick candidates[kMaxCandidates];
  float group_largest[kGroups];
  Pick per_warp[32];
  Pick found_weight;
  int found_bin;
  float found_logit;
  int count;
};

// The order is fixed, so sums of floats are repeatable.
template <class T, class Combine>
__device__ T over_block(T value, Combine combine, Shared& shared) {
  value = over_lanes(value, combine);
  if (threadIdx.x % 32 == 0) memcpy(&shared.per_warp[threadIdx.x / 32], &value, sizeof(T));
  __syncthreads();
  memcpy(&value, &shared.per_warp[threadIdx.x % 32], sizeof(T));
  __syncthreads();
  return over_lanes(value, combine);
}

}  // namespace tokenmill::sampling
