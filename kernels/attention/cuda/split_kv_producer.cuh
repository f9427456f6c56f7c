#pragma once

// The split-KV kernel's shared memory, and the warp that fills it.

#include "kernels/attention/cuda/plan.h"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill::attention {

using namespace ptx;

constexpr int kMostSplitKvBuffers = 8;
constexpr int kStreamWarps = 4;  // that compute

// A block's share of a unit.
struct Segment {
  RowRange rows;  // none: the block's work is over
  int kv_head;
  int begin;  // positions
  int end;
  int first_block;  // of the unit
  int parts;        // consecutive blocks that share the unit
};

// The start of shared memory. A ring of buffers follows, each a tile's keys and then its values.
template <int kDim>
struct alignas(128) SplitKvShared {
  // Rows are padded against bank conflicts. The padding starts with the head's sink.
  std::uint16_t queries[kDim > kMaxPlainHeadDim ? 16 : kItemRows][kDim + 8];
  Segment segments[2];   // by parity
  Barrier segment_full;  // with its queries
  Barrier segment_empty;
  Barrier full[kMostSplitKvBuffers];
  Barrier empty[kMostSplitKvBuffers];
  float out_factors[kStreamWarps];  // all alike, and kept here for want of registers
  int merges;                       // this block finished the last part of the unit
};

// What the warps exchange. To combine their outputs each puts eight rows here: outputs, then the
// peak and the total. If they share out a head, it has their parts of a tile's scores instead,
// twice.
template <int kDim>
using SplitKvExchange =
    std::conditional_t<(kDim > kMaxPlainHeadDim), float4[2][kStreamWarps][2][32],
                       float[kStreamWarps][8][kDim + 4]>;

// Rows are padded with zeros to `kDim` and otherwise lie as they do in a page, so that plain bulk
// copies can bring them. In place of a swizzle, each of the four pieces starts 32 bytes further
// round the banks than the one before.
template <class Stored, int kDim>
struct SplitKvBuffer {
  static constexpr int kRowBytes = kDim * sizeof(Stored);
  static constexpr int kPieceShift = kDim > kMaxPlainHeadDim ? 2 : 4;
  static constexpr int kPieceTokens = 1 << kPieceShift;
  static constexpr int kTokens = 4 * kPieceTokens;  // a tile of the plan, or a quarter of one
  static constexpr int kPieceBytes = kPieceTokens * kRowBytes + 32;
  static constexpr int kValues = 4 * kPieceBytes;
  static constexpr int kBytes = 2 * kValues;

  static __device__ int offset_of(unsigned token) {
    return token * kRowBytes + token / kPieceTokens * 32;
  }
};

struct SplitKvOptions {
  int buffers = 0;
  bool bulk_copies = false;
  // The prefill kernel is ahead, and has waited for all that this one reads.
  bool follows_prompts = false;
  // The next GEMM may load its weights on the SMs that the one ahead leaves.
  bool releases_at_once = false;
  // Of the `SplitKvExchange` in shared memory. Where that is short it is at 0, over the queries,
  // and the next segment's queries wait for it.
  int outputs_at = 0;
};

template <class Stored, int kDim>
class SplitKvProducer {
 public:
  __device__ SplitKvProducer(const Problem& problem, const SplitKvOptions& options,
                             SplitKvShared<kDim>& shared)
      : problem_(problem), options_(options), shared_(shared) {}

