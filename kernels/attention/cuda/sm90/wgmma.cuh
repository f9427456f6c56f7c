#pragma once

// Hopper's warpgroup products, over tiles in the 128-byte swizzle: rows of 128 bytes,
// in which 16-byte chunk c of row r lies at place c ^ (r % 8).

#include "kernels/common/cuda/sm90/hopper.cuh"

namespace tokenmill::attention {

using namespace ptx;

constexpr int kPanelRows = 128;
constexpr int kPanelBytes = kPanelRows * 128;  // a wider tile is several panels

__device__ inline int swizzled(int row, int chunk, int panel_bytes = kPanelBytes) {
  return chunk / 8 * panel_bytes + row * 128 + ((chunk ^ row) & 7) * 16;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Starts to copy the box of a `slice_map` at this byte of this row.
__device__ inline void load_panel(void* to, const CUtensorMap& map, int byte, int row,
                                  Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(byte), "r"(row), "r"(landed.address())
      : "memory");
}

// The half of a matrix descriptor that varies: the address, and the step between panels. Adding
// bytes / 16 moves it.
__device__ inline std::uint32_t describe(const void* tile, int panel_bytes) {
  return (shared_address(tile) & 0x3ffff) >> 4 | (panel_bytes >> 4) << 16;
}
__device__ inline std::uint64_t full_descriptor(std::uint32_t low) {
  constexpr std::uint64_t kEightRows = 1024 >> 4;
  constexpr std::uint64_t kSwizzle128 = 1;
  return low | kEightRows << 32 | kSwizzle128 << 62;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPendingGroups>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// Keeps the compiler from moving uses of these registers across a wait.
template <int kFragments>
__device__ void pin(float (&values)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) asm volatile("" : "+f"(values[i / 4][i % 4])::"memory");
}

#define TM_WG_TYPED(PRODUCT)                 \
  if constexpr (std::is_same_v<T, __half>) { \
    PRODUCT(".f32.f16.f16");                 \
  } else {                                   \
    PRODUCT(".f32.bf16.bf16");               \
  }

// c[64, n] = a[64, 32 bytes] b[n, 32 bytes]', added to c if `kAdd`.
template <class T, bool kAdd, int kFragments>
__device__ void multiply_transposed(float (&c)[kFragments][4], std::uint32_t a, std::uint32_t b) {
  linear::wgmma<T>(reinterpret_cast<float(&)[4 * kFragments]>(c), full_descriptor(a),
                   full_descriptor(b), kAdd);
}

// c[64, 8 * kFragments] += a[64, 16] b[16, 8 * kFragments], with a in registers.
template <class T, int kFragments>
__device__ void multiply_add(float (&c)[kFragments][4], const std::uint32_t (&a)[4],
                             std::uint32_t b, int panel_bytes) {
#define TM_WG_WIDE(types)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16" types " {" TM_NAMES_64 \
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"                      \
               : TM_SUMS_64(4 * first)                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(full_descriptor(b)))
#define TM_WG_NARROW(types)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16" types " {" TM_NAMES_32 \
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                     \
               : TM_SUMS_32(0)                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(full_descriptor(b)))
#define TM_WG_80(types)                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n80k16" types " {" TM_NAMES_32             \
               ",%32,%33,%34,%35,%36,%37,%38,%39}, {%40, %41, %42, %43}, %44, 1, 1, 1, 1;" \
               : TM_SUMS_32(0), TM_SUMS_8(32)                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(full_descriptor(b)))
  auto& sums = reinterpret_cast<float(&)[4 * kFragments]>(c);
  if constexpr (kFragments == 8) {
    TM_WG_TYPED(TM_WG_NARROW)
  } else if constexpr (kFragments == 10) {
    TM_WG_TYPED(TM_WG_80)
  } else {
#pragma unroll
    for (int first = 0; first < kFragments; first += 16, b += 2 * panel_bytes / 16) {
      TM_WG_TYPED(TM_WG_WIDE)
    }
  }
}

#undef TM_WG_TYPED
#undef TM_WG_WIDE
#undef TM_WG_NARROW
#undef TM_WG_80

#endif

}  // namespace tokenmill::attention
