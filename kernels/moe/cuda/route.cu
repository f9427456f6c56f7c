// A warp chooses a row's experts. Then blocks count their shares of the pairs, and from all those
// counts each knows where its own go. One block needs no kernel boundary between these phases.
// A block has a thread for each expert: `kUsualExperts`, or `kMaxExperts` if those are too few.

#include <algorithm>

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/moe/cuda/choose.cuh"
#include "kernels/moe/experts.h"

namespace tokenmill {
namespace experts {
namespace {

constexpr int kPairsPerBlock = 2048;
#if __CUDA_ARCH__ >= 900
constexpr int kRouteBlocksPerSm = 4;  // so that 8,192 rows need one round
#else
constexpr int kRouteBlocksPerSm = 1;
#endif

__device__ void quantise_row(const Convert& op, int row) {
  constexpr int kLoads = 4;  // on their way at once
  const DType dtype = op.in.values.dtype;
  const uint4* in = op.in.values.at<uint4>(row);
  void* out = op.out.values.at(row);
  const int pieces = static_cast<int>(op.in.values.cols / 8);
  const float factor = inverse_scale(*op.out.scales);
  const auto codes = [&](std::uint32_t word) {
    const float2 pair = ptx::unpack(word, dtype);
    return ptx::pack<__nv_fp8_e4m3>(pair.x * factor, pair.y * factor);
  };
  for (int first = threadIdx.x % 32; first < pieces; first += 32 * kLoads) {
    uint4 words[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) words[i] = in[min(first + 32 * i, pieces - 1)];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + 32 * i >= pieces) break;
      static_cast<uint2*>(out)[first + 32 * i] = {codes(words[i].x) | codes(words[i].y) << 16,
                                                  codes(words[i].z) | codes(words[i].w) << 16};
    }
  }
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
  // The look-ups above need only the batch, which is final before any layer starts.
  asm volatile("" : "+l"(entry));
  wait_for_previous_kernel();
#if __CUDA_ARCH__ >= 900
  if (const Matrix& in = op.input.in.values; in.present() && lane == 0) {
    ptx::prefetch_bulk(in.at(row), 2 * static_cast<int>(in.cols));
  }
#endif
  if (cache_index < 0) {
    if (lane < rule.choices) {
      op.routes.chosen[pair] = -1;
      op.routes.weights[pair] = 0;
    }
    return;
  }

  const auto [own, weight] = choose<kRouteThreads>(rule, logits, op.bias, keys);
  if (lane >= rule.choices) return;
  op.routes.chosen[pair] = own;
  op.routes.weights[pair] = op.expert_scales != nullptr ? weight * op.expert_scales[own] : weight;
  if (entry != nullptr) entry[lane] = static_cast<std::int16_t>(own);
}

// Calls `body(pair, held expert or -1)` for the block's share of the pairs.
template <int kRouteThreads, class Body>
__device__ void for_each_pair(const Routes& routes, const Body& body) {
  constexpr int kLoads = kPairsPerBlock / kRouteThreads;  // on their way at once
  const int share = ceil_div(routes.pairs(), static_cast<int>(gridDim.x));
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
__device__ int count_pairs(const Routes& routes) {
  __shared__ int counts[kRouteThreads];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for_each_pair<kRouteThreads>(routes, [&](int /*pair*/, int expert) {
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  });
  __syncthreads();
  return counts[threadIdx.x];
}

// The thread's expert has `places` pairs, of which `earlier` come before the block's share.
template <int kRouteThreads>
__device__ void place_pairs(const Routes& routes, int places, int earlier) {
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
  for_each_pair<kRouteThreads>(routes, [&](int pair, int expert) {
    const int place = expert < 0 ? -1 : atomicAdd(&next_places[expert], 1);
    routes.places[pair] = place;
    if (place >= 0) routes.sources[place] = pair / routes.choices;
  });
}

enum Phase : int { kChoose = 1, kCount = 2, kPlace = 4 };

template <int kRouteThreads>
__global__ void __launch_bounds__(kRouteThreads,
                                  kRouteThreads == kUsualExperts ? kRouteBlocksPerSm : 1)
    route_kernel(const __grid_constant__ RouteTokens op, int phases) {
  release_next_kernel();
  const Routes& routes = op.routes;
  const int row = static_cast<int>(blockIdx.x * (kRouteThreads / 32) + threadIdx.x / 32);
  if ((phases & kChoose) != 0 && row < routes.rows) {
    choose_experts<kRouteThreads>(op, row);
    if (op.input.in.values.present()) quantise_row(op.input, row);
  } else {
    wait_for_previous_kernel();
  }
  const bool held = threadIdx.x < routes.held_experts;
  int places = (phases & kCount) != 0 ? count_pairs<kRouteThreads>(routes) : 0;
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
  if ((phases & kPlace) != 0) place_pairs<kRouteThreads>(routes, places, earlier);
}

}  // namespace
}  // namespace experts

void run_cuda(const RouteTokens& op, CudaStream& stream) {
  using namespace experts;
  validate(op);
  if (op.input.in.values.present()) require_half_type(op.input.in.values.dtype, RouteTokens::kName);
  const bool usual = op.rule.experts <= kUsualExperts;
  const int threads = usual ? kUsualExperts : kMaxExperts;
  const auto run_phases = [&](int blocks, int phases) {
    launch(usual ? route_kernel<kUsualExperts> : route_kernel<kMaxExperts>,
           {.blocks = dim3(blocks), .threads = threads, .pdl = true}, stream, op, phases);
  };
  const int blocks = ceil_div(op.routes.rows, threads / 32);
  if (blocks <= 1) return run_phases(blocks, kChoose | kCount | kPlace);
  run_phases(blocks, kChoose);
  const int shares = std::min(ceil_div(op.routes.pairs(), kPairsPerBlock), Routes::kMostShares);
  if (shares == 1) return run_phases(1, kCount | kPlace);
  run_phases(shares, kCount);
  run_phases(shares, kPlace);
}

}  // namespace tokenmill
