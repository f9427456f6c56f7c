// Bidirectional attention on Hopper. A task is 128 queries of one segment and head, and each
// resident block takes a run of tasks of about equal cost. One warp loads, and two warpgroups run
// the loop of flash.cuh.
//
// Tiles are counted back from the end of their range. So only a segment's first tile can be
// partial, and the copy engine gives it leading zeros: no other segment's NaN can get in.

#include <algorithm>
#include <numbers>

#include "kernels/attention/cuda/bidirectional_launch.h"
#include "kernels/attention/cuda/sm90/flash.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/sm90/head_map.h"

namespace tokenmill::attention {
namespace {

constexpr int kSegmentQueries = kPanelRows;
constexpr int kSegmentTasks = 2;  // that a block holds at a time

// For heads of up to `kHeadDim`. Narrow ones leave the tensor cores waiting for the softmax, so
// they take tiles of 64 keys, with which two blocks fit an SM.
template <int kHeadDim>
struct SegmentShape {
  static constexpr int kDim = kHeadDim;
  static constexpr int kPanels = ceil_div(kDim, 64);
  static constexpr int kBlocks = kPanels == 1 ? 2 : 1;  // on an SM
  static constexpr int kKeys = 128 / kBlocks;

  // Heads are stored in whole panels, of which only `kDim` columns are loaded, since the copy
  // engine is slow to write zeros. A product's further outputs are dropped.
  struct Ring : KvRing<kKeys, 128 * kPanels, 128 * kPanels, 4 / kPanels> {
    static constexpr int kKeyRowBytes = 2 * kDim;
    static constexpr int kValueDim = kDim < 64 ? 64 : kDim;
  };
};

// For a head's first panel, and for its second.
struct SegmentMaps {
  CUtensorMap queries[2];
  CUtensorMap keys[2];  // and values
};

// Queries and keys are counted within the segment, and a first one may be negative.
struct SegmentTask {
  int first_row;  // of the segment
  int tokens;
  int head;
  int first_query;
  int first_key;
  int tiles;  // of keys; 0 ends the block
};

template <class Shape>
struct SegmentShared {
  std::byte queries[kSegmentTasks][Shape::kPanels * kPanelBytes];  // then the outputs
  typename Shape::Ring ring;
  SegmentTask tasks[kSegmentTasks];
  Barrier task_full[kSegmentTasks];
  Barrier task_empty[kSegmentTasks];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One warp.
template <class Shape>
class SegmentProducer {
 public:
  __device__ SegmentProducer(const BidirectionalAttention& op, const SegmentMaps& maps,
                             SegmentShared<Shape>& shared)
      : op_(op), maps_(maps), shared_(shared) {}

  // With all tasks laid end to end by their cost, it takes those that start in the block's share.
  __device__ void run() {
    const std::int64_t total = for_each_span(0, 0, [](auto... /*span*/) {});
    const std::int64_t begin = total * blockIdx.x / gridDim.x;
    const std::int64_t end = total * (blockIdx.x + 1) / gridDim.x;
    const auto take = [&](int first_row, int tokens, std::int64_t start) {
      const std::int64_t cost = task_cost(tokens);
      const int tiles = query_tiles(tokens);
      auto index = static_cast<int>(start < begin ? ceil_div(begin - start, cost) : 0);
      for (; index < tiles * op_.heads && start + index * cost < end; ++index) {
        load_task(first_row, tokens, index / tiles,
                  tokens - (tiles - index % tiles) * kSegmentQueries);
      }
    };
    for_each_span(begin, end, take);
    if (lane() != 0) return;
    shared_.task_empty[tasks_.slot].wait(tasks_.parity ^ 1);
    shared_.tasks[tasks_.slot].tiles = 0;
    shared_.task_full[tasks_.slot].arrive();
  }

 private:
  using Ring = typename Shape::Ring;

  static __device__ int lane() { return threadIdx.x; }
  static __device__ int query_tiles(int tokens) { return ceil_div(tokens, kSegmentQueries); }
  static __device__ int key_tiles(int tokens) { return ceil_div(tokens, Shape::kKeys); }

  // In tiles of keys. Starting and ending take about as long as one.
  __device__ int task_cost(int tokens) const {
    const bool narrow = op_.window > 0 && op_.window < tokens;
    return 1 + key_tiles(narrow ? min(tokens, kSegmentQueries + 2 * (op_.window - 1)) : tokens);
  }

