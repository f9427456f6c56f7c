#pragma once

// Reductions over each `kLanes` consecutive lanes. The whole warp must call them, and every lane
// gets its group's result. Their order is fixed, so sums of floats are repeatable.

namespace tokenmill {

constexpr unsigned kAllLanes = 0xffffffffU;

// Unsigned numbers in the order of the floats.
__device__ inline unsigned ordered(float value) {
  const unsigned bits = __float_as_uint(value);
  return (bits & 0x80000000U) != 0 ? ~bits : bits | 0x80000000U;
}

__device__ inline float from_ordered(unsigned key) {
  return __uint_as_float((key & 0x80000000U) != 0 ? key ^ 0x80000000U : ~key);
}

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }  // drops a NaN
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

struct Plus {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

template <int kLanes = 32, class T, class Combine>
__device__ T over_lanes(T value, Combine combine) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <int kLanes = 32, class T>
__device__ T lane_max(T value) {
  return over_lanes<kLanes>(value, Larger{});
}

template <int kLanes = 32, class T>
__device__ T lane_sum(T value) {
  return over_lanes<kLanes>(value, Plus{});
}

// Over the four lanes that share a row of a tensor-core fragment.
__device__ inline float quad_max(float value) { return lane_max<4>(value); }
__device__ inline float quad_sum(float value) { return lane_sum<4>(value); }

template <class T>
__device__ T from_lane_below(T value, int distance) {
  int words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
  for (int& word : words) word = __shfl_up_sync(kAllLanes, word, distance);
  memcpy(&value, words, sizeof(T));
  return value;
}

// For all threads of a block. Returns `total` plus the values of earlier threads, and adds those of
// all threads to `total`.
template <int kThreads, class T>
__device__ T scan_block(T sum, T& total) {
  __shared__ T warps[kThreads / 32];
  const int lane = threadIdx.x % 32;
  for (int step = 1; step < 32; step *= 2) {
    if (const T earlier = from_lane_below(sum, step); lane >= step) sum = sum + earlier;
  }
  if (lane == 31) warps[threadIdx.x / 32] = sum;
  sum = from_lane_below(sum, 1);
  __syncthreads();
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp == threadIdx.x / 32) sum = lane > 0 ? sum + total : total;
    total = total + warps[warp];
  }
  __syncthreads();
  return sum;
}

}  // namespace tokenmill
