#pragma once

// The prefill kernel's shared memory, and the warpgroup that fills it.

#include <cuda.h>

#include "kernels/attention/cuda/plan.h"
#include "kernels/attention/cuda/sm90/flash.cuh"
#include "kernels/common/cuda/launch.cuh"

namespace tokenmill::attention {

static_assert(kPrefillRows == kPanelRows);

// Named barriers. Those of the consumers come in pairs, one for each warpgroup.
constexpr int kProducerBarrier = 1;
constexpr int kQueryBarrier = kTurnBarrier + 2;

// Up to 128 rows at one KV head. Its tiles start at `begin`, which is a multiple of the box.
struct PrefillTask {
  RowRange rows;  // none: the block's work is over
  int kv_head;
  int table;
  int begin;
  int end;
  int tiles;
  int first_value;  // of the head's
};

// `kGeneral` takes `ScoreRules`, and heads that it must pad with zeros.
enum class PrefillExtra : std::uint8_t { kNone, kFp8Scores, kGeneral };

// An FP8 cache is widened on its way to shared memory, but for its keys under `kFp8Scores`.
template <class Element, int kHeadDim, PrefillExtra kExtra = PrefillExtra::kNone>
struct PrefillShape {
  static constexpr bool kFp8Scores = kExtra == PrefillExtra::kFp8Scores;
  static constexpr bool kGeneral = kExtra == PrefillExtra::kGeneral;
  using Stored = Element;
  using Value = MathType<Stored>;
  using Key = std::conditional_t<kFp8Scores, Stored, Value>;
  static constexpr int kDim = kHeadDim;
  static constexpr int kValueDim = kDim / value_parts(kDim);       // of a task
  static constexpr int kTokens = kDim > 128 ? 16384 / kDim : 128;  // of a tile
  static constexpr int kTasks = kDim > 128 ? 1 : 2;  // whose queries shared memory holds
  static constexpr int kBuffers = kDim == 64 ? 4 : 2;
  static constexpr bool kWidensValues = sizeof(Stored) == 1;
  static constexpr bool kWidensKeys = kWidensValues && !kFp8Scores;
  static constexpr int kCodes = kTokens * kDim / 16 / kWarpgroup;  // a thread's chunks of a tile
  // Where the first warp alone loads KV, the others fetch the next task's queries meanwhile.
  static constexpr int kFirstQueryThread = kWidensValues ? 0 : 32;
  static constexpr int kQueryThreads = kWarpgroup - kFirstQueryThread;
  static constexpr int kProducerRegisters = kWidensValues || kDim > 128 ? 72 : 56;
  static constexpr int kConsumerRegisters = (3 * 168 - kProducerRegisters) / 2;
  using Ring = KvRing<kTokens, kDim * sizeof(Key), kValueDim * sizeof(Value), kBuffers>;

  static TM_PORTABLE int head_dim(const Problem& problem) {
    constexpr bool kPads = kGeneral && kDim <= (kWidensValues ? 128 : 256);
    return kPads ? problem.shape.head_dim : kDim;
  }
  // The tokens that one tensor copy brings.
  static TM_PORTABLE int box_shift(int page_shift) {
    constexpr int kMost = kTokens < 64 ? 5 : 6;
    return page_shift < kMost ? page_shift : kMost;
  }
};

template <class Shape>
struct PrefillShared {
  std::byte queries[Shape::kTasks][Shape::kDim / 64 * kPanelBytes];  // and then their outputs
  typename Shape::Ring ring;
  // FP8 waits here to be widened. If keys do, this is keys and values, and each thread reads only
  // what it copied. Otherwise it is a ring of two tiles of values, as the copy engine brings them.
  alignas(1024) uint4
      codes[2][Shape::kWidensValues ? Shape::kCodes : 1][Shape::kWidensValues ? kWarpgroup : 1];
  Barrier codes_full[2];
  PrefillTask tasks[2];
  Barrier task_full[2];  // with its queries
  Barrier task_empty[2];
  unsigned claimed[2];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Shape>
class PrefillProducer {
 public:
  using Shared = PrefillShared<Shape>;

