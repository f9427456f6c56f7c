#pragma once

// How a warp of the tiled GEMM writes its 16 rows. Values come from a function of a pair's number:
// pair p of lane l is row l / 4 + 8 * (p % 2), at columns 8 * (p / 2) + 2 * (l % 4) and the next.

#include "kernels/cuda/linear/hopper.cuh"
#include "kernels/rope.h"

namespace tokenmill::linear {

constexpr int kWarpBoxRows = 16;
constexpr int kWarpBoxBytes = kWarpBoxRows * kSliceBytes;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Two swizzled boxes of shared memory, used in turns. Each `stage` is followed by a `send` or a
// `scatter`.
class WarpOutput {
 public:
  __device__ explicit WarpOutput(SharedAddress boxes)
      : box_(boxes), both_(2 * boxes + kWarpBoxBytes) {}

  template <class Out, class Pairs>
  __device__ void stage(const Pairs& pairs) {
    const auto codes = [&](int pair) {
      const float2 values = pairs(pair);
      return narrow_pair<Out>(values.x, values.y);
    };
    box_ = both_ - box_;
    if (lane() == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
    __syncwarp();
    if constexpr (sizeof(Out) == 2) {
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
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"(codes(pair)));
      }
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
  }

  __device__ void send(const Box& to, bool add) const {
    if (lane() != 0) return;
    add ? to.add(box_) : to.store(box_);
    commit();
  }

  // Lane r gives the place of row r, or null to drop it.
  __device__ void scatter(std::byte* place, std::int64_t offset) const {
#pragma unroll
    for (int first = 0; first < kWarpBoxRows; first += 4) {
      const int row = first + lane() / 8;
      auto* to = reinterpret_cast<std::byte*>(
          __shfl_sync(~0U, reinterpret_cast<std::uintptr_t>(place), row));
      uint4 unit;
      asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(unit.x), "=r"(unit.y), "=r"(unit.z), "=r"(unit.w)
                   : "r"(unit_at(row, lane() % 8)));
      if (to != nullptr) reinterpret_cast<uint4*>(to + offset)[lane() % 8] = unit;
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

// What `RopeAndCache` needs for the warp's rows and two heads of 128. It is loaded before the
// products, which hide the wait.
class RopeRows {
  static constexpr int kHeadDim = 128;
  static constexpr int kHalfPairs = kHeadDim / 8;

 public:
  __device__ void load(const RopeAndCache& op, int first_row, int first_head) {
    const Batch& batch = op.batch;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int pair = 0; pair < kHalfPairs; ++pair) {
      const int row = min(first_row + lane / 4 + pair % 2 * 8, batch.rows - 1);
      const auto* angles = op.angles.at<const float2>(row) + pair / 2 * 4 + lane % 4;
      cosines_[pair] = __ldg(angles);
      sines_[pair] = __ldg(angles + kHeadDim / 4);
    }
    const int row = first_row + lane % kWarpBoxRows;
    if (first_head + 1 < op.shape.heads || row >= batch.rows) return;
    const int position = batch.positions[row];
    const int span = batch.row_spans[row];
    if (position < 0) return;
    cache_row_ =
        batch.page<std::byte>(batch.spans[span], op.cache.state, position >> batch.page_shift) +
        (position & (batch.page_tokens() - 1)) * kHeadDim * size_of(op.cache.dtype);
  }

  // `queries` is the first box of the warp's rows.
  template <class Out, class Pairs>
  __device__ void write_head(const RopeAndCache& op, WarpOutput& output, const Box& queries,
                             int head, const Pairs& pairs) const {
    const int part = head - op.shape.heads;  // of the cache
    if (part >= 2 * op.shape.kv_heads) return;
    const bool is_value = part >= op.shape.kv_heads;
    const auto rotated = [&](int pair) {
      const float2 own = pairs(pair);
      const float2 other = pairs(pair ^ kHalfPairs);
      const float2 cosine = cosines_[pair % kHalfPairs];
      const float2 sine = sines_[pair % kHalfPairs];
      const float sign = pair < kHalfPairs ? -1 : 1;
      return is_value ? own
                      : float2{own.x * cosine.x + sign * other.x * sine.x,
                               own.y * cosine.y + sign * other.y * sine.y};
    };
    const std::int64_t first = (std::int64_t{part} << op.batch.page_shift) * kHeadDim;
    if (part >= 0 && op.cache.dtype == DType::kFp8) {
      const float scale = __fdividef(1, is_value ? op.cache.value_scale : op.cache.key_scale);
      output.stage<Fp8>([&](int pair) {
        const float2 values = rotated(pair);
        return float2{values.x * scale, values.y * scale};
      });
      return output.scatter(cache_row_, first);
    }
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      output.stage<Out>([&](int pair) { return rotated(box * kHalfPairs + pair); });
      if (part < 0) {
        output.send({queries.map, 2 * head + box, queries.row}, false);
      } else {
        output.scatter(cache_row_, 2 * first + box * kSliceBytes);
      }
    }
  }

 private:
  float2 cosines_[kHalfPairs];
  float2 sines_[kHalfPairs];
  std::byte* cache_row_ = nullptr;  // in the first head's keys
};

#endif

}  // namespace tokenmill::linear
