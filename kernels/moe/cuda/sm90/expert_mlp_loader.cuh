#pragma once

// The work of the expert MLP's kernel, and the warps that load it.

#include "kernels/common/cuda/sm90/hopper.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/moe/expert_mlp.h"
#include "kernels/pointwise/cuda/gate.cuh"

namespace tokenmill::experts {

using namespace linear;

constexpr int kMlpConsumers = 256;
constexpr int kMlpTokenLoaders = 96;
constexpr int kMlpThreads = kMlpConsumers + kMlpTokenLoaders + 32;
constexpr int kMlpHalfRows = 128;  // of a tile's weights: gate's and up's, or simply halves
// A warpgroup's rows of a half come several slices at a time, since memory is faster in long runs.
constexpr int kMlpBoxRows = 64;
constexpr int kMlpRunSlices = 4;
constexpr int kMlpTokens = 96;  // of a tile, at most
constexpr int kMlpTokenBuffers = 6;
constexpr int kMostTokenGroups = 1024;

// The GEMMs, in the order in which their tiles are claimed.
enum MlpPart : int { kSharedGateUp, kRoutedGateUp, kSharedDown, kRoutedDown, kMlpParts };

struct MlpGemm {
  CUtensorMap weight;
  const float* weight_scales;
  const std::byte* x;
  const float* x_scales;
  std::byte* out;
  float* out_scales;
  std::uint32_t x_stride;  // in bytes, like the next
  std::uint32_t out_stride;
  int x_scale_stride;  // from one slice's to the next's
  int out_scale_stride;
  int slices;
  int outputs;  // of an expert
  int col_tiles;
};

// Zeros between kernels.
struct MlpCounters {
  unsigned claimed;  // tiles
  unsigned ended;    // blocks that need the counters no longer
  // For each group of tokens, the warps that have stored their part of a tile of gate_up.
  unsigned stored[kMostTokenGroups];
};

struct MlpArgs {
  MlpGemm parts[kMlpParts]{};
  Routes routes;
  MlpCounters* counters;
  int shared_groups = 0;
  Gate gate;
  // Each block asks L2 for so many bytes of the first weights, while the router still runs.
  const std::byte* first_weights;
  int early_bytes;
};

// Places of one expert, or rows for the shared one.
struct TokenGroup {
  int place;
  std::int16_t expert;
  std::uint8_t tokens;
  bool alone;  // the expert has no other group, so its weights are read once
};

struct alignas(16) MlpTile {
  TokenGroup group;  // no tokens end the block's work
  int number;        // of the group
  std::int16_t col_tile;
  std::int16_t part;

  __device__ bool gated() const { return part < kSharedDown; }
  __device__ int col() const { return col_tile * (gated() ? 1 : 2) * kMlpHalfRows; }
  // The tokens that the tensor cores multiply.
  __device__ int width() const { return group.tokens <= 16 ? 16 : round_up(group.tokens, 32); }
};

struct MlpShared {
  // More than the tiles by which the weights' loader can be ahead of the consumers.
  static constexpr int kSlots = 4;

  // One for each half and warpgroup.
  std::byte weights[4][kMlpRunSlices][kMlpBoxRows][kSliceBytes];
  // Each of these buffers is one slice.
  std::byte tokens[kMlpTokenBuffers][kMlpTokens][kSliceBytes];
  float token_scales[kMlpTokenBuffers][kMlpTokens];
  float weight_scales[kMlpTokenBuffers][2];
  alignas(16) float largest[2][kMlpTokens][kMlpConsumers / 32];  // tiles take turns
  TokenGroup groups[kMostTokenGroups];
  MlpTile tiles[kSlots];
  std::uint64_t told[kSlots];  // a barrier for each of those
  std::uint64_t weight_barriers[4][2];
  std::uint64_t token_barriers[kMlpTokenBuffers][2];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// By all threads. Returns how many groups there are, the shared expert's first.
__device__ inline int list_groups(const MlpArgs& args, MlpShared& shared) {
  const auto list = [&](int first, int count, int expert, int place, int places) {
    for (int i = 0; i < count; ++i) {
      const int tokens = ceil_div(places, count - i);
      shared.groups[first + i] = {place, static_cast<std::int16_t>(expert),
                                  static_cast<std::uint8_t>(tokens), count == 1};
      place += tokens;
      places -= tokens;
    }
  };
  const Routes& routes = args.routes;
  if (threadIdx.x == kMlpThreads - 1) list(0, args.shared_groups, 0, 0, routes.rows);
  int total = args.shared_groups;
  for (int first = 0; first < routes.most_tiles(); first += kMlpThreads) {
    const int index = first + static_cast<int>(threadIdx.x);
    const ExpertTile entry = index < routes.most_tiles() ? routes.tiles[index] : ExpertTile{};
    const int count = entry.first_tile == index ? ceil_div(entry.places, kMlpTokens) : 0;
    list(scan_block<kMlpThreads>(count, total), count, entry.expert, entry.first_place,
         entry.places);
  }
  __syncthreads();
  return total;
}

// What the loaders and the multipliers have in common.
class MlpRole {
 public:
  __device__ MlpRole(const MlpArgs& args, MlpShared& shared)
      : args_(args),
        shared_(shared),
        weights_{shared_address(shared.weight_barriers), 4},
        tokens_{shared_address(shared.token_barriers), kMlpTokenBuffers} {}