  __device__ void run(const WorkItem* next) {
    const std::int64_t quota = problem_.plan.header->quota;
    const std::int64_t line_begin = blockIdx.x * quota;
    waited_ = options_.follows_prompts;
    if (problem_.rules.sinks != nullptr && 32 * lane() < problem_.shape.heads) {
      prefetch_line(problem_.rules.sinks + 32 * lane());
    }
    fits_l2_ = problem_.plan.header->fits_l2;
    for (WorkItem item = *next; item.first_tile < line_begin + quota;) {
      const WorkItem following = *++next;
      const int begin = item.rows.begin(problem_.group, problem_.shape.visibility);
      const int end = problem_.plan.end(item.rows, problem_.group);
      const int tile = begin >> kTileShift;
      const int tiles = ((end - 1) >> kTileShift) - tile + 1;
      const bool whole = tiles <= problem_.plan.whole_tiles;
      const int shift = row_shift_of(item.rows);
      const int reach = ((tiles - 1) << shift) + 1;    // to just past the start of its last tile
      std::int64_t at = item.first_tile - line_begin;  // the unit's place in this block's stretch
      const auto first_position_from = [&](std::int64_t place) {
        return (tile + ((static_cast<int>(place - at) + (1 << shift) - 1) >> shift)) << kTileShift;
      };
      for (int head = 0; head < problem_.shape.kv_heads && at < quota;
           ++head, at += unit_length(item.rows, tiles)) {
        if (at + reach <= 0 || (whole && at < 0)) continue;
        Segment segment{item.rows, head, begin, end, static_cast<int>(blockIdx.x), 1};
        if (!whole && at < 0) {
          segment.begin = first_position_from(0);
          segment.first_block -= ceil_div(static_cast<int>(-at), clamped(quota));
          segment.parts += blockIdx.x - segment.first_block;
        }
        if (!whole && at + reach > quota) {
          segment.end = first_position_from(quota);
          segment.parts += ceil_div(static_cast<int>(at + reach - quota), clamped(quota));
        }
        load_segment(segment, item);
      }
      item = following;
    }
    announce({});
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  using TileBuffer = SplitKvBuffer<Stored, kDim>;
  static constexpr int kTokens = TileBuffer::kTokens;

  // Consecutive rows of a tile that share a page and a piece. The first 16 lanes have the keys'.
  struct Run {
    const std::byte* from = nullptr;
    int to = 0;  // within the buffer
    int rows = 0;
  };

  static __device__ int clamped(std::int64_t quota) {
    return static_cast<int>(min(quota, std::int64_t{1} << 30));
  }
  static __device__ int lane() { return threadIdx.x % 32; }
  __device__ int row_bytes() const { return problem_.shape.head_dim * sizeof(Stored); }

  __device__ Run run_of(const Segment& segment, const WorkItem& item, int tile_begin) const {
    const int shift = min(problem_.page_shift, TileBuffer::kPieceShift);
    const int half = lane() / 16;
    const int start = tile_begin + (lane() % 16 << shift);
    const int begin = max(start, segment.begin);
    const int end = min(start + (1 << shift), min(segment.end, tile_begin + kTokens));
    if (begin >= end) return {};
    const int part = half * problem_.shape.kv_heads + segment.kv_head;
    const int token = begin - tile_begin;
    return {problem_.layer + problem_.kv_offset(item.table, part, begin, row_bytes()),
            half * TileBuffer::kValues + TileBuffer::offset_of(token), end - begin};
  }

  // While the kernel ahead still runs, the ring is filled from positions before the span.
  __device__ void load_segment(const Segment& segment, const WorkItem& item) {
    const int old_end = min(segment.rows.start, segment.end - 1);
    bool announced = false;
#pragma unroll 1
    for (int from = segment.begin & -kTokens; from < segment.end; from += kTokens) {
      const Run run = run_of(segment, item, from);
      if (!waited_ && (ring_.parity != 0 || from + kTokens > old_end)) {
        prefetch(segment, item, from);
        wait_for_previous_kernel();
        waited_ = true;
      }
      if (waited_ && !announced) announce(segment);
      announced = waited_;
      load_tile(run, min(segment.end, from + kTokens) - max(segment.begin, from), item.sole != 0);
    }
  }

  // L2 is coherent, so this is safe while the kernel ahead still writes the newest rows.
  __device__ void prefetch(const Segment& segment, const WorkItem& item, int from) const {
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
    for (; fits_l2_ && options_.bulk_copies && from < segment.end; from += kTokens) {
      const Run run = run_of(segment, item, from);
      if (run.rows > 0) prefetch_bulk(run.from, run.rows * TileBuffer::kRowBytes);
    }
#endif
  }

  __device__ void announce(const Segment& segment) {
    shared_.segment_empty.wait(segment_parity_ ^= 1);
#pragma unroll 1
    for (int row = lane() / 4; row < segment.rows.count; row += 8) {
      const auto* from = static_cast<const std::uint16_t*>(problem_.queries.data) +
                         problem_.element(problem_.queries, segment.rows, row, segment.kv_head);
#pragma unroll
      for (int base = 0; base < kDim; base += 32) {
        const int col = base + lane() % 4 * 8;
        const bool real = col < problem_.shape.head_dim;
        copy_16(shared_address(&shared_.queries[row][col]), from + (real ? col : 0), real);
      }
      if (problem_.rules.sinks != nullptr && lane() % 4 == 0) {
        copy_4(shared_address(&shared_.queries[row][kDim]),
               problem_.rules.sinks + problem_.head(segment.rows, row, segment.kv_head));
      }
    }
    shared_.segment_full.arrive_after_copies();
    if (lane() == 0) {
      shared_.segments[segment_parity_ ^ 1] = segment;
      shared_.segment_full.arrive();
    }
  }

  __device__ void load_tile(const Run& run, int tile_rows, bool read_once) {
    const std::uint32_t buffer = shared_address(&shared_ + 1) + ring_.slot * TileBuffer::kBytes;
    Barrier& full = shared_.full[ring_.slot];
    shared_.empty[ring_.slot].wait(ring_.parity ^ 1);
    ring_.advance(options_.buffers);
#if __CUDA_ARCH__ >= 900
    if (options_.bulk_copies) {
      if (lane() == 0) full.arrive_expecting(2 * tile_rows * TileBuffer::kRowBytes);
      __syncwarp();
      if (run.rows > 0) {
        copy_bulk(buffer + run.to, run.from, run.rows * TileBuffer::kRowBytes, full, read_once);
      }
      return;
    }
#endif
    for (unsigned owners = __ballot_sync(kAllLanes, run.rows > 0); owners != 0;
         owners &= owners - 1) {
      const int owner = __ffs(static_cast<int>(owners)) - 1;
      const auto* from = reinterpret_cast<const std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(run.from), owner));
      const std::uint32_t to = buffer + __shfl_sync(kAllLanes, run.to, owner);
      copy_rows(to, from, __shfl_sync(kAllLanes, run.rows, owner));
    }
    full.arrive_after_copies();
  }

  __device__ void copy_rows(std::uint32_t to, const std::byte* from, int rows) const {
    if constexpr (kDim > kMaxPlainHeadDim) {
#pragma unroll 4
      for (int at = 16 * lane(); at < rows * TileBuffer::kRowBytes; at += 16 * 32) {
        copy_16(to + at, from + at);
      }
    } else {
      constexpr int kChunks = TileBuffer::kRowBytes / 16;
      const int row = lane() / kChunks;
      const int column = lane() % kChunks * 16;
      const bool real = column < row_bytes();
      from += row * row_bytes() + (real ? column : 0);
#pragma unroll
      for (int base = 0; base < 16; base += 32 / kChunks) {
        if (base + row < rows) {
          copy_16(to + base * TileBuffer::kRowBytes + 16 * lane(), from + base * row_bytes(), real);
        }
      }
    }
  }

  const Problem& problem_;
  const SplitKvOptions& options_;
  SplitKvShared<kDim>& shared_;
  RingCursor ring_;
  int segment_parity_ = 0;
  bool waited_;
  bool fits_l2_;
};

}  // namespace tokenmill::attention
