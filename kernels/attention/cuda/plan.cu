#include "kernels/attention/cuda/plan.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "kernels/attention/cuda/sm90/raw_heads.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill {
namespace attention {
namespace {

constexpr int kPlanThreads = 512;
constexpr std::int64_t kL2Share = 16 << 20;

struct WorkCount {
  std::int64_t tiles;
  int items;
  int prefill_items;

  __device__ WorkCount operator+(const WorkCount& other) const {
    return {tiles + other.tiles, items + other.items, prefill_items + other.prefill_items};
  }
};

// Starting and ending a task or a unit takes about as long as this many of its tiles.
constexpr int kSetUpTiles = 2;

// A step's work, in an SM's time for one of the prefill kernel's tiles. The factors are an H100's.
struct Efforts {
  __device__ Efforts(float prefill_tiles, float streamed_tiles, DType cache)
      : prompts(prefill_tiles),
        split_kv(streamed_tiles * (cache == DType::kFp8 ? 0.25F : 0.33F)),
        split_kv_on_all(streamed_tiles * (cache == DType::kFp8 ? 0.37F : 0.86F)) {}

  static constexpr float kPromptsWhenShared = 1.3F;  // their loads queue behind the other kernel's

  float prompts;
  float split_kv;
  float split_kv_on_all;  // where memory is the limit
};

// The SMs for the prefill kernel. If that is all of them, the kernels run in turn. Every thread of
// the block calls it, and tries one number.
__device__ int choose_prefill_sms(const Efforts& efforts, int tasks, int sms) {
  __shared__ unsigned long long best;  // a time, and below it the SMs left for split_kv
  if (tasks == 0) return 0;
  const auto prompts_on = [&](int share) {
    return efforts.prompts / static_cast<float>(tasks) * static_cast<float>(ceil_div(tasks, share));
  };
  const auto ranked = [&](float time, int share) {
    return std::uint64_t{__float_as_uint(time)} << 32 | static_cast<unsigned>(sms - share);
  };
  if (threadIdx.x == 0) {
    best = ranked(prompts_on(sms) + efforts.split_kv_on_all / static_cast<float>(sms), sms);
  }
  __syncthreads();
  if (const int share = static_cast<int>(threadIdx.x) + 1; share <= tasks && share < sms) {
    const float time = fmaxf(Efforts::kPromptsWhenShared * prompts_on(share),
                             efforts.split_kv / static_cast<float>(sms - share));
    atomicMin(&best, ranked(time, share));
  }
  __syncthreads();
  return sms - static_cast<int>(best & 0xffffffffU);
}

// One block. It does not release the next kernel early, and publishes its writes before it ends, so
// the attention kernels may read the plan and the page tables before they wait.
__global__ void __launch_bounds__(kPlanThreads)
    plan_kernel(Plan plan, Batch batch, AttentionShape shape, Group group, KvCache cache) {
  __shared__ int least_quota;  // no tile is longer, so every block of a split unit has a part
  // Integers, so that their terms may come in any order.
  __shared__ unsigned long long prefill_tiles;
  __shared__ unsigned long long cached_tiles;  // that the split-KV kernel reads, for one KV head
  if (threadIdx.x == 0) {
    least_quota = 1;
    prefill_tiles = 0;
    cached_tiles = 0;
  }
  if (plan.ends != nullptr) {
    for (int row = threadIdx.x; row < batch.rows; row += kPlanThreads) {
      if (batch.row_spans[row] < 0) continue;
      const BatchSpan& span = batch.spans[batch.row_spans[row]];
      plan.ends[row] = bidirectional_end(batch, span, row - span.first_row);
    }
    __syncthreads();
  }
  const int tasks_per_item = shape.kv_heads * value_parts(shape.head_dim);
  WorkCount total{};
  for (int base = 0; base < batch.span_count; base += kPlanThreads) {
    const int index = base + threadIdx.x;
    RowRange all{};
    int table = 0;
    if (index < batch.span_count) {
      const BatchSpan& span = batch.spans[index];
      all = {span.first_row, span.start, 0, span.tokens * group.size};
      table = span.table[cache.state.kind];
    }
    const auto item_rows = [&](int item) {
      return RowRange{all.batch_row, all.start, item * plan.item_rows,
                      min(plan.item_rows, all.count - item * plan.item_rows)};
    };
    const auto tiles_of = [&](const RowRange& rows) {
      return ((plan.end(rows, group) - 1) >> kTileShift) -
             (rows.begin(group, shape.visibility) >> kTileShift) + 1;
    };
    const auto length_of = [&](int item) {
      return std::int64_t{unit_length(item_rows(item), tiles_of(item_rows(item)))} * shape.kv_heads;
    };

    // Few rows over a long history would leave most of the GPU idle unless they are split.
    const int prefill_items = ceil_div(all.count, kPrefillRows);
    const int history = all.start - shape.visibility.begin(all.start);
    const bool is_prefill =
        plan.prefill_blocks > 0 && all.count > kItemRows &&
        (history < 512 || 3 * prefill_items * tasks_per_item > plan.prefill_blocks);
    WorkCount own{0, is_prefill ? 0 : ceil_div(all.count, plan.item_rows),
                  is_prefill ? prefill_items : 0};
    for (int item = 0; item < own.items; ++item) own.tiles += length_of(item);

    WorkCount at = scan_block<kPlanThreads>(own, total);
    if (const int tiles = own.items > 0 ? tiles_of(item_rows(own.items - 1)) : 0; tiles > 0) {
      // One block merges all parts of a unit, so past the square root more parts only cost time.
      const int root = tiles > plan.whole_tiles ? static_cast<int>(sqrtf(tiles)) : 0;
      atomicMax(&least_quota, max(min(2, plan.whole_tiles), root / 2)
                                  << row_shift_of(item_rows(0)));
      atomicAdd(&cached_tiles, std::int64_t{tiles} * own.items);
    }
    for (int item = 0; item < own.items; ++item) {
      plan.items[at.items + item] = {item_rows(item), at.tiles, table, own.items == 1};
      at.tiles += length_of(item);
    }
    if (is_prefill) {
      const std::int64_t head_bytes =
          std::int64_t{4} * shape.head_dim * (history + all.count / group.size);
      int heads = shape.kv_heads;
      while (heads % 2 == 0 && heads * head_bytes > kL2Share) heads /= 2;
      for (int item = 0; item < prefill_items; ++item) {
        plan.prefill_items[at.prefill_items + item] = {all, table, at.prefill_items, heads};
      }
      const int middle = all.start + group.token(all.count / 2);
      const std::int64_t mean_tiles =
          (middle - shape.visibility.begin(middle)) / kPrefillRows + 1 + kSetUpTiles;
      atomicAdd(&prefill_tiles, mean_tiles * prefill_items * tasks_per_item);
    }
  }
  __syncthreads();
  const int prefill_tasks = total.prefill_items * tasks_per_item;
  const std::int64_t streamed_tiles = total.tiles + total.items * shape.kv_heads * kSetUpTiles;
  const int prefill_sms = choose_prefill_sms(
      {static_cast<float>(prefill_tiles), static_cast<float>(streamed_tiles), cache.dtype},
      prefill_tasks, plan.prefill_blocks);
  const int blocks = plan.blocks - (prefill_sms < plan.prefill_blocks ? 2 * prefill_sms : 0);

  const std::int64_t quota = max(ceil_div(total.tiles, blocks), std::int64_t{least_quota});
  for (int block = threadIdx.x; block < plan.blocks; block += kPlanThreads) {
    int low = block * quota < total.tiles ? 0 : -1;
    for (int high = total.items; low >= 0 && high - low > 1;) {
      const int middle = (low + high) / 2;
      (plan.items[middle].first_tile <= block * quota ? low : high) = middle;
    }
    plan.first_items[block] = low;
    plan.arrivals[block] = 0;
  }
  if (threadIdx.x == 0) {
    plan.items[total.items] = {.first_tile = std::numeric_limits<std::int64_t>::max()};
    const std::int64_t tile_bytes = 4 * kTileTokens * shape.head_dim * shape.kv_heads;
    *plan.header = {quota, static_cast<std::int64_t>(cached_tiles) * tile_bytes <= kL2Share,
                    prefill_tasks, min(prefill_sms, prefill_tasks), 0};
  }
  __threadfence();
}

bool suits_prefill(const Batch& batch, int head_dim, DType cache) {
  if (batch.page_shift < 4 || head_dim < 64 || head_dim % 16 != 0) return false;
  // Widening leaves no shared memory for heads of 512, and no registers to pad others to 256.
  if (cache == DType::kFp8) return head_dim <= 128 || head_dim == 256;
  return batch.pool_bytes / line_bytes(2 * head_dim) <= std::numeric_limits<int>::max();
}

}  // namespace

Group group_of(const AttentionShape& shape) {
  const int size = shape.heads / shape.kv_heads;
  return {size, static_cast<std::uint32_t>(ceil_div(std::int64_t{1} << 31, size))};
}

Plan lay_out_plan(const PlanAttention& op, const CudaStream& stream) {
  const Batch& batch = op.batch;
  const AttentionShape& shape = op.shape;
  const DeviceProfile& gpu = stream.gpu();
  const int group = shape.heads / shape.kv_heads;
  const std::int64_t widest = std::int64_t{batch.max_span_tokens} * group;
  require(widest * group < std::int64_t{1} << 31,
          "attention: {} tokens of one sequence are too many for one step; lower max_num_tokens",
          batch.max_span_tokens);
  Plan plan;
  plan.blocks = 2 * gpu.sms;
  if (shape.head_dim > kMaxPlainHeadDim) plan.item_rows = 16;
  if (shape.head_dim > 128) plan.whole_tiles = 1;  // such tiles take as long as a merge
  plan.partial_rows = static_cast<int>(std::min<std::int64_t>(widest, plan.item_rows));
  if (stream.deterministic()) {
    plan.item_rows = 16;
    plan.whole_tiles = std::numeric_limits<int>::max();
  } else if (gpu.wgmma && widest > kItemRows &&
             suits_prefill(batch, shape.head_dim, op.cache.dtype)) {
    plan.prefill_blocks = gpu.sms;
  }
  const auto take = [&]<class T>(T*& array, std::int64_t count) {
    if (op.workspace != nullptr) {
      array = reinterpret_cast<T*>(static_cast<std::byte*>(op.workspace) + plan.bytes);
    }
    plan.bytes += round_up(count * std::int64_t{sizeof(T)}, 256);
  };
  const std::int64_t rows = std::int64_t{batch.rows} * group;
  take(plan.header, 1);
  take(plan.first_items, plan.blocks);
  take(plan.arrivals, plan.blocks);
  take(plan.items, rows / plan.item_rows + batch.span_count + 1);
  take(plan.prefill_items, rows / kPrefillRows + batch.span_count);
  take(plan.ends, batch.rows);
  if (!op.bidirectional_images || batch.segment_rows == nullptr) plan.ends = nullptr;
  take(plan.partials, std::int64_t{2} * plan.blocks * plan.partial_rows * (shape.head_dim + 4));
  return plan;
}

}  // namespace attention

