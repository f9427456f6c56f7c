#pragma once

// What the parts of the tiled kernel share.

#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/pointwise/cuda/gate.cuh"
#include "kernels/q4/cuda/kernels.h"
#include "kernels/q4/cuda/schedule.h"
#include "kernels/q4/cuda/unpack.cuh"

namespace tokenmill::q4 {

constexpr int kTileWarps = 8;  // at most
constexpr int kWarpStrips = 2;
constexpr int kPassTokens = 16;  // that a warp finishes at a time
constexpr int kMostTileTokens = 128;
constexpr int kShortBox = 32;
constexpr int kMostTileBuffers = 12;
static_assert(kSliceBytes == 2 * kBlockInputs && Routes::kTallTile == kMostTileTokens);

// The kernel has three forms. Any GPU can run cp.async and mma.sync. Hopper loads with its copy
// engine, and has one form for few tokens and one with wgmma.
template <bool kHopper, int kTokens>
struct TileForm {
  static constexpr bool kTma = kHopper;
  static constexpr bool kWgmma = kTokens == kMostTileTokens;
  static constexpr int kMostTokens = kTokens;
  static constexpr bool kFew = kTokens == kPassTokens;
  static constexpr int kProducers = kFew ? 32 : 128;
  static constexpr int kThreads = 32 * kTileWarps + kProducers;
};
using PortableForm = TileForm<false, 64>;
using NarrowForm = TileForm<true, kPassTokens>;
using WideForm = TileForm<true, kMostTileTokens>;

struct TileArgs {
  // For the copy engine. Threads copy x if it is gathered.
  CUtensorMap weight;  // a box is a chunk of a tile's strips
  CUtensorMap x;
  CUtensorMap short_x;  // in boxes of `kShortBox` tokens
  Q4ExpertGemm op;
  TilePlan plan;
  Layout layout;
  linear::Gate gate;
  float sum_factor;
  std::uint64_t weight_policy;  // for L2
  unsigned x_stride;            // in bytes
  int tile_tokens;              // the plan's, or fewer if the routes' tiles are shorter
  int col_tiles;
  int band;  // tiles of tokens that go through all the weight together
  // A buffer has a chunk of each strip, and x for its two blocks as swizzled slices.
  int slice_bytes;
  int weight_bytes;
  int buffers;
  int weights_at;
  int ring_bytes;
  float4* partial_sums;  // [blocks, 2 pieces, kTileWarps, passes, 4, 32 lanes]
  unsigned* arrivals;    // [split tiles, kTileWarps]; zeros between kernels

  TM_PORTABLE bool dense() const { return op.routes.rows == 0; }
};

// Tells the compiler that all lanes have the same value.
template <class T>
__device__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

struct Tile {
  int expert;
  int strip;   // the first, among the expert's
  int row;     // the first of `out`
  int tokens;  // none in the second part of an expert's tile that has too few
};

// The tiles of an op, and this block's share of them. A whole warp must make it.
class Tiles {
 public:
  __device__ explicit Tiles(const TileArgs& args)
      : token_tiles_(count_token_tiles(args)),
        schedule_(token_tiles_ * args.col_tiles, args.layout.chunks, gridDim.x, blockIdx.x,
                  {args.plan.least_chunks, args.plan.split_cost, args.plan.spare_percent}) {}

  __device__ const Schedule& schedule() const { return schedule_; }

  __device__ Tile at(const TileArgs& args, unsigned index) const {
    const int tokens = args.tile_tokens;
    const int first = index / (args.band * args.col_tiles) * args.band;
    const unsigned height = min(args.band, token_tiles_ - first);
    const unsigned within = index - first * args.col_tiles;
    const int strip = within / height * args.plan.warps * kWarpStrips;
    const int skipped = (first + within % height) * tokens;
    if (args.dense()) {
      return {0, strip, skipped, min(tokens, static_cast<int>(args.op.out.rows) - skipped)};
    }
    const int shift = __ffs(args.op.routes.tile_rows()) - 1;
    const int4 entry = reinterpret_cast<const int4*>(args.op.routes.tiles)[skipped >> shift];
    const ExpertTile own{entry.x, entry.y, entry.z, entry.w};
    const int place = skipped - (own.first_tile << shift);
    return {own.expert, strip, own.first_place + place, max(min(tokens, own.places - place), 0)};
  }

 private:
  __device__ static int count_token_tiles(const TileArgs& args) {
    const Routes& routes = args.op.routes;
    if (args.dense()) return ceil_div(static_cast<int>(args.op.out.rows), args.plan.tokens);
    int count = 0;
#pragma unroll 4
    for (int i = lane(); i < routes.most_tiles(); i += 32)
      count += routes.tiles[i].places > 0 ? 1 : 0;
    return __reduce_add_sync(kAllLanes, count) * (routes.tile_rows() / args.tile_tokens);
  }

  int token_tiles_;
  Schedule schedule_;
};

// It follows the ring. In registers, `tiles` would leave wgmma too few.
struct TileShared {
  ptx::Barrier full[kMostTileBuffers];
  ptx::Barrier empty[kMostTileBuffers];
  Tiles tiles;
};

__device__ inline TileShared& tile_shared(const TileArgs& args) {
  extern __shared__ __align__(1024) std::byte tile_memory[];
  return *reinterpret_cast<TileShared*>(tile_memory + args.ring_bytes);
}

// A place in the ring. Shared memory has all buffers' x, and then their weights. A whole warp must
// make it.
class TileRing {
 public:
  __device__ explicit TileRing(const TileArgs& args)
      : args_(args), memory_(uniform(ptx::shared_address(&tile_shared(args)) - args.ring_bytes)) {}

  __device__ BarrierAt full() const { return {memory_ + args_.ring_bytes + 8 * at.slot}; }
  __device__ BarrierAt empty() const { return {full().at + 8 * kMostTileBuffers}; }
  __device__ std::uint32_t x(int block) const {
    return memory_ + (2 * at.slot + block) * args_.slice_bytes;
  }
  __device__ std::uint32_t weights() const {
    return memory_ + args_.weights_at + at.slot * args_.weight_bytes;
  }
  __device__ void advance() { at.advance(args_.buffers); }

  ptx::RingCursor at;

 private:
  const TileArgs& args_;
  std::uint32_t memory_;
};

}  // namespace tokenmill::q4
