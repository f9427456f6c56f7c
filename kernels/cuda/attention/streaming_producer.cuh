#pragma once

// The streaming kernel's shared memory, and the warp that fills it.

#include "kernels/cuda/attention/plan.h"
#include "kernels/cuda/attention/ptx.cuh"
#include "kernels/cuda/launch.cuh"

namespace tokenmill::attention {

constexpr int kMaxStreamStages = 8;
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

// The start of shared memory. A ring of stages follows, each a tile's keys and then its values.
template <int kDim>
struct alignas(128) StreamingShared {
  // Rows are padded against bank conflicts.
  std::uint16_t queries[kJobRows][kDim + 8];
  float outputs[kStreamWarps][8][kDim + 4];  // then the peak and the total
  Segment segments[2];                       // by parity
  Barrier segment_full;                      // with its queries
  Barrier segment_empty;
  Barrier full[kMaxStreamStages];
  Barrier empty[kMaxStreamStages];
  float out_scale;
  int merges;  // this block finished the last part of the unit
};

// Rows lie as they do in a page, so that plain bulk copies can bring them. In place of a swizzle,
// each piece of 16 tokens starts 32 bytes further round the banks than the one before.
template <class Stored, int kDim>
struct StreamingStage {
  static constexpr int kPieceBytes = 16 * kDim * sizeof(Stored) + 32;
  static constexpr int kValues = 4 * kPieceBytes;
  static constexpr int kBytes = 2 * kValues;
};

struct StreamingOptions {
  int stages = 0;
  bool bulk_copies = false;
  // The prompt kernel is ahead, and has waited for all that this one reads.
  bool follows_prompts = false;
};

template <class Stored, int kDim>
class StreamingProducer {
 public:
  __device__ StreamingProducer(const Problem& problem, const StreamingOptions& options,
                               StreamingShared<kDim>& shared)
      : problem_(problem), options_(options), shared_(shared) {}

