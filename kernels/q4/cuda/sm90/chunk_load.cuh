#pragma once

#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/common/cuda/sm90/plain_map.h"
#include "kernels/q4/cuda/unpack.cuh"

// Loading one chunk of each of some neighbouring strips, with the copy engine.

namespace tokenmill::q4 {

// As in `linear::CachePolicy`, which only device code sees.
constexpr std::uint64_t kEvictNormal = 0x1000000000000000;
constexpr std::uint64_t kEvictFirst = 0x12f0000000000000;

inline CUtensorMap chunk_map(const Q4Weight& weight, int strips) {
  const Layout layout(weight);
  return plain_map(weight.data, {layout.strip_bytes, layout.strips, weight.experts},
                   layout.chunk_bytes, strips);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One lane. Unlike a test of its number, it lets the operands stay in uniform registers.
__device__ inline bool elected() {
  int chosen = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

struct ChunkBox {
  const CUtensorMap& map;
  int offset;  // of the chunk in its strip, in bytes
  int strip;
  int expert;

  __device__ void load(std::uint32_t to, BarrierAt full, std::uint64_t policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(offset >> 3), "r"(strip), "r"(expert), "r"(full.at), "l"(policy)
        : "memory");
  }
};

#endif

}  // namespace tokenmill::q4
