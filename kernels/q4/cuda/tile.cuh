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
constexpr int kMostTileBuffers = 12;
static_assert(kSliceBytes == 2 * kBlockInputs && Routes::kTallTile == kMostTileTokens);

// The kernel's three forms: mma.sync and cp.async for any GPU, and two with wgmma and the copy
// engine, of which the first leaves half an SM to the next kernel.
template <bool kHopper, int kTokens>
struct TileForm {
  static constexpr bool kWgmma = kHopper;
  static constexpr int kMostTokens = kTokens;
  static constexpr bool kHalfSm = kTokens == kPassTokens;
  static constexpr int kProducers = kHalfSm ? 32 : 128;
  static constexpr int kThreads = 32 * kTileWarps + kProducers;
};
using PortableForm = TileForm<false, 64>;
using NarrowForm = TileForm<true, kPassTokens>;
using WideForm = TileForm<true, kMostTileTokens>;

struct TileArgs {
  CUtensorMap x;  // absent if threads copy x
  Q4ExpertGemm op;
  TilePlan plan;
  Layout layout;
  linear::Gate gate;
  float sum_factor;
  int box_tokens;  // of `x`, or 0
  int col_tiles;
  int band;  // tiles of tokens that go through all the weight together
  int buffers;
  float4* partial_sums;  // [blocks, 2 pieces, kTileWarps, passes, 4, 32 lanes]
  unsigned* arrivals;    // [split tiles, kTileWarps]; zeros between kernels

  TM_PORTABLE bool dense() const { return op.routes.rows == 0; }
  // A buffer has a chunk of each strip, and x for its two blocks as swizzled slices.
  TM_PORTABLE int slice_bytes() const { return plan.tokens * kSliceBytes; }
  TM_PORTABLE int weight_bytes() const { return plan.warps * kWarpStrips * layout.chunk_bytes; }
  TM_PORTABLE int buffer_bytes() const { return 2 * slice_bytes() + weight_bytes(); }
};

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
      : args_(args),
        token_tiles_(count_token_tiles()),
        schedule_(token_tiles_ * args.col_tiles, args.layout.chunks, gridDim.x, blockIdx.x,
                  {args.plan.least_chunks, args.plan.split_cost, args.plan.spare_percent}) {}

  __device__ const Schedule& schedule() const { return schedule_; }

  __device__ Tile at(unsigned index) const {
    const int tokens = args_.plan.tokens;
    const int first = index / (args_.band * args_.col_tiles) * args_.band;
    const unsigned height = min(args_.band, token_tiles_ - first);
    const unsigned within = index - first * args_.col_tiles;
    const int strip = within / height * args_.plan.warps * kWarpStrips;
    const int skipped = (first + within % height) * tokens;
    if (args_.dense()) {
      return {0, strip, skipped, min(tokens, static_cast<int>(args_.op.out.rows) - skipped)};
    }
    const int shift = __ffs(args_.op.routes.tile_rows()) - 1;
    const int4 entry =
        __ldcg(reinterpret_cast<const int4*>(args_.op.routes.tiles) + (skipped >> shift));
    const ExpertTile own{entry.x, entry.y, entry.z, entry.w};
    const int place = skipped - (own.first_tile << shift);
    return {own.expert, strip, own.first_place + place, max(min(tokens, own.places - place), 0)};
  }

 private:
  __device__ int count_token_tiles() const {
    const Routes& routes = args_.op.routes;
    if (args_.dense()) return ceil_div(static_cast<int>(args_.op.out.rows), args_.plan.tokens);
    int count = 0;
#pragma unroll 4
    for (int i = lane(); i < routes.most_tiles(); i += 32) {
      count += __ldcg(&routes.tiles[i].places) > 0 ? 1 : 0;
    }
    return __reduce_add_sync(kAllLanes, count) * (routes.tile_rows() / args_.plan.tokens);
  }

  const TileArgs& args_;
  int token_tiles_;
  Schedule schedule_;
};

struct TileBarriers {
  ptx::Barrier full[kMostTileBuffers];
  ptx::Barrier empty[kMostTileBuffers];
};

// A place in the ring. Shared memory has all buffers' x, then their weights, then the barriers.
class TileRing {
 public:
  __device__ TileRing(const TileArgs& args, std::byte* shared)
      : args_(args),
        shared_(ptx::shared_address(shared)),
        barriers_(*reinterpret_cast<TileBarriers*>(shared + args.buffers * args.buffer_bytes())) {}

  __device__ TileBarriers& barriers() const { return barriers_; }
  __device__ const ptx::Barrier& full() const { return barriers_.full[at.slot]; }
  __device__ const ptx::Barrier& empty() const { return barriers_.empty[at.slot]; }
  __device__ std::uint32_t x(int block) const {
    return shared_ + (2 * at.slot + block) * args_.slice_bytes();
  }
  __device__ std::uint32_t chunk(int strip) const {
    return shared_ + 2 * args_.buffers * args_.slice_bytes() + at.slot * args_.weight_bytes() +
           strip * args_.layout.chunk_bytes;
  }
  __device__ void advance() { at.advance(args_.buffers); }

  ptx::RingCursor at;

 private:
  const TileArgs& args_;
  std::uint32_t shared_;
  TileBarriers& barriers_;
};

}  // namespace tokenmill::q4