  // By one thread.
  __device__ void init() const {
    for (std::uint64_t& told : shared_.told) Barrier{shared_address(&told)}.init(1);
    weights_.init_all(4);
    tokens_.init_all(kMlpConsumers / 32, kMlpTokenLoaders);
  }

 protected:
  __device__ int slot() const { return turn_ % MlpShared::kSlots; }
  __device__ Barrier told() const { return {shared_address(&shared_.told[slot()])}; }

  template <class Body>
  __device__ void for_each_tile(const Body& body) {
#pragma unroll 1
    for (;; ++turn_) {
      told().wait(turn_ / MlpShared::kSlots % 2);
      const MlpTile tile = shared_.tiles[slot()];
      if (tile.group.tokens == 0) return;
      body(tile, args_.parts[tile.part]);
    }
  }

  __device__ static int weight_row(const MlpTile& tile, const MlpGemm& gemm, int half) {
    return tile.group.expert * gemm.outputs + tile.col() +
           half * (tile.gated() ? gemm.outputs / 2 : kMlpHalfRows);
  }

  const MlpArgs& args_;
  MlpShared& shared_;
  RingCursor weights_;
  RingCursor tokens_;
  unsigned turn_ = 0;
};

// One thread claims the tiles, and has the copy engine bring their weights. It never waits for
// another block.
class MlpWeightLoader : MlpRole {
 public:
  using MlpRole::MlpRole;

  __device__ static int claim(const MlpArgs& args) {
    return static_cast<int>(atomicAdd(&args.counters->claimed, 1U));
  }

  __device__ void run(int groups, int item) {
#pragma unroll 1
    for (;; ++turn_, item = claim(args_)) {
      const MlpTile tile = tile_of(item, groups);
      shared_.tiles[slot()] = tile;
      told().arrive();
      if (tile.group.tokens == 0) return;
      load(tile, args_.parts[tile.part]);
    }
  }

 private:
  __device__ MlpTile tile_of(int item, int groups) const {
#pragma unroll
    for (int part = 0; part < kMlpParts; ++part) {
      const bool routed = part == kRoutedGateUp || part == kRoutedDown;
      const int first = routed ? args_.shared_groups : 0;
      const int col_tiles = args_.parts[part].col_tiles;
      const int items = ((routed ? groups : args_.shared_groups) - first) * col_tiles;
      if (item < items) {
        const int number = first + item / col_tiles;
        return {shared_.groups[number], number, static_cast<std::int16_t>(item % col_tiles),
                static_cast<std::int16_t>(part)};
      }
      item -= items;
    }
    return {};
  }

