// A warp chooses a row's experts. Then blocks count their shares of the pairs, and from all those
// counts each knows where its own go. Few rows need no kernel boundary between these phases:
// one cluster chooses, and its first block places.
// A block has a thread for each expert: `kUsualExperts`, or `kMaxExperts` if those are too few.

#include <algorithm>

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/moe/cuda/choose.cuh"
#include "kernels/moe/experts.h"

namespace tokenmill {
namespace experts {
namespace {

constexpr int kPairsPerBlock = 2048;
constexpr int kMostClusterBlocks = 8;
#if __CUDA_ARCH__ >= 900
constexpr int kRouteBlocksPerSm = 4;  // so that 8,192 rows need one round
#else
constexpr int kRouteBlocksPerSm = 1;
#endif

__device__ bool is_wanted(const RouteTokens& op, int row) {
  if (op.wanted == nullptr) return true;
  bool found = false;
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < op.wanted_count; i += 32) found |= op.wanted[i] == row;
  return __any_sync(kAllLanes, found);
}

template <int kRouteThreads>
__device__ void choose_experts(const RouteTokens& op, int row) {
  __shared__ float all_keys[kRouteThreads / 32][kRouteThreads == kUsualExperts ? kUsualExperts : 1];
  float* keys = all_keys[threadIdx.x / 32];
  const RouterRule& rule = op.rule;
  const int lane = threadIdx.x % 32;
  const int pair = row * rule.choices + lane;
  const float* logits = op.logits.at<float>(row);
  const int cache_index = op.batch.cache_index[row];
  std::int16_t* entry = nullptr;
  if (cache_index >= 0 && op.log.present()) {
    entry =
        op.log.entry<std::int16_t>(op.batch, op.batch.spans[op.batch.row_spans[row]], cache_index);
  }
  const bool wanted = is_wanted(op, row);
  // The look-ups above need only the batch, which is final before any layer starts.
  asm volatile("" : "+l"(entry));
  wait_for_previous_kernel();
  if (cache_index < 0) {
    if (lane < rule.choices) {
      op.routes.chosen[pair] = -1;
      op.routes.weights[pair] = 0;
    }
    return;
  }

  const auto [own, weight] = choose<kRouteThreads>(rule, logits, op.bias, keys);
  if (lane >= rule.choices) return;
  op.routes.chosen[pair] = wanted ? own : -1;
  op.routes.weights[pair] = op.expert_scales != nullptr ? weight * op.expert_scales[own] : weight;
  if (entry != nullptr) entry[lane] = static_cast<std::int16_t>(own);
}

// Calls `body(pair, held expert or -1)` for the block's share of the pairs.
template <int kRouteThreads, class Body>
__device__ void for_each_pair(const Routes& routes, int shares, const Body& body) {
  constexpr int kLoads = kPairsPerBlock / kRouteThreads;  // on their way at once
  const int share = ceil_div(routes.pairs(), shares);
  const int end = min(static_cast<int>(blockIdx.x + 1) * share, routes.pairs());
  for (int first = blockIdx.x * share + threadIdx.x; first < end; first += kPairsPerBlock) {
    int experts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      experts[i] = routes.chosen[min(first + i * kRouteThreads, end - 1)] - routes.first_expert;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int pair = first + i * kRouteThreads;
      if (pair < end) body(pair, experts[i] < routes.held_experts ? experts[i] : -1);
    }
  }
}

// Returns how many pairs of the share the thread's expert has. It starts with a barrier, so it may
// follow the block's own writes to `routes.chosen`.
template <int kRouteThreads>
__device__ int count_pairs(const Routes& routes, int shares) {
  __shared__ int counts[kRouteThreads];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for_each_pair<kRouteThreads>(routes, shares, [&](int /*pair*/, int expert) {
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  });
  __syncthreads();
  return counts[threadIdx.x];
}

// The thread's expert has `places` pairs, of which `earlier` come before the block's share.
template <int kRouteThreads>
__device__ void place_pairs(const Routes& routes, int shares, int places, int earlier) {
  __shared__ int next_places[kRouteThreads];
  const int thread = threadIdx.x;
  // One sum serves both: tiles in the high half, places in the low.
  const int tiles = ceil_div(places, routes.tile_rows());
  std::int64_t total = 0;
  const std::int64_t before = scan_block<kRouteThreads>(std::int64_t{tiles} << 32 | places, total);
  const ExpertTile tile{thread, static_cast<int>(before >> 32), static_cast<int>(before), places};
  next_places[thread] = tile.first_place + earlier;
  if (blockIdx.x == 0) {
    if (thread < 2) routes.claims[thread] = 0;
    for (int i = 0; i < tiles; ++i) routes.tiles[tile.first_tile + i] = tile;
    for (int i = static_cast<int>(total >> 32) + thread; i < routes.most_tiles();
         i += kRouteThreads) {
      routes.tiles[i] = {};
    }
  }
  __syncthreads();
  for_each_pair<kRouteThreads>(routes, shares, [&](int pair, int expert) {
    const int place = expert < 0 ? -1 : atomicAdd(&next_places[expert], 1);
    routes.places[pair] = place;
    if (place >= 0) routes.sources[place] = pair / routes.choices;
  });
}

enum Phase : int { kChoose = 1, kCount = 2, kPlace = 4, kAllPhases = 7 };

template <int kRouteThreads>
__global__ void __launch_bounds__(kRouteThreads,
                                  kRouteThreads == kUsualExperts ? kRouteBlocksPerSm : 1)
    route_kernel(const __grid_constant__ RouteTokens op, int phases) {
  release_next_kernel();
  const Routes& routes = op.routes;
  const int row = static_cast<int>(blockIdx.x * (kRouteThreads / 32) + threadIdx.x / 32);
  if ((phases & kChoose) != 0 && row < routes.rows) {
    choose_experts<kRouteThreads>(op, row);
  } else {
    wait_for_previous_kernel();
  }
  const int shares = phases == kAllPhases ? 1 : static_cast<int>(gridDim.x);
#if __CUDA_ARCH__ >= 900
  if (shares < gridDim.x) {
    __syncwarp();
    asm volatile("barrier.cluster.arrive;" ::: "memory");
    if (blockIdx.x > 0) return;
    asm volatile("barrier.cluster.wait;" ::: "memory");
  }
#endif
  const bool held = threadIdx.x < routes.held_experts;
  int places = (phases & kCount) != 0 ? count_pairs<kRouteThreads>(routes, shares) : 0;
  int earlier = 0;
  if (phases == kCount && held)
    routes.counts[blockIdx.x * routes.held_experts + threadIdx.x] = places;
  if (phases == kPlace && held) {
#pragma unroll 16
    for (int share = 0; share < gridDim.x; ++share) {
      if (share == blockIdx.x) earlier = places;
      places += routes.counts[share * routes.held_experts + threadIdx.x];
    }
  }
  if ((phases & kPlace) != 0) place_pairs<kRouteThreads>(routes, shares, places, earlier);
}

}  // namespace
}  // namespace experts

void run_cuda(const RouteTokens& op, CudaStream& stream) {
  using namespace experts;
  validate(op);
  const bool usual = op.rule.experts <= kUsualExperts;
  const int threads = usual ? kUsualExperts : kMaxExperts;
  const auto run_phases = [&](int blocks, int phases) {
    launch(usual ? route_kernel<kUsualExperts> : route_kernel<kMaxExperts>,
           {.blocks = dim3(blocks),
            .threads = threads,
            .cluster = phases == kAllPhases ? blocks : 1,
            .pdl = true},
           stream, op, phases);
  };
  const int blocks = ceil_div(op.routes.rows, threads / 32);
  if (blocks <= (stream.gpu().wgmma ? kMostClusterBlocks : 1))
    return run_phases(blocks, kAllPhases);
  run_phases(blocks, kChoose);
  const int shares = std::min(ceil_div(op.routes.pairs(), kPairsPerBlock), Routes::kMostShares);
  if (shares == 1) return run_phases(1, kCount | kPlace);
  run_phases(shares, kCount);
  run_phases(shares, kPlace);
}

}  // namespace tokenmill
