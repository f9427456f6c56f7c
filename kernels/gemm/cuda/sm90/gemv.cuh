#pragma once

// What Hopper's kernels for few rows share. A block takes tiles of 16 weight rows, in two halves of
// 8. A thread for each half fills a ring of buffers by TMA, and never waits for the kernel ahead. A
// buffer has up to eight 128-byte slices of a tile, one for each warp that multiplies. Blocks take
// half an SM, so that one kernel's ring fills while the other computes. The rows of x are "tokens",
// and take the narrow side of mma.sync.
//
// A small weight is in the ring before its x exists, so the kernel's time is the latency of its
// instructions from there on. All that can be is worked out before the wait, and kept in registers.

#include <algorithm>
#include <bit>

#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/gemm/gemv.h"
#include "kernels/pointwise/cuda/gate.cuh"

namespace tokenmill::gemv {

using linear::Fp8;
using ptx::MathType;

constexpr int kWarps = kMaxGemvRows;  // that multiply; each also finishes one token
constexpr int kConsumers = 32 * kWarps;
constexpr int kThreads = kConsumers + 64;
constexpr int kTileRows = 16;
constexpr int kHalfRows = kTileRows / 2;
constexpr int kMostBuffers = 16;
constexpr int kBufferScales = 12;                    // of a half: its rows', or its slices' blocks'
constexpr int kSumsStride = kWarps * kTileRows + 4;  // floats, from token to token
static_assert(kGemvSliceBytes == kSliceBytes);

// Calls `body(T{}, Stored{})` with the types of x and of the weight.
template <class Body>
void with_types(DType x, DType weight, const Body& body) {
  with_half_type(x, Gemv::kName, [&]<class T>(T) {
    if (weight == DType::kFp8) return body(T{}, Fp8{});
    body(T{}, T{});
  });
}

struct Weight {
  // A tile's second half is `gap` rows after its first.
  Weight(const Operand& weight, std::int64_t gap)
      : gap(static_cast<int>(gap)),
        slices(static_cast<int>(weight.values.cols * size_of(weight.values.dtype)) / kSliceBytes),
        steps(ceil_div(slices, kWarps)),
        buffer_slices(ceil_div(slices, steps)),
        scaling(weight.scaling),
        scales(weight.scales),
        map(stacked_slice_map(weight.values, kHalfRows, buffer_slices)) {}

  TM_PORTABLE int buffer_bytes() const { return buffer_slices * kTileRows * kSliceBytes; }

  int gap;
  int slices;  // of a row
  int steps;   // buffers that a row takes
  int buffer_slices;
  Scaling scaling;
  const float* scales;
  CUtensorMap map;
};

// Dynamic shared memory: the ring, two sets of sums, then `x_rows` rows of x.
struct Layout {
  Layout(const Weight& weight, std::int64_t token_count, std::int64_t x_rows, std::int64_t inputs)
      : tokens(static_cast<int>(token_count)),
        warp_shift(3 - std::bit_width(static_cast<unsigned>(tokens - 1))),
        x_stride(2 * static_cast<int>(inputs) + (tokens > 1 ? 16 : 0)) {
    // Of half an SM, what static shared memory leaves. A large x takes more than that.
    constexpr int kHalfSm = 109 * 1024;
    constexpr int kLeastRing = 64 * 1024;
    const int sums_bytes = 2 * set_bytes();
    const int rest = sums_bytes + static_cast<int>(x_rows) * x_stride;
    buffers = std::min(std::max(kHalfSm - rest, kLeastRing) / weight.buffer_bytes(), kMostBuffers);
    sums_at = buffers * weight.buffer_bytes();
    x_at = sums_at + sums_bytes;
    bytes = sums_at + rest;
  }

  TM_PORTABLE int set_bytes() const {
    return 4 * ((tokens - 1) * kSumsStride + kWarps * kTileRows);
  }

