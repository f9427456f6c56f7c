#include "kernels/mla/cuda/plan.h"

#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill {
namespace latent {
namespace {

constexpr int kPlanThreads = 512;

__device__ void plan_query_tiles(const Batch& batch, const Plan& plan) {
  int contexts = 0;
  int tiles = 0;
  for (int base = 0; base < batch.span_count; base += kPlanThreads) {
    const int index = base + threadIdx.x;
    const BatchSpan span = index < batch.span_count ? batch.spans[index] : BatchSpan{};
    const int room = WideSpans::context_of(span.start, span.tokens);
    const int count = room > 0 ? ceil_div(span.tokens, kQueryTileRows) : 0;
    const int context = scan_block<kPlanThreads>(room, contexts);
    const int first = scan_block<kPlanThreads>(count, tiles);
    for (int i = 0; i < count; ++i) {
      const int row = i * kQueryTileRows;
      plan.tiles[first + i] = {span.first_row + row, min(kQueryTileRows, span.tokens - row),
                               span.start + row, context};
    }
  }
  if (threadIdx.x == 0) {
    plan.header->query_tiles = tiles;
    plan.header->next_item = 0;
  }
}

__device__ void plan_shares(const PlanMla& op, const Plan& plan, int shares) {
  __shared__ int least_quota;
  const Batch& batch = op.batch;
  if (threadIdx.x == 0) least_quota = 1;
  int total = 0;
  for (int base = 0; base < batch.rows; base += kPlanThreads) {
    const int row = base + threadIdx.x;
    const int cache_index = row < batch.rows ? batch.cache_index[row] : -1;
    int tiles = 0;
    if (cache_index >= 0 &&
        !(op.expands && batch.spans[batch.row_spans[row]].tokens >= WideSpans::kLeastTokens)) {
      tiles =
          ceil_div(Visibility::end(cache_index) - op.shape.visibility.begin(cache_index), kLines);
    }
    const int begin = scan_block<kPlanThreads>(tiles > 0 ? kSetUpTiles + tiles : 0, total);
    if (row < batch.rows) plan.row_begins[row] = begin;
    // Merging many parts takes longer than a second tile does.
    if (tiles > 24) atomicMax(&least_quota, max(2, ceil_div(tiles, kMostParts - 1)));
  }
  if (threadIdx.x == 0) plan.row_begins[batch.rows] = total;
  __syncthreads();
  const int quota = max(ceil_div(total, shares), least_quota);
  if (threadIdx.x == 0) plan.header->quota = quota;
  for (int share = threadIdx.x; share < shares; share += kPlanThreads) {
    int low = 0;  // the last row that begins no later than the share
    for (int high = batch.rows + 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      (plan.row_begins[middle] <= share * quota ? low : high) = middle;
    }
    plan.header->first_rows[share] = low;
  }
}

// One block. It does not release the next kernel early, and publishes its writes before it ends, so
// later kernels may read the plan, the batch and older lines of the cache before they wait.
__global__ void __launch_bounds__(kPlanThreads)
    plan_mla_kernel(const __grid_constant__ PlanMla op, Plan plan, int shares) {
  if (op.expands) plan_query_tiles(op.batch, plan);
  plan_shares(op, plan, shares);
  __threadfence();
}

}  // namespace
}  // namespace latent

std::int64_t cuda_mla_plan_bytes(int rows) {
  using latent::Plan;
  return Plan::kHeaderBytes + std::int64_t{sizeof(latent::QueryTile)} * Plan::most_tiles(rows) +
         std::int64_t{sizeof(int)} * (rows + 1);
}

void run_cuda(const PlanMla& op, CudaStream& stream) {
  launch(latent::plan_mla_kernel, {.blocks = 1, .threads = latent::kPlanThreads}, stream, op,
         latent::Plan(op.plan, op.batch.rows), latent::share_count(op.shape, stream.gpu()));
}

}  // namespace tokenmill