  __device__ void run(const Job* next) {
    const std::int64_t quota = problem_.plan.header->quota;
    const std::int64_t line_begin = blockIdx.x * quota;
    bool waited = options_.follows_prompts;
    for (Job job = *next; job.first_tile < line_begin + quota;) {
      const Job following = *++next;
      const int begin = job.rows.begin(problem_.group, problem_.shape.window);
      const int end = job.rows.end(problem_.group);
      const int tile = begin >> kTileShift;
      const int tiles = ((end - 1) >> kTileShift) - tile + 1;
      std::int64_t at = job.first_tile - line_begin;  // the unit's place in this block's stretch
      for (int head = 0; head < problem_.shape.kv_heads && at < quota; ++head, at += tiles) {
        if (at + tiles <= 0 || (tiles <= kWholeTiles && at < 0)) continue;
        Segment segment{job.rows, head, begin, end, static_cast<int>(blockIdx.x), 1};
        if (tiles > kWholeTiles && at < 0) {
          segment.begin = (tile - static_cast<int>(at)) << kTileShift;
          segment.first_block -= ceil_div(static_cast<int>(-at), clamped(quota));
          segment.parts += blockIdx.x - segment.first_block;
        }
        if (tiles > kWholeTiles && at + tiles > quota) {
          segment.end = (tile + static_cast<int>(quota - at)) << kTileShift;
          segment.parts += ceil_div(static_cast<int>(at + tiles - quota), clamped(quota));
        }
        if (!waited) {
          prefetch(segment, job);
          wait_for_previous_kernel();
          waited = true;
        }
        announce(segment);
        for (int from = segment.begin & -kTileTokens; from < segment.end; from += kTileTokens) {
          load_tile(segment, job, from);
        }
      }
      job = following;
    }
    announce({});
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  using Stage = StreamingStage<Stored, kDim>;

  // Consecutive rows of a tile that share a page and a piece. The first 16 lanes have the keys'.
  struct Run {
    const std::byte* from = nullptr;
    int to = 0;  // within the stage
    int bytes = 0;
  };

  static __device__ int clamped(std::int64_t quota) {
    return static_cast<int>(min(quota, std::int64_t{1} << 30));
  }
  static __device__ int lane() { return threadIdx.x % 32; }
  __device__ int row_bytes() const { return problem_.shape.head_dim * sizeof(Stored); }

  __device__ Run run_of(const Segment& segment, const Job& job, int tile_begin) const {
    const int shift = min(problem_.page_shift, 4);
    const int half = lane() / 16;
    const int start = tile_begin + (lane() % 16 << shift);
    const int begin = max(start, segment.begin);
    const int end = min(start + (1 << shift), min(segment.end, tile_begin + kTileTokens));
    if (begin >= end) return {};
    const int part = half * problem_.shape.kv_heads + segment.kv_head;
    const int token = begin - tile_begin;
    return {problem_.layer + problem_.kv_offset(job.table, part, begin, row_bytes()),
            half * Stage::kValues + token / 16 * Stage::kPieceBytes + token % 16 * row_bytes(),
            (end - begin) * row_bytes()};
  }

  // L2 is coherent, so this is safe while the kernel ahead still writes the newest rows.
  __device__ void prefetch(const Segment& segment, const Job& job) const {
#if __CUDA_ARCH__ >= 900
    if (!options_.bulk_copies) return;
    const int first = segment.begin & -kTileTokens;
    const int end = min(segment.end, first + kWholeTiles * kTileTokens);
    for (int from = first; from < end; from += kTileTokens) {
      const Run run = run_of(segment, job, from);
      if (run.bytes > 0) prefetch_bulk(run.from, run.bytes);
    }
#endif
  }

  __device__ void announce(const Segment& segment) {
    constexpr int kChunks = kDim / 8;
    shared_.segment_empty.wait(segment_parity_ ^= 1);
    const auto* queries = static_cast<const std::uint16_t*>(problem_.queries.data);
    for (int index = lane(); index < segment.rows.count * kChunks; index += 32) {
      const int row = index / kChunks;
      const int col = index % kChunks * 8;
      const bool real = col < problem_.shape.head_dim;
      copy_16(shared_address(&shared_.queries[row][col]),
              queries + problem_.element(problem_.queries, segment.rows, row, segment.kv_head) +
                  (real ? col : 0),
              real);
    }
    shared_.segment_full.arrive_after_copies();
    if (lane() == 0) {
      shared_.segments[segment_parity_ ^ 1] = segment;
      shared_.segment_full.arrive();
    }
  }

  __device__ void load_tile(const Segment& segment, const Job& job, int tile_begin) {
    const Run run = run_of(segment, job, tile_begin);
    const std::uint32_t stage = shared_address(&shared_ + 1) + ring_.slot * Stage::kBytes;
    Barrier& full = shared_.full[ring_.slot];
    shared_.empty[ring_.slot].wait(ring_.parity ^ 1);
    ring_.advance(options_.stages);
#if __CUDA_ARCH__ >= 900
    if (options_.bulk_copies) {
      const int rows = min(segment.end, tile_begin + kTileTokens) - max(segment.begin, tile_begin);
      if (lane() == 0) full.arrive_expecting(2 * rows * row_bytes());
      __syncwarp();
      if (run.bytes > 0) copy_bulk(stage + run.to, run.from, run.bytes, full, job.sole != 0);
      return;
    }
#endif
    for (unsigned owners = __ballot_sync(kAllLanes, run.bytes > 0); owners != 0;
         owners &= owners - 1) {
      const int owner = __ffs(static_cast<int>(owners)) - 1;
      const auto* from = reinterpret_cast<const std::byte*>(
          __shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(run.from), owner));
      const std::uint32_t to = stage + __shfl_sync(kAllLanes, run.to, owner);
      const int bytes = __shfl_sync(kAllLanes, run.bytes, owner);
#pragma unroll
      for (int base = 0; base < Stage::kPieceBytes - 32; base += 512) {
        const int at = base + 16 * lane();
        if (at < bytes) copy_16(to + at, from + at);
      }
    }
    full.arrive_after_copies();
  }

  const Problem& problem_;
  const StreamingOptions& options_;
  StreamingShared<kDim>& shared_;
  RingCursor ring_;
  int segment_parity_ = 0;
};

}  // namespace tokenmill::attention
