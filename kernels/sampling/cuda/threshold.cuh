#pragma once

#include "kernels/common/cuda/warp.cuh"
#include "kernels/sampling/cuda/row.cuh"

// The thresholds of top-k and top-p, found without a sort.
namespace tokenmill::sampling {

// A logit that at least `k <= kGroups` tokens reach and, as a rule, few more: the k-th largest of
// the maxima of groups of four threads.
__device__ inline float bound_on_kth(float thread_largest, int k, Shared& shared) {
  const float mine = lane_max<4>(thread_largest);
  const int group = static_cast<int>(threadIdx.x) / 4;
  if (threadIdx.x % 4 == 0) shared.group_largest[group] = mine;
  __syncthreads();
  int ahead = 0;
  for (int other = static_cast<int>(threadIdx.x) % 4; other < kGroups; other += 4) {
    const float theirs = shared.group_largest[other];
    ahead += theirs > mine || (theirs == mine && other < group) ? 1 : 0;
  }
  if (lane_sum<4>(ahead) == k - 1 && threadIdx.x % 4 == 0) shared.found_logit = mine;
  __syncthreads();
  return shared.found_logit;
}

// Integer weights by bin, the likeliest bin first. A thread owns four bins.
class Histogram {
 public:
  __device__ explicit Histogram(Shared& shared) : shared_(shared) {
    reinterpret_cast<uint4*>(shared.bin_low)[threadIdx.x] = {};
    reinterpret_cast<uint4*>(shared.bin_high)[threadIdx.x] = {};
    __syncthreads();
  }

  __device__ void add(int bin, std::uint32_t weight) {
    if (atomicAdd(&shared_.bin_low[bin], weight) + weight < weight) {
      atomicAdd(&shared_.bin_high[bin], 1U);
    }
  }

  // Ends the adding, and gives the total.
  __device__ Pick close() {
    __syncthreads();
    const int lane = static_cast<int>(threadIdx.x) % 32;
    const Pick mine = weight(0) + weight(1) + weight(2) + weight(3);
    Pick running = mine;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const Pick earlier = __shfl_up_sync(kAllLanes, running, step);
      if (lane >= step) running += earlier;
    }
    if (lane == 31) shared_.per_warp[threadIdx.x / 32] = running;
    __syncthreads();
    const Pick of_warp = shared_.per_warp[lane];
    before_ = running - mine + lane_sum(lane < threadIdx.x / 32 ? of_warp : 0);
    __syncthreads();
    return lane_sum(of_warp);
  }

  // The bin in which the running sum reaches `needed`, in [1, total]. Takes from `needed` what the
  // bins before it hold.
  __device__ int find(Pick& needed) {
    Pick before = before_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pick after = before + weight(i);
      if (before < needed && needed <= after) {
        shared_.found_bin = 4 * static_cast<int>(threadIdx.x) + i;
        shared_.found_weight = needed - before;
      }
      before = after;
    }
    __syncthreads();
    needed = shared_.found_weight;
    return shared_.found_bin;
  }

 private:
  static_assert(kBins == 4 * kThreads);

  __device__ Pick weight(int i) const {
    const unsigned bin = 4 * threadIdx.x + i;
    return Pick{shared_.bin_high[bin]} << 32 | shared_.bin_low[bin];
  }

  Shared& shared_;
  Pick before_ = 0;
};

// The new floor under top-k if `k` is positive, and otherwise under top-p.
//
// One pass spreads the weights over bins of equal width, which suits logits far better than their
// leading bits do. A second moves the bin that holds the threshold to shared memory, where a radix
// select ends the search.
__device__ inline float find_floor(const Field& field, const Distribution& distribution, int k,
                                   float top_p, Shared& shared) {
  const float least = k > 0 ? distribution.floor : distribution.least_with_mass();
  const float bins_per_logit =
      fminf(k > 0 ? kBins / 48.0F : kBins / 24.0F * distribution.inverse_temperature, FLT_MAX);
  const auto weight_of = [&](float logit) { return k > 0 ? 1U : distribution.mass(logit); };
  const auto bin_of = [&](float logit) {
    return static_cast<int>(fminf((distribution.largest - logit) * bins_per_logit, kBins - 1));
  };

  Histogram coarse(shared);
  if (threadIdx.x == 0) shared.count = 0;
  field.each(shared, [&](float logit, int /*token*/) {
    if (logit >= least) coarse.add(bin_of(logit), weight_of(logit));
  });
  const Pick total = coarse.close();
  if (k > 0 && total <= k) return distribution.floor;
  Pick needed = k > 0 ? k : nucleus_mass(total, top_p);
  const int bin = coarse.find(needed);

  float highest = kBanned;
  float lowest = FLT_MAX;
  field.each(shared, [&](float logit, int /*token*/) {
    if (bin_of(logit) != bin || logit < least) return;
    highest = fmaxf(highest, logit);
    lowest = fminf(lowest, logit);
    const int place = atomicAdd(&shared.count, 1);
    if (place < kMaxBoundary) shared.boundary[place] = logit;
  });
  std::uint32_t high = over_block(key_of(highest), Larger{}, shared);
  std::uint32_t low = ~over_block(~key_of(lowest), Larger{}, shared);
  const int count = shared.count;

  while (low < high) {
    const int shift = max(32 - __clz(static_cast<int>(high - low)) - 12, 0);
    static_assert(kBins == 1 << 12);
    Histogram fine(shared);
    const auto add = [&](float logit, int /*token*/) {
      const std::uint32_t key = key_of(logit);
      if (key >= low && key <= high) fine.add((high - key) >> shift, weight_of(logit));
    };
    if (count <= kMaxBoundary) {
#pragma unroll 1
      for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads) {
        add(shared.boundary[i], 0);
      }
    } else {
      field.each<2>(shared, add);
    }
    fine.close();
    high -= static_cast<std::uint32_t>(fine.find(needed)) << shift;
    low = high - min(high - low, (1U << shift) - 1);
  }
  __syncthreads();  // `count` has been read
  return from_ordered(high);
}

}  // namespace tokenmill::sampling