  int tokens;
  int warp_shift;  // 1 << warp_shift warps load each token
  int x_stride;    // padded, to spread tokens over the banks
  int buffers;
  int sums_at;
  int x_at;
  int bytes;
};

struct Ring {
  ptx::Barrier full[kMostBuffers];
  ptx::Barrier empty[kMostBuffers];
  alignas(16) float scales[kMostBuffers][2][kBufferScales];
  int waiting;  // for the kernel ahead
};

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline void meet_consumers() { ptx::meet(1, kConsumers); }

// Keeps the compiler from working a value out where it is used, after the wait.
template <class T>
__device__ T held(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

__device__ inline linear::Gate held_gate(const Activation& activation) {
  const linear::Gate gate = linear::Gate::of(activation);
  return {held(gate.slope), held(gate.cubic), held(gate.limit), held(gate.up_offset)};
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A barrier of the whole block must follow.
__device__ inline void init_ring(Ring& ring, const Weight& weight) {
  if (threadIdx.x == kConsumers) linear::prefetch_map(weight.map);
  if (threadIdx.x >= kMostBuffers) return;
  ring.full[threadIdx.x].init(2);
  ring.empty[threadIdx.x].init(kWarps);
  ring.waiting = 1;
  linear::publish_barriers();
}

class RingPlace {
 public:
  __device__ RingPlace(const Weight& weight, const Layout& layout, Ring& ring)
      : barriers_(held(ptx::shared_address(&ring))),
        buffers_(held(layout.buffers)),
        buffer_bytes_(held(weight.buffer_bytes())) {}

  __device__ linear::Barrier full() const { return {barriers_ + 8 * at_.slot}; }
  __device__ linear::Barrier empty() const { return {full().address() + 8 * kMostBuffers}; }
  __device__ std::uint32_t scales() const {
    return barriers_ + 16 * kMostBuffers + at_.slot * 8 * kBufferScales;
  }
  __device__ int offset() const { return at_.slot * buffer_bytes_; }
  __device__ int half_bytes() const { return buffer_bytes_ >> 1; }
  __device__ int parity() const { return at_.parity; }
  __device__ void advance() { at_.advance(buffers_); }

 private:
  std::uint32_t barriers_;
  int buffers_;
  int buffer_bytes_;
  ptx::RingCursor at_;
};

// Each of the two warps after the consumers makes one, and its first lane loads.
class HalfLoader {
 public:
  __device__ HalfLoader(const Weight& weight, const Layout& layout, Ring& ring,
                        std::uint32_t shared)
      : map_(weight.map),
        at_(weight, layout, ring),
        to_(held(shared + half() * at_.half_bytes())),
        row_offset_(held(half() * weight.gap)),
        slices_(held(weight.slices)),
        buffer_slices_(held(weight.buffer_slices)),
        scaling_(static_cast<Scaling>(held(static_cast<int>(weight.scaling)))),
        scales_(held(weight.scales)) {}

  // All slices of the tile that starts with this row. `after_buffer()` follows each.
  template <class AfterBuffer>
  __device__ void load(int first_row, const AfterBuffer& after_buffer) {
    const int row = first_row + row_offset_;
    const bool blocks = scaling_ == Scaling::kBlock;
    const int padded_slices = (slices_ + 3) & -4;
    const float* scales = scales_ + (blocks ? (row >> 7) * padded_slices : row);
    static_assert(kScaleBlock == 1 << 7);
#pragma unroll 1
    for (int slice = 0; slice < slices_; slice += buffer_slices_, at_.advance()) {
      const int first_scale = blocks ? slice & -4 : 0;  // a bulk copy moves multiples of 16 bytes
      const int scale_bytes = blocks ? 4 * min(kBufferScales, padded_slices - first_scale)
                                     : (scaling_ == Scaling::kRow ? 4 * kHalfRows : 0);
      const linear::Barrier full = at_.full();
      at_.empty().wait(at_.parity() ^ 1);
      full.arrive_expecting(at_.half_bytes() + scale_bytes);
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(to_ + at_.offset()),
          "l"(&map_), "r"(row), "r"(slice), "r"(full.address()),
          "l"(static_cast<std::uint64_t>(linear::CachePolicy::kEvictFirst))
          : "memory");
      if (scale_bytes > 0) {
        ptx::copy_bulk(at_.scales() + half() * 4 * kBufferScales, scales + first_scale, scale_bytes,
                       full);
      }
      after_buffer();
    }
  }

  static __device__ int half() { return warp() - kWarps; }

 private:
  const CUtensorMap& map_;
  RingPlace at_;
  std::uint32_t to_;
  int row_offset_;
  int slices_;
  int buffer_slices_;
  Scaling scaling_;
  const float* scales_;
};

// The warps that multiply what the `HalfLoader`s load.
template <class Stored>
class TileConsumer {
 public:
  __device__ TileConsumer(const Weight& weight, const Layout& layout, Ring& ring,
                          std::uint32_t shared)
      : at_(weight, layout, ring) {
    const int row = lane() / 4;
    const int token = lane() % 4 * 2;
    slices_ = held(weight.slices);
    buffer_slices_ = held(weight.buffer_slices);
    own_end_ = held(warp() < weight.buffer_slices ? weight.slices - warp() : 0);
    weights_ = held(shared + (warp() * kHalfRows + row) * kSliceBytes + 16 * (token ^ row));
    x_offset_ = held((8 * warp() + token) * 16 * kRuns);
    scale_offset_ = held(4 * (weight.scaling == Scaling::kRow ? row : warp()));
    scale_mask_ = held(weight.scaling == Scaling::kBlock ? 3 : 0);
    tensor_scale_ = weight.scaling == Scaling::kTensor ? __ldg(weight.scales) : 1;
    scaled_ = held(static_cast<int>(weight.scaling != Scaling::kTensor));
    own_tokens_ = held(layout.tokens - token);
    finishes_ = held(static_cast<int>(warp() < layout.tokens));
    set_bytes_ = held(layout.set_bytes());
    put_at_ = held(shared + layout.sums_at + 4 * (token * kSumsStride + warp() * kTileRows + row));
    get_at_ = held(shared + layout.sums_at + 4 * (warp() * kSumsStride + lane()));
  }

  __device__ bool finishes() const { return finishes_ != 0; }

  // Adds the products of the next `HalfLoader::load` and the lane's token, which is at `x` as
  // `MathType<Stored>`, or is zeros if that is 0.
  __device__ void add(std::uint32_t x) {
#pragma unroll 1
    for (int slice = 0; slice < slices_; slice += buffer_slices_, at_.advance()) {
      if (slice < own_end_) {
        add_slice(x, slice);
      } else {
        at_.full().wait(at_.parity());
      }
      __syncwarp();
      if (lane() == 0) at_.empty().arrive();
    }
  }

  // Ends a tile. Warp t gets the sums of token t, and its lanes r and r + 16 that of the tile's row
  // r. The order is fixed. Two sets of sums take turns, so one barrier is enough.
  __device__ float finish() {
    fold();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i % 2 < own_tokens_) {
        ptx::store_shared(put_at_ + set_ + 4 * (i % 2 * kSumsStride + i / 2 * kHalfRows),
                          totals_[i]);
      }
      totals_[i] = 0;
    }
    meet_consumers();
    const std::uint32_t from = get_at_ + set_;
    set_ ^= set_bytes_;
    if (!finishes()) return 0;
    const float sum = (ptx::load_shared_float(from) + ptx::load_shared_float(from + 128)) +
                      (ptx::load_shared_float(from + 256) + ptx::load_shared_float(from + 384));
    return (sum + __shfl_xor_sync(kAllLanes, sum, kTileRows)) * tensor_scale_;
  }