std::int64_t cuda_attention_workspace_bytes(const Batch& batch, const AttentionShape& shape,
                                            CudaStream& stream) {
  return attention::lay_out_plan({batch, shape}, stream).bytes;
}

void run_cuda(const PlanAttention& op, CudaStream& stream) {
  check_kv_cache(PlanAttention::kName, op.shape, op.cache, op.cache.dtype);
  if (attention::suits_short_kv(op.batch, op.shape, stream)) return;
  launch(attention::plan_kernel, {.blocks = 1, .threads = attention::kPlanThreads}, stream,
         attention::lay_out_plan(op, stream), op.batch, op.shape, attention::group_of(op.shape),
         op.cache);
}

namespace {

attention::Problem checked_problem(const PagedAttention& op, CudaStream& stream) {
  check_attention(op);
  require_half_type(op.queries.dtype, PagedAttention::kName);
  require(op.batch.page_shift >= 2, "attention: a page must hold at least 4 tokens, not {}",
          op.batch.page_tokens());
  for (const Matrix& matrix : {op.queries, op.out.values})
    require_aligned_rows(matrix, PagedAttention::kName);
  const bool fp8 = op.cache.dtype == DType::kFp8;
  const float scale = op.softmax_scale * (fp8 ? op.cache.key_scale : 1);
  const float cap = op.scores.softcap;
  return {.plan = attention::lay_out_plan(op.plan(), stream),
          .shape = op.shape,
          .group = attention::group_of(op.shape),
          .page_shift = op.batch.page_shift,
          .page_tables = op.batch.page_tables,
          .layer = op.batch.pool + op.cache.state.offset,
          .queries = op.queries,
          .out = op.out,
          .score_scale = (cap > 0 ? cap : scale) * std::numbers::log2e_v<float>,
          .value_scale = fp8 ? op.cache.value_scale : 1,
          .rules = op.scores,
          .cap_scale = cap > 0 ? scale / cap : 0,
          .slope_scale = 1 / scale};
}

}  // namespace

void run_cuda(const RopeAndAttention& op, CudaStream& stream) {
  require(fuses_into_attention_cuda(op.rope, stream),
          "attention: no kernel for this shape has RoPE built in");
  attention::launch_short_kv(checked_problem(op.attention, stream), op, stream);
}

void run_cuda(const PagedAttention& op, CudaStream& stream) {
  const attention::Problem problem = checked_problem(op, stream);
  if (attention::suits_short_kv(op.batch, op.shape, stream))
    return attention::launch_short_kv(problem, op, stream);
  if (problem.plan.prefill_blocks > 0) attention::launch_prompts(problem, op, stream);
  attention::launch_split_kv(problem, op, stream);
}

}  // namespace tokenmill
