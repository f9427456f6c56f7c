#pragma once

// The prompt kernel's shared memory, and the warpgroup that fills it.

#include <cuda.h>

#include "kernels/cuda/attention/plan.h"
#include "kernels/cuda/attention/wgmma.cuh"
#include "kernels/cuda/launch.cuh"

namespace tokenmill::attention {

constexpr int kWarpgroup = 128;
constexpr int kPromptTileTokens = kPanelRows;
static_assert(kPromptRows == kPanelRows);

// Named barriers. Those of the consumers come in pairs, one for each warpgroup.
constexpr int kProducerBarrier = 1;
constexpr int kTurnBarrier = 2;
constexpr int kQueryBarrier = 4;

// Up to 128 rows at one KV head. Its tiles start at `begin`, which is a multiple of the box.
struct PromptItem {
  RowRange rows;  // none: the block's work is over
  int kv_head;
  int table;
  int begin;
  int end;

  __device__ int tiles() const { return ceil_div(end - begin, kPromptTileTokens); }
};

// The tokens that one tensor copy brings.
TM_PORTABLE int box_shift(int page_shift) { return page_shift < 6 ? page_shift : 6; }

template <class Stored, int kDim>
struct PromptShared {
  static constexpr int kStages = 256 / kDim;
  static constexpr int kTileBytes = kDim / 64 * kPanelBytes;

  std::byte queries[2][kTileBytes];         // and then their outputs
  std::byte tiles[2][kStages][kTileBytes];  // keys, values
  // FP8 keys and values wait here to be widened; each thread reads only what it copied.
  uint4 codes[2][sizeof(Stored) == 1 ? kDim / 16 : 1][kWarpgroup];
  PromptItem items[2];
  Barrier item_full[2];  // with its queries
  Barrier item_empty[2];
  Barrier full[2][kStages];
  Barrier empty[2][kStages];
  unsigned claimed[2];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Stored, int kDim>
class PromptProducer {
 public:
  using Shared = PromptShared<Stored, kDim>;

  __device__ PromptProducer(const Problem& problem, const CUtensorMap& pool, Shared& shared)
      : problem_(problem), pool_(pool), shared_(shared) {}

  __device__ void run() {
    const unsigned item_count = problem_.plan.header->prompt_items;
    PromptItem item = item_at(blockIdx.x);
    wait_for_previous_kernel();
    RingCursor items;
    while (true) {
      if constexpr (kFp8) {
        fetch_codes(item, 0, 0);
        fetch_codes(item, 1, item.tiles());
      }
      announce(item, items);
      // Keys run one tile ahead of values, as the consumers use them.
      const int tiles = item.tiles();
      unsigned claim = 0;
      for (int tile = 0; tile <= tiles && (kFp8 || threadIdx.x < 32); ++tile) {
        if (tile < tiles) load<0>(item, tile);
        // Late, so that work goes to the block that will be free first.
        if (tile == tiles - 1 && threadIdx.x == 0) {
          claim = atomicInc(&problem_.plan.header->next_prompt_item, item_count - 1);
        }
        if constexpr (kFp8) fetch_codes(item, 0, tile + 1);
        if (tile > 0) load<1>(item, tile - 1);
        if constexpr (kFp8) fetch_codes(item, 1, tile);
      }
      if (threadIdx.x == 0) shared_.claimed[items.slot] = problem_.plan.header->prompt_sms + claim;
      meet(kProducerBarrier, kWarpgroup);
      const unsigned next = shared_.claimed[items.slot];
      items.advance(2);
      if (next >= item_count) break;
      item = item_at(next);
    }
    announce({}, items);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr bool kFp8 = sizeof(Stored) == 1;
  static constexpr int kRowBytes = kDim * sizeof(Stored);

  // Within a span: a few heads at a time, and for those the longest rows first.
  __device__ PromptItem item_at(int index) const {
    const int kv_heads = problem_.shape.kv_heads;
    const PromptJob job = problem_.plan.prompt_jobs[index / kv_heads];
    const int jobs = ceil_div(job.rows.count, kPromptRows);
    const int local = index - job.first_job * kv_heads;
    const int rank = local / job.heads_together;
    const int first = (jobs - 1 - rank % jobs) * kPromptRows;
    const RowRange rows{job.rows.batch_row, job.rows.start, first,
                        min(kPromptRows, job.rows.count - first)};
    return {
        rows, rank / jobs * job.heads_together + local % job.heads_together, job.table,
        rows.begin(problem_.group, problem_.shape.window) & -(1 << box_shift(problem_.page_shift)),
        rows.end(problem_.group)};
  }

  __device__ void announce(const PromptItem& item, const RingCursor& items) {
    constexpr int kChunks = kDim / 8;
    shared_.item_empty[items.slot].wait(items.parity ^ 1);
    const auto* queries = static_cast<const std::uint16_t*>(problem_.queries.data);
    const int chunk = threadIdx.x % kChunks;
#pragma unroll 2
    for (int row = threadIdx.x / kChunks; row < kPromptRows && item.rows.count > 0;
         row += kWarpgroup / kChunks) {
      const int real_row = min(row, item.rows.count - 1);
      copy_16(shared_address(shared_.queries[items.slot]) + swizzled(row, chunk),
              queries + problem_.element(problem_.queries, item.rows, real_row, item.kv_head) +
                  8 * chunk,
              row == real_row);
    }
    shared_.item_full[items.slot].arrive_after_copies();
    if (threadIdx.x == 0) {
      shared_.items[items.slot] = item;
      shared_.item_full[items.slot].arrive();
    }
  }

  // `kHalf` is 0 for keys and 1 for values. Values past the item's end arrive as zeros.
  template <int kHalf>
  __device__ void load(const PromptItem& item, int tile) {
    RingCursor& ring = rings_[kHalf];
    if constexpr (kFp8) {
      widen_codes(kHalf, ring);
    } else {
      copy_boxes(item, kHalf, tile, ring);
    }
    ring.advance(Shared::kStages);
  }

  // Starting a box part of the way through the map's rows cuts it off at their bound, with zeros
  // after it (see `sliding_map`). Only values need that: stale keys give scores that the mask
  // replaces.
  __device__ void copy_boxes(const PromptItem& item, int half, int tile, const RingCursor& ring) {
    constexpr int kPanels = kDim / 64;
    const int shift = box_shift(problem_.page_shift);
    const int panel = threadIdx.x % kPanels;
    const int token = threadIdx.x / kPanels << shift;
    const int position = item.begin + tile * kPromptTileTokens + token;
    const bool real = token < kPromptTileTokens && position < item.end;
    int cut = 1 << shift;
    int line = 0;
    if (real) {
      const int part = half * problem_.shape.kv_heads + item.kv_head;
      const std::uint64_t offset = problem_.kv_offset(item.table, part, position, kRowBytes);
      cut = half == 0 ? 0 : max(position + cut - item.end, 0);
      line = static_cast<int>(offset / kRowBytes) - cut;
    }
    Barrier& full = shared_.full[half][ring.slot];
    shared_.empty[half][ring.slot].wait(ring.parity ^ 1);
    if (threadIdx.x == 0) full.arrive_expecting(Shared::kTileBytes);
    __syncwarp();
    if (token >= kPromptTileTokens) return;
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared_.tiles[half][ring.slot]) +
                                                 panel * kPanelBytes + token * 128),
        "l"(&pool_), "r"(64 * panel), "r"(cut), "r"(line), "r"(full.address())
        : "memory");
  }

