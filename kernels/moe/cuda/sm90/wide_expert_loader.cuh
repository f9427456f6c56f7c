#pragma once

// The warpgroup of the wide expert GEMM that loads. It alone knows the order of the tiles, and says
// with each buffer which one that belongs to.

#include "kernels/common/cuda/ptx.cuh"
#include "kernels/gemm/cuda/sm90/wide_tile.cuh"
#include "kernels/moe/cuda/sm90/work_queue.cuh"
#include "kernels/moe/experts.h"

namespace tokenmill::experts {

using namespace linear;

constexpr int kWideConsumers = 256;

static_assert(Routes::kTallTile == kTiledRows);

struct WideArgs {
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap out;
  ExpertGemm op;
  int slices;
  std::uint32_t x_stride;  // in bytes
  int outputs;             // of an expert
  int col_tiles;
  int tile_items;  // for each entry of the routes' tiles; an item is a tile for both of a pair
  int most_items;
  bool read_once;  // an expert can expect one tile of tokens
  bool plain_silu;
  Gate gate;
};

struct alignas(16) WideTile {
  int place;
  int tokens;
  int col;         // of the output
  int weight_row;  // the first of the first half
  int slices;      // none ends the block's work
  bool shares_weights;
};

struct WideShared : TiledShared {
  WorkQueueShared queue;
  WideTile tiles[kTiledBuffers];         // that each buffer belongs to
  float block_scales[kTiledBuffers][2];  // of each half of a buffer's weights
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// What the loader and the multipliers have in common.
class WideRole {
 protected:
  __device__ WideRole(const WideArgs& args, WideShared& shared, bool gated)
      : args_(args),
        op_(args.op),
        shared_(shared),
        ring_{shared_address(shared.barriers), kTiledBuffers},
        gated_(gated) {}

  // Block scales leave the room for rows' scales free, and it holds each buffer's for its tokens.
  __device__ float* buffer_scales() const {
    static_assert(sizeof(shared_.weight_scales) == kTiledBuffers * kTiledRows * sizeof(float));
    return &shared_.weight_scales[0][0] + ring_.buffer * kTiledRows;
  }
  __device__ int second_half() const {
    return gated_ ? static_cast<int>(op_.out.values.cols) : kTiledRows;
  }
  __device__ SharedAddress box_at(int box) const {
    return shared_address(shared_.buffers[ring_.buffer][box]);
  }

  // Tokens past the tile's last repeat it, and their sums are dropped.
  __device__ int row_of(const WideTile& tile, int token) const {
    const int place = tile.place + min(token, max(tile.tokens - 1, 0));
    return op_.gather ? op_.routes.sources[place] : place;
  }

  const WideArgs& args_;
  const ExpertGemm& op_;
  WideShared& shared_;
  RingCursor ring_;
  bool gated_;
};

template <class T, bool kGated, bool kBlockScales>
class WideLoader : WideRole {
  static constexpr int kProducers = 128;
  static constexpr int kTileCols = kGated ? kTiledRows : 2 * kTiledRows;

 public:
  __device__ WideLoader(const WideArgs& args, WideShared& shared)
      : WideRole(args, shared, kGated), queue_(shared.queue, args.op.routes.claims) {}

  // By one thread, before the cluster first meets.
  __device__ void init() const {
    prefetch_map(args_.x);
    prefetch_map(args_.weight);
    prefetch_map(args_.out);
    queue_.init();
    ring_.init_all(2 * kWideConsumers / 32, all_copy() ? 1 + kProducers : 1);
  }