  __device__ PrefillProducer(const Problem& problem, const CUtensorMap& pool, Shared& shared)
      : problem_(problem), pool_(pool), shared_(shared) {}

  __device__ void run() {
    const unsigned task_count = problem_.plan.header->prefill_tasks;
    PrefillTask task = task_at(blockIdx.x);
    wait_for_previous_kernel();
    RingCursor tasks;
    for (int turn = 0;; turn ^= 1) {
      if constexpr (Shape::kWidensKeys) {
        fetch_codes(task, 0, 0);
        fetch_codes(task, 1, task.tiles);
      }
      announce(task, tasks);
      // Keys run one tile ahead of values, as the consumers use them.
      const int tiles = task.tiles;
      unsigned claim = 0;
      const auto share_claim = [&] {
        if (threadIdx.x == 0) shared_.claimed[turn] = problem_.plan.header->prefill_sms + claim;
        meet(kProducerBarrier, kWarpgroup);
      };
      for (int tile = 0; tile <= tiles && (kFp8 || threadIdx.x < 32); ++tile) {
        if (tile < tiles) load<0>(task, tile);
        // Late, so that work goes to the block that will be free first.
        if (tile == tiles - 1 && threadIdx.x == 0) {
          claim = atomicInc(&problem_.plan.header->next_prefill_task, task_count - 1);
        }
        if constexpr (Shape::kWidensKeys) fetch_codes(task, 0, tile + 1);
        if (tile > 0) load<1>(task, tile - 1);
        if constexpr (Shape::kWidensKeys) fetch_codes(task, 1, tile);
        if (!loads_queries() && tile == tiles - 1) share_claim();
      }
      if (loads_queries()) share_claim();
      const unsigned next = shared_.claimed[turn];
      tasks.advance(Shape::kTasks);
      if (next >= task_count) break;
      task = task_at(next);
    }
    announce({}, tasks);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kDim = Shape::kDim;
  static constexpr int kTokens = Shape::kTokens;
  static constexpr int kCodes = Shape::kCodes;
  static constexpr bool kFp8 = Shape::kWidensValues;
  static constexpr int kTilePanelBytes = Shape::Ring::kTilePanelBytes;
  // Of a row of keys or of values, as the copy engine brings it.
  template <int kHalf>
  static constexpr int kCopiedBytes = (kHalf == 0 ? kDim : Shape::kValueDim) *
                                      sizeof(typename Shape::Stored);

  static __device__ bool loads_queries() {
    return static_cast<int>(threadIdx.x) >= Shape::kFirstQueryThread;
  }
  __device__ int row_bytes() const {
    return Shape::head_dim(problem_) * sizeof(typename Shape::Stored);
  }

  // Within a span: a few heads at a time, and for those the longest rows first.
  __device__ PrefillTask task_at(int number) const {
    const int index = number / value_parts(kDim);
    const int kv_heads = problem_.shape.kv_heads;
    const PrefillWorkItem item = problem_.plan.prefill_items[index / kv_heads];
    const int items = ceil_div(item.rows.count, kPrefillRows);
    const int local = index - item.first_item * kv_heads;
    const int rank = local / item.heads_together;
    const int first = (items - 1 - rank % items) * kPrefillRows;
    const RowRange rows{item.rows.batch_row, item.rows.start, first,
                        min(kPrefillRows, item.rows.count - first)};
    const int begin = rows.begin(problem_.group, problem_.shape.visibility) &
                      -(1 << Shape::box_shift(problem_.page_shift));
    const int end = problem_.plan.end(rows, problem_.group);
    return {rows,
            rank / items * item.heads_together + local % item.heads_together,
            item.table,
            begin,
            end,
            ceil_div(end - begin, kTokens),
            number % value_parts(kDim) * Shape::kValueDim};
  }

  __device__ void announce(const PrefillTask& task, const RingCursor& tasks) {
    if (!loads_queries()) return;
    shared_.task_empty[tasks.slot].wait(tasks.parity ^ 1);
    int thread = threadIdx.x - Shape::kFirstQueryThread;
    asm volatile("" : "+r"(thread));  // no registers are free to keep what follows from it
#pragma unroll 1
    for (int row = thread / 4; row < kPrefillRows && task.rows.count > 0;
         row += Shape::kQueryThreads / 4) {
      const int real_row = min(row, task.rows.count - 1);
      const auto* from = static_cast<const std::uint16_t*>(problem_.queries.data) +
                         problem_.element(problem_.queries, task.rows, real_row, task.kv_head);
#pragma unroll
      for (int first = 0; first < kDim / 8; first += 4) {
        const int chunk = first + thread % 4;
        const bool padding = 8 * chunk >= Shape::head_dim(problem_);
        copy_16(shared_address(shared_.queries[tasks.slot]) + swizzled(row, chunk),
                from + (padding ? 0 : 8 * chunk), row == real_row && !padding);
      }
    }
    shared_.task_full[tasks.slot].arrive_after_copies();
    if (thread == 0) {
      shared_.tasks[tasks.slot] = task;
      shared_.task_full[tasks.slot].arrive();
    }
  }

  // `kHalf` is 0 for keys and 1 for values. Values past the task's end arrive as zeros.
  template <int kHalf>
  __device__ void load(const PrefillTask& task, int tile) {
    RingCursor& ring = rings_[kHalf];
    uint4 codes[kCodes];
    if constexpr (Shape::kWidensKeys) {
      wait_for_copies<1>();
#pragma unroll
      for (int i = 0; i < kCodes; ++i) codes[i] = shared_.codes[kHalf][i][threadIdx.x];
      widen(codes, kHalf, ring);
    } else if constexpr (kFp8 && kHalf == 1) {
      read_value_codes(codes);
      widen(codes, kHalf, ring);
    } else if (threadIdx.x < 32) {
      const TileBox box = find_box<kHalf>(task, tile);
      if constexpr (kFp8) {
        copy_boxes<1>(find_box<1>(task, tile), shared_.codes[copied_codes_],
                      shared_.codes_full[copied_codes_]);
        copied_codes_ ^= 1;
      }
      shared_.ring.empty[kHalf][ring.slot].wait(ring.parity ^ 1);
      copy_boxes<kHalf>(box, shared_.ring.tile(kHalf, ring.slot),
                        shared_.ring.full[kHalf][ring.slot]);
    }
    ring.advance(Shape::kBuffers);
  }

  // A lane of the first warp has one panel of one box of a tile.
  struct TileBox {
    int token;
    int cut;
    int line;
    int first_column;
  };

  // Starting a box part of the way through the map's rows cuts it off at their bound, with zeros
  // after it (see `sliding_map`). Only values need that: stale keys give scores that the mask
  // replaces.
  template <int kHalf>
  __device__ TileBox find_box(const PrefillTask& task, int tile) const {
    const int shift = Shape::box_shift(problem_.page_shift);
    const int token = threadIdx.x / ceil_div(kCopiedBytes<kHalf>, 128) << shift;
    const int cache_index = task.begin + tile * kTokens + token;
    if (token >= kTokens || cache_index >= task.end) return {token, 1 << shift, 0, 0};
    const int part = kHalf * problem_.shape.kv_heads + task.kv_head;
    const std::uint64_t offset = problem_.kv_offset(task.table, part, cache_index, row_bytes());
    const int cut = kHalf == 0 ? 0 : max(cache_index + (1 << shift) - task.end, 0);
    const int line_shift = __ffs(line_bytes(row_bytes())) - 1;
    return {token, cut, static_cast<int>((offset - cut * row_bytes()) >> line_shift),
            kHalf == 1 && value_parts(kDim) > 1 ? task.first_value : 0};
  }

  template <int kHalf>
  __device__ void copy_boxes(const TileBox& box, void* tile, Barrier& full) const {
    const int panel = threadIdx.x % ceil_div(kCopiedBytes<kHalf>, 128);
    if (threadIdx.x == 0) full.arrive_expecting(kTokens * kCopiedBytes<kHalf>);
    __syncwarp();
    if (box.token >= kTokens) return;
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(tile) + panel * kTilePanelBytes +
                                                 box.token * 128),
        "l"(&pool_), "r"(box.first_column + 64 * panel), "r"(box.cut), "r"(box.line),
        "r"(full.address())
        : "memory");
  }