  // Eight neighbouring threads have four chunks of two rows, which spreads their wide stores over
  // all banks.
  static __device__ int code_chunk() {
    return threadIdx.x % 4 + (kDim == 128 ? threadIdx.x / 8 % 2 * 4 : 0);
  }
  static __device__ int code_row(int i) {
    const int first = kDim == 128 ? threadIdx.x / 16 * 2 + threadIdx.x / 4 % 2 : threadIdx.x / 4;
    return first + i * (kWarpgroup * 16 / kDim);
  }

  // Commits one group of copies, which is empty past the last tile.
  __device__ void fetch_codes(const PromptItem& item, int half, int tile) {
    if (tile < item.tiles()) {
      const int part = half * problem_.shape.kv_heads + item.kv_head;
      std::int64_t offsets[kDim / 16];
      const int first = item.begin + tile * kPromptTileTokens;
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        const int position = min(first + code_row(i), item.end - 1);
        offsets[i] = problem_.kv_offset(item.table, part, position, kRowBytes);
      }
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        copy_16(shared_address(&shared_.codes[half][i][threadIdx.x]),
                problem_.layer + 16 * code_chunk() + offsets[i], first + code_row(i) < item.end);
      }
    }
    commit_copies();
  }

  __device__ void widen_codes(int half, const RingCursor& ring) {
    wait_for_copies<1>();
    uint4 codes[kDim / 16];
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) codes[i] = shared_.codes[half][i][threadIdx.x];
    shared_.empty[half][ring.slot].wait(ring.parity ^ 1);
    std::byte* tile = shared_.tiles[half][ring.slot];
    const auto store = [&](int i, int chunk, std::uint32_t first, std::uint32_t second) {
      const uint2 low = widen_fp8(first);
      const uint2 high = widen_fp8(second);
      *reinterpret_cast<uint4*>(tile + swizzled(code_row(0), chunk) +
                                (code_row(i) - code_row(0)) * 128) = {low.x, low.y, high.x, high.y};
    };
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      store(i, 2 * code_chunk(), codes[i].x, codes[i].y);
      store(i, 2 * code_chunk() + 1, codes[i].z, codes[i].w);
    }
    fence_async_proxy();
    shared_.full[half][ring.slot].arrive();
  }

  const Problem& problem_;
  const CUtensorMap& pool_;
  Shared& shared_;
  RingCursor rings_[2];
};

#endif

}  // namespace tokenmill::attention