  __device__ void run() {
    const bool leader = threadIdx.x == kWideConsumers && rank() == 0;
    if (all_copy() || threadIdx.x == kWideConsumers) {
      for_each_tile(leader, [&](const WideTile& tile) { produce(tile); });
      end_work();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (threadIdx.x == kWideConsumers) queue_.finish(leader);
    // The block must outlive the other's last signals to it.
    for (int i = 0; i < kTiledBuffers && threadIdx.x == kWideConsumers; ++i, ring_.advance()) {
      ring_.read().wait(ring_.parity ^ 1);
    }
  }

 private:
  __device__ static int rank() { return blockIdx.x % 2; }
  __device__ bool all_copy() const { return kBlockScales || op_.gather; }
  __device__ ExpertTile entry_of(int item) const {
    return item < args_.most_items ? op_.routes.tiles[item / args_.tile_items] : ExpertTile{};
  }

  // An expert's items go through its tokens before they move to its next weights, so that each
  // weight comes from memory once. The next item's entry is read a turn ahead.
  template <class Body>
  __device__ void for_each_tile(bool leader, const Body& body) {
    int next_item = WorkQueue::first();
    ExpertTile next = entry_of(next_item);
#pragma unroll 1
    while (next.places > 0) {
      const ExpertTile entry = next;
      const int index = next_item - entry.first_tile * args_.tile_items;
      next_item = queue_.next(leader);
      next = entry_of(next_item);
      // Two tiles of columns at a time: pairs of token tiles in each, then any odd one in both.
      const int token_tiles = ceil_div(entry.places, kTiledRows);
      const int turn = index % token_tiles;
      const int pairs = token_tiles / 2;
      const bool shares = turn < 2 * pairs;
      const int first_col_tile = index / token_tiles * 2;
      const int second = shares ? static_cast<int>(turn >= pairs) : rank();
      const int col_tile = first_col_tile + second;
      const int skipped = (shares ? 2 * (turn - second * pairs) + rank() : 2 * pairs) * kTiledRows;
      // With no columns left, a block only keeps step with the other, and a pair with its queue.
      const bool idle = col_tile == args_.col_tiles;
      const int col = (idle ? first_col_tile : col_tile) * kTileCols;
      body(WideTile{entry.first_place + skipped, idle ? 0 : min(entry.places - skipped, kTiledRows),
                    col, entry.expert * args_.outputs + col, idle && shares ? 1 : args_.slices,
                    shares});
    }
  }

  __device__ void produce(const WideTile& tile) {
    constexpr int kRowsPerCopy = kProducers / 8;  // eight lanes copy a row's slice
    const int first = threadIdx.x % kProducers / 8;
    const int chunk = threadIdx.x % 8;
    std::uint32_t rows[kTiledRows / kRowsPerCopy];
#pragma unroll
    for (int i = 0; i < kTiledRows / kRowsPerCopy; ++i) {
      rows[i] = op_.gather ? row_of(tile, first + i * kRowsPerCopy) : 0;
    }
    const float* scale = op_.x.scales + (kBlockScales ? row_of(tile, threadIdx.x % kProducers) : 0);
    // The last two threads bring the weights' block scales.
    const int half = static_cast<int>(threadIdx.x) - (kWideConsumers + kProducers - 2);
    const int first_block_scale =
        (tile.weight_row + half * second_half()) / kScaleBlock * round_up(args_.slices, 4);
#pragma unroll 1
    for (int slice = 0; slice < tile.slices; ++slice, ring_.advance()) {
      const Barrier filled = ring_.filled();
      ring_.read().wait(ring_.parity ^ 1);
      if (threadIdx.x == kWideConsumers) {
        shared_.tiles[ring_.buffer] = tile;
        filled.arrive_expecting((op_.gather ? 2 : 3) * kTiledBoxBytes);
        const auto weights = [&](int which) {
          return Box{args_.weight, slice, tile.weight_row + which * second_half()};
        };
        if (tile.shares_weights) {
          weights(rank()).load_to_pair(box_at(1 + rank()), filled);
        } else {
          const auto policy = args_.read_once ? CachePolicy::kEvictFirst : CachePolicy::kNormal;
          weights(0).load(box_at(1), filled, policy);
          weights(1).load(box_at(2), filled, policy);
        }
        if (!op_.gather) Box{args_.x, slice, tile.place}.load(box_at(0), filled);
      }
      if constexpr (kBlockScales) {
        ptx::copy_4(shared_address(buffer_scales() + threadIdx.x % kProducers), scale);
        scale += round_up(op_.x.values.rows, 4);
        if (half >= 0) {
          ptx::copy_4(shared_address(&shared_.block_scales[ring_.buffer][half]),
                      op_.weight.scales + first_block_scale + slice);
        }
      }
      const int offset = slice * kSliceBytes + 16 * chunk;
      const bool inside = offset < op_.x.values.cols * sizeof(T);
      const auto* from = static_cast<const std::byte*>(op_.x.values.data) + (inside ? offset : 0);
      const SharedAddress to = box_at(0) + first * kSliceBytes + 16 * (chunk ^ (first % 8));
#pragma unroll
      for (int i = 0; i < kTiledRows / kRowsPerCopy && op_.gather; ++i) {
        asm volatile("" : "+r"(rows[i]));  // or whole addresses would be kept
        ptx::copy_16(to + i * kRowsPerCopy * kSliceBytes,
                     from + std::uint64_t{rows[i]} * args_.x_stride,
                     inside && first + i * kRowsPerCopy < tile.tokens);
      }
      if (all_copy()) filled.arrive_after_copies();
    }
  }

  // The last buffer is empty, and is never released.
  __device__ void end_work() const {
    ring_.read().wait(ring_.parity ^ 1);
    if (threadIdx.x == kWideConsumers) {
      shared_.tiles[ring_.buffer] = {};
      ring_.filled().arrive();
    }
    if (all_copy()) ring_.filled().arrive();
  }

  WorkQueue queue_;
};

#endif

}  // namespace tokenmill::experts