  // Lane 0 visits the spans whose costs reach into [begin, end). Returns the cost of all.
  template <class Visit>
  __device__ std::int64_t for_each_span(std::int64_t begin, std::int64_t end,
                                        const Visit& visit) const {
    std::int64_t total = 0;
    for (int first = 0; first < op_.batch.span_count; first += 32) {
      const bool real = first + lane() < op_.batch.span_count;
      const int tokens = real ? op_.batch.spans[first + lane()].tokens : 0;
      const int first_row = real ? op_.batch.spans[first + lane()].first_row : 0;
      const std::int64_t cost = std::int64_t{task_cost(tokens)} * query_tiles(tokens) * op_.heads;
      std::int64_t sum = cost;
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const std::int64_t before = __shfl_up_sync(kAllLanes, sum, step);
        if (lane() >= step) sum += before;
      }
      const std::int64_t start = total + sum - cost;
      total += __shfl_sync(kAllLanes, sum, 31);
      unsigned wanted = __ballot_sync(kAllLanes, cost > 0 && start < end && start + cost > begin);
      for (; wanted != 0; wanted &= wanted - 1) {
        const auto of_span = [&](auto value) {
          return __shfl_sync(kAllLanes, value, __ffs(wanted) - 1);
        };
        const int span_row = of_span(first_row);
        const int span_tokens = of_span(tokens);
        const std::int64_t span_start = of_span(start);
        if (lane() == 0) visit(span_row, span_tokens, span_start);
      }
    }
    return total;
  }

  __device__ void load_task(int first_row, int tokens, int head, int first_query) {
    const int end_key = op_.end_key(first_query + kSegmentQueries - 1, tokens);
    const int tiles = key_tiles(end_key - op_.first_key(first_query));
    const int first_key = end_key - tiles * Shape::kKeys;
    shared_.task_empty[tasks_.slot].wait(tasks_.parity ^ 1);
    shared_.tasks[tasks_.slot] = {first_row, tokens, head, first_query, first_key, tiles};
    load_tile<kSegmentQueries>(maps_.queries, shared_.queries[tasks_.slot], first_row, first_query,
                               head * op_.head_dim, shared_.task_full[tasks_.slot]);
    tasks_.advance(kSegmentTasks);

    // Keys stay a tile ahead of values, as the consumers read them.
    const int columns[2] = {op_.key_column(head), op_.value_column(head)};
    for (int tile = 0; tile <= tiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (tile - half < 0 || tile - half == tiles) continue;
        RingCursor& at = tiles_[half];
        shared_.ring.empty[half][at.slot].wait(at.parity ^ 1);
        load_tile<Shape::kKeys>(maps_.keys, shared_.ring.tile(half, at.slot), first_row,
                                first_key + (tile - half) * Shape::kKeys, columns[half],
                                shared_.ring.full[half][at.slot]);
        at.advance(Ring::kBuffers);
      }
    }
  }

  template <int kRows>
  __device__ void load_tile(const CUtensorMap (&maps)[2], std::byte* to, int first_row, int token,
                            int column, Barrier& landed) {
    const auto line =
        static_cast<int>(((first_row + max(token, 0)) * op_.qkv.stride + column) / kHeadLineValues);
    landed.arrive_expecting(kRows * Ring::kKeyRowBytes);
#pragma unroll
    for (int panel = 0; panel < Shape::kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to + panel * kRows * 128)),
          "l"(&maps[panel]), "r"(64 * panel), "r"(min(token, 0)), "r"(line), "r"(landed.address())
          : "memory");
    }
  }

  const BidirectionalAttention& op_;
  const SegmentMaps& maps_;
  SegmentShared<Shape>& shared_;
  RingCursor tasks_;
  RingCursor tiles_[2];  // keys, values
};

template <class T, class Shape>
class SegmentConsumer {
 public:
  __device__ SegmentConsumer(const BidirectionalAttention& op, SegmentShared<Shape>& shared,
                             int warpgroup)
      : op_(op), shared_(shared), warpgroup_(warpgroup), rows_(shared.ring, warpgroup) {}

  __device__ void run() {
    for (;; tasks_.advance(kSegmentTasks)) {
      shared_.task_full[tasks_.slot].wait(tasks_.parity);
      if (task().tiles == 0) return;
      if (task().first_query + 64 * (warpgroup_ + 1) > 0) {
        attend();
        write_outputs();
      } else {
        rows_.skip(task().tiles);
      }
      __syncwarp();
      Rows::release(shared_.task_empty[tasks_.slot]);
    }
  }

 private:
  using Rows = FlashRows<T, T, typename Shape::Ring, Shape::kBlocks == 1>;

  __device__ const SegmentTask& task() const { return shared_.tasks[tasks_.slot]; }
  __device__ std::byte* queries() const { return shared_.queries[tasks_.slot]; }

  __device__ void attend() {
    const float scale = op_.softmax_scale * std::numbers::log2e_v<float>;
    const int masked_tiles = op_.window > 0 ? task().tiles : task().first_key < 0 ? 1 : 0;
    rows_.clear();
    rows_.attend(queries(), task().tiles, {scale, scale}, [&](int tile) {
      if (tile < masked_tiles) mask(task().first_key + tile * Shape::kKeys);
    });
  }