  // Eight neighbouring threads have four chunks of two rows, which spreads their wide stores over
  // all banks.
  static __device__ int code_chunk() { return threadIdx.x % 4 + threadIdx.x / 8 % (kDim / 64) * 4; }
  static __device__ int code_row(int i) {
    const int first = threadIdx.x / (kDim / 8) * 2 + threadIdx.x / 4 % 2;
    return first + i * (kWarpgroup * 16 / kDim);
  }

  // Commits one group of copies, which is empty past the last tile.
  __device__ void fetch_codes(const PrefillTask& task, int half, int tile) {
    if (tile < task.tiles) {
      const int part = half * problem_.shape.kv_heads + task.kv_head;
      const bool padding = 16 * code_chunk() >= row_bytes();
      std::int64_t offsets[kCodes];
      const int first = task.begin + tile * kTokens;
#pragma unroll
      for (int i = 0; i < kCodes; ++i) {
        const int cache_index = min(first + code_row(i), task.end - 1);
        offsets[i] = problem_.kv_offset(task.table, part, cache_index, row_bytes());
      }
#pragma unroll
      for (int i = 0; i < kCodes; ++i) {
        copy_16(shared_address(&shared_.codes[half][i][threadIdx.x]),
                problem_.layer + (padding ? 0 : 16 * code_chunk()) + offsets[i],
                first + code_row(i) < task.end && !padding);
      }
    }
    commit_copies();
  }

