#pragma once

#include <cstdint>

// Marks logic that the CPU twin and the CUDA kernel of an op share.
#ifdef __CUDACC__
#define TM_PORTABLE __host__ __device__ inline
#else
#define TM_PORTABLE inline
#endif

namespace tokenmill {

template <class T, class U>
TM_PORTABLE constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
TM_PORTABLE constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

// SplitMix64's finaliser: every input bit reaches every output bit.
TM_PORTABLE constexpr std::uint64_t mix_bits(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

}  // namespace tokenmill
