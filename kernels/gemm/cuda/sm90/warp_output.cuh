#pragma once

// How a warp of the tiled GEMM writes its 16 rows. Values come from a function of a pair's number:
// pair p of lane l is row l / 4 + 8 * (p % 2), at columns 8 * (p / 2) + 2 * (l % 4) and the next.

#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill::linear {

constexpr int kWarpBoxRows = 16;
constexpr int kWarpBoxBytes = kWarpBoxRows * kSliceBytes;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Two swizzled boxes of shared memory, used in turns. Each `buffer` is followed by a `send` or a
// `scatter`.
class WarpOutput {
 public:
  __device__ explicit WarpOutput(SharedAddress boxes)
      : box_(boxes), both_(2 * boxes + kWarpBoxBytes) {}

  // `codes(pair)` is a pair as `narrow_pair<Out>` gives it, or as it is for FP32.
  template <class Out, class Codes>
  __device__ void buffer(const Codes& codes) {
    box_ = both_ - box_;
    if (lane() == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
    __syncwarp();
    if constexpr (sizeof(Out) == 4) {
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        const SharedAddress to =
            unit_at(lane() / 4 + pair % 2 * 8, pair / 2 * 2 + lane() % 4 / 2) + lane() % 2 * 8;
        const float2 values = codes(pair);
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(values.x), "f"(values.y));
      }
    } else if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         unit_at(lane() % 16, 2 * i + lane() / 16)),
                     "r"(codes(4 * i)), "r"(codes(4 * i + 1)), "r"(codes(4 * i + 2)),
                     "r"(codes(4 * i + 3)));
      }
    } else {
#pragma unroll
      for (int pair = 0; pair < kSliceBytes / 4; ++pair) {
        const SharedAddress to = unit_at(lane() / 4, pair / 4) + pair % 2 * 8 * kSliceBytes +
                                 pair / 2 % 2 * 8 + lane() % 4 * 2;
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(to),
                     "h"(static_cast<std::uint16_t>(codes(pair))));
      }
    }
    ptx::fence_async_proxy();
    __syncwarp();
  }

  __device__ void send(const Box& to, bool add) const {
    if (lane() != 0) return;
    add ? to.add(box_) : to.store(box_);
    commit();
  }

  // Lane r gives the place of row r, or null to drop it. Only the first `bytes` of each are
  // written.
  __device__ void scatter(std::byte* place, std::int64_t offset, int bytes = kSliceBytes) const {
#pragma unroll
    for (int first = 0; first < kWarpBoxRows; first += 4) {
      const int row = first + lane() / 8;
      auto* to = reinterpret_cast<std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(place), row));
      uint4 unit;
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(unit.x), "=r"(unit.y), "=r"(unit.z), "=r"(unit.w)
                   : "r"(unit_at(row, lane() % 8)));
      if (to != nullptr && lane() % 8 * 16 < bytes)
        reinterpret_cast<uint4*>(to + offset)[lane() % 8] = unit;
    }
    if (lane() == 0) commit();  // an empty group, so that groups and boxes still take turns
  }

  __device__ static void drain() {
    if (lane() == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static void commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
  __device__ SharedAddress unit_at(int row, int unit) const {
    return box_ + row * kSliceBytes + 16 * (unit ^ (row % 8));
  }

  SharedAddress box_;
  SharedAddress both_;  // the sum of the two addresses
};

#endif

}  // namespace tokenmill::linear