  __device__ void load(const MlpTile& tile, const MlpGemm& gemm) {
    const auto policy = tile.group.alone ? CachePolicy::kEvictFirst : CachePolicy::kNormal;
#pragma unroll 1
    for (int first = 0; first < gemm.slices; first += kMlpRunSlices) {
      const int count = min(kMlpRunSlices, gemm.slices - first);
#pragma unroll 1
      for (int box = 0; box < 4; ++box, weights_.advance()) {
        const int row = weight_row(tile, gemm, box / 2) + box % 2 * kMlpBoxRows;
        weights_.read().wait(weights_.parity ^ 1);
        weights_.filled().arrive_expecting(count * kMlpBoxRows * kSliceBytes);
        for (int slice = 0; slice < count; ++slice) {
          Box{gemm.weight, first + slice, row}.load(shared_address(shared_.weights[box][slice]),
                                                    weights_.filled(), policy);
        }
      }
    }
  }
};

// Three warps bring the tokens and all scales. For a tile of `down` they first wait for the tiles
// of `gate_up` that make its input. Those were claimed earlier, so their blocks are running.
template <bool kBlockScales>
class MlpTokenLoader : MlpRole {
  static constexpr int kRowsPerCopy = kMlpTokenLoaders / 8;  // eight lanes copy a row's slice
  static constexpr int kCopies = kMlpTokens / kRowsPerCopy;
  static_assert(kMlpTokenLoaders == kMlpTokens, "each brings one token's scale");

 public:
  using MlpRole::MlpRole;

  __device__ void run(int groups) {
    for_each_tile([&](const MlpTile& tile, const MlpGemm& gemm) {
      if (!tile.gated()) await_input(tile);
      load(tile, gemm);
    });
    ptx::meet(2, kMlpTokenLoaders);
    if (thread() < 32) clear_counters_if_last(groups);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x) - kMlpConsumers; }

  __device__ void await_input(const MlpTile& tile) const {
    const unsigned all = args_.parts[tile.part - kSharedDown].col_tiles * (kMlpConsumers / 32);
    for (unsigned stored = 0; stored < all;) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                   : "=r"(stored)
                   : "l"(&args_.counters->stored[tile.number])
                   : "memory");
    }
  }

  // Tokens past the tile's last are zeros, and their sums are dropped.
  __device__ void load(const MlpTile& tile, const MlpGemm& gemm) {
    const int tokens = tile.group.tokens;
    const auto row_of = [&](int token) -> std::uint32_t {
      const int place = tile.group.place + min(token, tokens - 1);
      return tile.part == kRoutedGateUp ? args_.routes.sources[place] : place;
    };
    const int first = thread() / 8;
    const int chunk = thread() % 8;
    const std::byte* rows[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      rows[i] =
          gemm.x + std::uint64_t{row_of(first + i * kRowsPerCopy)} * gemm.x_stride + 16 * chunk;
    }
    const float* token_scale = gemm.x_scales + (kBlockScales ? row_of(thread()) : 0);
    const int first_weight_scale =
        weight_row(tile, gemm, thread() % 2) / kScaleBlock * round_up(gemm.slices, 4);
    const int width = tile.width();
#pragma unroll 1
    for (int slice = 0; slice < gemm.slices; ++slice, tokens_.advance()) {
      tokens_.read().wait(tokens_.parity ^ 1);
      if (kBlockScales && thread() < 2) {
        ptx::copy_4(shared_address(&shared_.weight_scales[tokens_.buffer][thread()]),
                    gemm.weight_scales + first_weight_scale + slice);
      }
      if (kBlockScales && thread() < tokens) {
        ptx::copy_4(shared_address(&shared_.token_scales[tokens_.buffer][thread()]),
                    token_scale + slice * gemm.x_scale_stride);
      }
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int token = first + i * kRowsPerCopy;
        if (token >= width) break;
        ptx::copy_16(
            shared_address(shared_.tokens[tokens_.buffer][token]) + 16 * (chunk ^ (token % 8)),
            rows[i] + slice * kSliceBytes, token < tokens);
      }
      tokens_.filled().arrive_after_copies();
    }
  }

  // Each count has been awaited by some block, so none can still change.
  __device__ void clear_counters_if_last(int groups) const {
    MlpCounters& counters = *args_.counters;
    unsigned earlier = 0;
    if (thread() == 0) {
      __threadfence();
      earlier = atomicInc(&counters.ended, gridDim.x - 1);
      __threadfence();
    }
    if (__shfl_sync(kAllLanes, earlier, 0) != gridDim.x - 1) return;
    for (int group = thread(); group < groups; group += 32) counters.stored[group] = 0;
    if (thread() == 0) counters.claimed = 0;
  }
};

#endif

}  // namespace tokenmill::experts
