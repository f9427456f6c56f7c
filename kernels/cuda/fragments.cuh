#pragma once

#include "kernels/cuda/attention/ptx.cuh"

namespace tokenmill {

// Four 8 x 8 matrices of 16-bit values from shared memory, as fragments of mma.m16n8k16. Lane l
// gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed = false>
__device__ void load_fragments(std::uint32_t (&words)[4], std::uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

}  // namespace tokenmill