  __device__ void mask(int tile_begin) {
    if (op_.window == 0) {  // both rows share their comparisons
      rows_.mask(0, -tile_begin, Shape::kKeys - 1);
      return rows_.mask(1, -tile_begin, Shape::kKeys - 1);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = max(task().first_query + Rows::row(half), 0);
      rows_.mask(half, op_.first_key(query) - tile_begin,
                 op_.end_key(query, task().tokens) - 1 - tile_begin);
    }
  }

  // Through the warp's own query rows, so that global stores are whole sectors.
  __device__ void write_outputs() {
    constexpr int kChunks = Shape::kDim / 8;
    const int lane = Rows::lane();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = __fdividef(1, quad_sum(rows_.softmax.total[half]));
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        reinterpret_cast<std::uint32_t*>(queries() + swizzled(Rows::row(half), i))[lane % 4] =
            pack<T>(rows_.outputs[i][2 * half] * factor, rows_.outputs[i][2 * half + 1] * factor);
      }
    }
    fence_async_proxy();  // before the next queries; here it has no global stores to wait for
    __syncwarp();
    const int first_query = task().first_query;
    T* out = op_.out.at<T>(task().first_row, task().head * op_.head_dim);
#pragma unroll
    for (int i = 0; i < kChunks / 2; ++i) {
      const int row = Rows::first_row() + (32 * i + lane) / kChunks;
      const int chunk = (32 * i + lane) % kChunks;
      const uint4 words = *reinterpret_cast<const uint4*>(queries() + swizzled(row, chunk));
      if (first_query + row < 0 || 8 * chunk >= op_.head_dim) continue;
      reinterpret_cast<uint4*>(out + (first_query + row) * op_.out.stride)[chunk] = words;
    }
  }

  const BidirectionalAttention& op_;
  SegmentShared<Shape>& shared_;
  int warpgroup_;
  RingCursor tasks_;
  Rows rows_;
};

#endif

template <class T, class Shape>
__global__ void __launch_bounds__(3 * kWarpgroup, Shape::kBlocks)
    segments_kernel(const __grid_constant__ BidirectionalAttention op,
                    const __grid_constant__ SegmentMaps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte segments_memory[];
  auto& shared = *reinterpret_cast<SegmentShared<Shape>*>(segments_memory);
  if (threadIdx.x == 0) {
    for (int panel = 0; panel < Shape::kPanels; ++panel) {
      linear::prefetch_map(maps.queries[panel]);
      linear::prefetch_map(maps.keys[panel]);
    }
    for (int slot = 0; slot < kSegmentTasks; ++slot) {
      shared.task_full[slot].init(1);
      shared.task_empty[slot].init(kConsumerWarps);
    }
    shared.ring.init(1, 1);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shape::kBlocks == 1 ? 72 : 32));
    if (threadIdx.x < 32) SegmentProducer<Shape>(op, maps, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shape::kBlocks == 1 ? 216 : 104));
    SegmentConsumer<T, Shape>(op, shared, warpgroup - 1).run();
  }
#endif
}

template <class T, class Shape>
void launch_segments_as(const BidirectionalAttention& op, CudaStream& stream) {
  const int most_tasks = (op.batch.rows / kSegmentQueries + op.batch.span_count) * op.heads;
  SegmentMaps maps{};
  for (int panel = 0; panel < Shape::kPanels; ++panel) {
    const int cols = std::min(Shape::kDim - 64 * panel, 64);
    maps.queries[panel] = head_map(op.qkv, op.head_dim, kSegmentQueries, cols);
    maps.keys[panel] = head_map(op.qkv, op.head_dim, Shape::kKeys, cols);
  }
  launch(segments_kernel<T, Shape>,
         {.blocks = dim3(std::min(most_tasks, Shape::kBlocks * stream.gpu().sms)),
          .threads = 3 * kWarpgroup,
          .shared = sizeof(SegmentShared<Shape>),
          .pdl = true},
         stream, op, maps);
}

}  // namespace

void launch_segments(const BidirectionalAttention& op, CudaStream& stream) {
  with_half_type(op.qkv.dtype, BidirectionalAttention::kName, [&]<class T>(T) {
    if (op.head_dim <= 32) return launch_segments_as<T, SegmentShape<32>>(op, stream);
    if (op.head_dim <= 64) return launch_segments_as<T, SegmentShape<64>>(op, stream);
    if (op.head_dim <= 80) return launch_segments_as<T, SegmentShape<80>>(op, stream);
    launch_segments_as<T, SegmentShape<kMaxBidirectionalHeadDim>>(op, stream);
  });
}

}  // namespace tokenmill::attention
