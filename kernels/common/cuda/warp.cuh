#pragma once

// Reductions over each `kLanes` consecutive lanes. The whole warp must call them, and every lane
// gets its group's result. Their order is fixed, so sums of floats are repeatable.

namespace tokenmill {

constexpr unsigned kAllLanes = 0xffffffffU;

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

}  // namespace tokenmill