  // The barrier frees their buffer for the next tile but one.
  __device__ void read_value_codes(uint4 (&codes)[kCodes]) {
    shared_.codes_full[read_codes_.slot].wait(read_codes_.parity);
    const auto* tile = reinterpret_cast<const std::byte*>(shared_.codes[read_codes_.slot]);
#pragma unroll
    for (int i = 0; i < kCodes; ++i) {
      codes[i] = *reinterpret_cast<const uint4*>(tile + swizzled(code_row(0), code_chunk()) +
                                                 (code_row(i) - code_row(0)) * 128);
    }
    read_codes_.advance(2);
    meet(kProducerBarrier, kWarpgroup);
  }

  __device__ void widen(const uint4 (&codes)[kCodes], int half, const RingCursor& ring) {
    shared_.ring.empty[half][ring.slot].wait(ring.parity ^ 1);
    std::byte* tile = shared_.ring.tile(half, ring.slot);
    const auto store = [&](int i, int chunk, std::uint32_t first, std::uint32_t second) {
      const uint2 low = widen_fp8(first);
      const uint2 high = widen_fp8(second);
      *reinterpret_cast<uint4*>(tile + swizzled(code_row(0), chunk, kTilePanelBytes) +
                                (code_row(i) - code_row(0)) * 128) = {low.x, low.y, high.x, high.y};
    };
#pragma unroll
    for (int i = 0; i < kCodes; ++i) {
      store(i, 2 * code_chunk(), codes[i].x, codes[i].y);
      store(i, 2 * code_chunk() + 1, codes[i].z, codes[i].w);
    }
    fence_async_proxy();
    shared_.ring.full[half][ring.slot].arrive();
  }

  const Problem& problem_;
  const CUtensorMap& pool_;
  Shared& shared_;
  RingCursor rings_[2];
  RingCursor read_codes_;
  int copied_codes_ = 0;
};

#endif

}  // namespace tokenmill::attention
