#pragma once

#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/q4/cuda/unpack.cuh"

// wgmma with its left operand in registers. The sums are as in `linear::multiply_slice`.

namespace tokenmill::q4 {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define TM_Q4_WGMMA(shape, count, operands)                                                \
  asm volatile("wgmma.mma_async.sync.aligned." shape " {" TM_NAMES_##count "}, " operands  \
                                                                           ", 1, 1, 1, 0;" \
               : TM_SUMS_##count(0)                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

#define TM_DEFINE_Q4_WGMMA(n, count, operands)                                     \
  template <class T>                                                               \
  __device__ void wgmma(float(&sums)[count], const Fragment& a, std::uint64_t b) { \
    if constexpr (std::is_same_v<T, __half>) {                                     \
      TM_Q4_WGMMA("m64n" #n "k16.f32.f16.f16", count, operands);                   \
    } else {                                                                       \
      TM_Q4_WGMMA("m64n" #n "k16.f32.bf16.bf16", count, operands);                 \
    }                                                                              \
  }

TM_DEFINE_Q4_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
TM_DEFINE_Q4_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
TM_DEFINE_Q4_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")

// Of the 16 inputs at `word` in a slice with the 128-byte swizzle.
__device__ inline std::uint64_t describe_slice(std::uint32_t address, int word) {
  return 1ULL << 62 | 64ULL << 32 | (((address & 0x3ffff) >> 4) + (1 << 16) + 2 * word);
}

#endif

}  // namespace tokenmill::q4