 private:
  static constexpr bool kFp8 = sizeof(Stored) == 1;
  static constexpr int kRuns = kFp8 ? 2 : 1;  // of 16 bytes of x, for 16 of the weight

  // A slice's sums are scaled while the next slice's weights are on their way.
  __device__ void fold() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      totals_[i] += (sums_[0][i] + sums_[1][i]) * (kFp8 ? scales_[i / 2] : 1);
      sums_[0][i] = sums_[1][i] = 0;
    }
  }

  // The order of a sum's terms is free, so a lane takes 32 bytes in a row of the weight.
  __device__ void add_slice(std::uint32_t x, int slice) {
    uint4 runs[2 * kRuns] = {};
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      if (x != 0) runs[i] = ptx::load_shared(x + x_offset_ + slice * kSliceBytes * kRuns + 16 * i);
    }
    at_.full().wait(at_.parity());
    uint4 top[2];
    uint4 bottom[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      top[i] = ptx::load_shared((weights_ ^ 16 * i) + at_.offset());
      bottom[i] = ptx::load_shared((weights_ ^ 16 * i) + at_.offset() + at_.half_bytes());
    }
    if (kFp8 && scaled_ != 0) {
      fold();
      const std::uint32_t scale = at_.scales() + scale_offset_ + 4 * (slice & scale_mask_);
      scales_[0] = ptx::load_shared_float(scale);
      scales_[1] = ptx::load_shared_float(scale + 4 * kBufferScales);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4* own = runs + i * kRuns;
      const auto add = [&](uint2 upper, uint2 lower, std::uint32_t first, std::uint32_t second) {
        ptx::mma<MathType<Stored>>(sums_[i], {upper.x, lower.x, upper.y, lower.y}, first, second);
      };
      if constexpr (kFp8) {
        add(ptx::widen_fp8(top[i].x), ptx::widen_fp8(bottom[i].x), own[0].x, own[0].y);
        add(ptx::widen_fp8(top[i].y), ptx::widen_fp8(bottom[i].y), own[0].z, own[0].w);
        add(ptx::widen_fp8(top[i].z), ptx::widen_fp8(bottom[i].z), own[1].x, own[1].y);
        add(ptx::widen_fp8(top[i].w), ptx::widen_fp8(bottom[i].w), own[1].z, own[1].w);
      } else {
        add({top[i].x, top[i].y}, {bottom[i].x, bottom[i].y}, own[0].x, own[0].y);
        add({top[i].z, top[i].w}, {bottom[i].z, bottom[i].w}, own[0].z, own[0].w);
      }
    }
  }

  RingPlace at_;
  int slices_;
  int buffer_slices_;
  int own_end_;            // buffers that start before this slice have one for this warp
  std::uint32_t weights_;  // the lane's first chunk in the first buffer
  int x_offset_;
  int scale_offset_;
  int scale_mask_;
  int scaled_;  // by the buffers' scales
  float tensor_scale_;
  int own_tokens_;  // of the two that the lane has sums of, and more
  int finishes_;
  int set_bytes_;
  int set_ = 0;
  std::uint32_t put_at_;
  std::uint32_t get_at_;
  float sums_[2][4] = {};
  float scales_[2] = {1, 1};
  float totals_[4] = {};
};

#endif

// A 16-bit value on its way from memory, or zero. Converting it at once would wait for it.
template <class T>
class Pending {
 public:
  __device__ Pending(const T* row, int col) {
    if (row != nullptr) bits_ = __ldcg(reinterpret_cast<const std::uint16_t*>(row) + col);
  }
  __device__ float value() const {
    std::uint32_t bits = bits_;
    asm volatile("" : "+r"(bits));
    return linear::widen_pair<T>(bits).x;
  }

 private:
  std::uint32_t bits_ = 0;
};

// Null if the matrix is absent or not `wanted`.
template <class T>
__device__ T* held_row(const Matrix& matrix, int row, bool wanted) {
  return held(wanted && matrix.present() ? matrix.at<T>(row) : nullptr);
}

}  // namespace tokenmill::gemv
