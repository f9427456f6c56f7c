// MLA's expanded form on Hopper. One thread of a block claims items and loads them by
// TMA; two warpgroups run the loop of attention/flash.cuh over heads of 192 and 128.

#include <numbers>

#include "kernels/attention/cuda/sm90/flash.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/sm90/tma.h"
#include "kernels/mla/cuda/fp8_line.cuh"
#include "kernels/mla/cuda/plan.h"
#include "kernels/mla/prefill.h"

namespace tokenmill {
namespace latent {
namespace {

using attention::kPanelBytes;
using attention::kWarpgroup;

constexpr int kKeyTile = WideSpans::kAlignment;
constexpr int kGatherWarps = 8;
static_assert(kQueryTileRows == attention::kPanelRows && kKeyTile == attention::kPanelRows);

// A warp for each line.
template <class T>
__global__ void __launch_bounds__(32 * kGatherWarps)
    gather_latents_kernel(const __grid_constant__ GatherLatents op, Plan plan) {
  release_next_kernel();
  const int row = blockIdx.x * kGatherWarps + threadIdx.x / 32;
  int last = -1;  // the last tile of the span that has this line
  for (int high = plan.header->query_tiles; high - last > 1;) {
    const int middle = (last + high) / 2;
    (plan.tiles[middle].context <= op.first + row ? last : high) = middle;
  }
  const int chunks = op.cache.line_bytes(op.shape(), op.lines.dtype) / 16;
  const uint4* from = nullptr;
  if (last >= 0) {
    const QueryTile tile = plan.tiles[last];
    const int cache_index = op.first + row - tile.context;
    const BatchSpan& span = op.batch.spans[op.batch.row_spans[tile.first_row]];
    if (cache_index < tile.cache_index + tile.rows) {
      from = reinterpret_cast<uint4*>(op.cache.line(op.batch, span, 16 * chunks, cache_index));
    }
  }
  wait_for_previous_kernel();
  for (int i = threadIdx.x % 32; i < chunks; i += 32) {
    const uint4 chunk = from != nullptr ? __ldcg(from + i) : uint4{};
    widen_chunk<T>(chunk, i, op.cache.fp8() ? op.shape().rank : 0, op.cache.fp8_scale,
                   op.lines.at<uint4>(row));
  }
}

struct ExpandedMaps {
  CUtensorMap queries;
  CUtensorMap rotated_queries;
  CUtensorMap keys_values;
  CUtensorMap rotated_keys;
};

// One head of a query tile, over the keys that the chunk has for it.
struct ExpandedItem {
  QueryTile tile;  // no rows: the block's work is over
  int head;
  int begin;  // the first key's position
  int key_tiles;
};

using ExpandedRing =
    attention::KvRing<kKeyTile, 2 * (kExpandedKeyDim + kExpandedRopeDim), 2 * kExpandedValueDim, 2>;

struct ExpandedShared {
  std::byte queries[3 * kPanelBytes];
  ExpandedRing ring;
  ExpandedItem item;
  ptx::Barrier item_full;  // with its queries
  ptx::Barrier item_empty;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

class ExpandedProducer {
 public:
  __device__ ExpandedProducer(const AttendExpanded& op, const ExpandedMaps& maps,
                              ExpandedShared& shared)
      : op_(op), maps_(maps), shared_(shared) {}

  // Head by head, so that L2 holds the keys in use, and within a head the last rows first.
  __device__ void run(const Plan& plan) {
    const int tiles = plan.header->query_tiles;
    const int items = tiles * op_.heads;
    wait_for_previous_kernel();
    for (int index = blockIdx.x; index < items;
         index = gridDim.x + atomicInc(&plan.header->next_item, items - 1)) {
      const QueryTile tile = plan.tiles[tiles - 1 - index % tiles];
      const int chunk_begin = op_.first - tile.context;
      const int begin = max(chunk_begin, 0);
      const int end =
          min(chunk_begin + static_cast<int>(op_.keys_values.rows), tile.cache_index + tile.rows);
      if (begin < end) load({tile, index / tiles, begin, ceil_div(end - begin, kKeyTile)});
    }
    shared_.item_empty.wait(item_parity_ ^= 1);
    shared_.item = {};
    shared_.item_full.arrive();
  }

 private:
  // Keys run one tile ahead of values, as the consumers use them.
  __device__ void load(const ExpandedItem& item) {
    const int column = item.head * 2 * (kExpandedKeyDim + kExpandedValueDim);
    int row = item.tile.context + item.begin - op_.first;
    for (int tile = 0; tile <= item.key_tiles; ++tile, row += kKeyTile) {
      if (tile < item.key_tiles) {
        std::byte* keys = shared_.ring.keys[rings_[0].slot];
        ptx::Barrier& full = take_slot(0, 3 * kPanelBytes);
        load_two_panels(keys, maps_.keys_values, column, row, full);
        attention::load_panel(keys + 2 * kPanelBytes, maps_.rotated_keys, 0, row, full);
      }
      if (tile == 0) {
        announce(item);
      } else {
        std::byte* values = shared_.ring.values[rings_[1].slot];
        load_two_panels(values, maps_.keys_values, column + 2 * kExpandedKeyDim, row - kKeyTile,
                        take_slot(1, 2 * kPanelBytes));
      }
    }
  }

  __device__ void announce(const ExpandedItem& item) {
    shared_.item_empty.wait(item_parity_ ^= 1);
    shared_.item = item;
    shared_.item_full.arrive_expecting(sizeof(shared_.queries));
    const int row = item.tile.first_row;
    load_two_panels(shared_.queries, maps_.queries, 2 * item.head * op_.queries.step, row,
                    shared_.item_full);
    attention::load_panel(shared_.queries + 2 * kPanelBytes, maps_.rotated_queries,
                          2 * item.head * op_.rotated_queries.step, row, shared_.item_full);
  }

  __device__ ptx::Barrier& take_slot(int half, int bytes) {
    const ptx::RingCursor at = rings_[half];
    rings_[half].advance(ExpandedRing::kBuffers);
    shared_.ring.empty[half][at.slot].wait(at.parity ^ 1);
    shared_.ring.full[half][at.slot].arrive_expecting(bytes);
    return shared_.ring.full[half][at.slot];
  }

  static __device__ void load_two_panels(std::byte* to, const CUtensorMap& map, int byte, int row,
                                         ptx::Barrier& full) {
    attention::load_panel(to, map, byte, row, full);
    attention::load_panel(to + kPanelBytes, map, byte + kSliceBytes, row, full);
  }

  const AttendExpanded& op_;
  const ExpandedMaps& maps_;
  ExpandedShared& shared_;
  ptx::RingCursor rings_[2];
  int item_parity_ = 0;
};

template <class T>
class ExpandedConsumer {
 public:
  __device__ ExpandedConsumer(const AttendExpanded& op, ExpandedShared& shared, int warpgroup)
      : op_(op), shared_(shared), rows_(shared.ring, warpgroup) {}

  __device__ void run() {
    const float scale = op_.softmax_scale * std::numbers::log2e_v<float>;
    for (int parity = 0;; parity ^= 1) {
      shared_.item_full.wait(parity);
      const ExpandedItem item = shared_.item;
      if (item.tile.rows == 0) return;
      rows_.clear();
      if (item.begin > 0) resume(item);
      rows_.template attend<true>(shared_.queries, item.key_tiles, {scale, scale}, [&](int tile) {
        if (tile + 1 == item.key_tiles) Rows::release(shared_.item_empty);
        const int first = item.begin + tile * kKeyTile;
        if (first + kKeyTile - 1 <= item.tile.cache_index) return;
        rows_.mask(0, -first, item.tile.cache_index + Rows::row(0) - first);
        rows_.mask(1, -first, item.tile.cache_index + Rows::row(1) - first);
      });
      write(item);
    }
  }

 private:
  using Rows = attention::FlashRows<T, T, ExpandedRing>;
  static constexpr int kFragments = kExpandedValueDim / 8;

  // A lane's first pair of a row; the next is four words on.
  __device__ std::uint32_t* pairs_of(const ExpandedItem& item, int half) const {
    T* row =
        static_cast<T*>(op_.out.data) + (item.tile.first_row + Rows::row(half)) * op_.out.stride;
    return reinterpret_cast<std::uint32_t*>(row + item.head * kExpandedValueDim) + Rows::lane() % 4;
  }
  __device__ float* log_sum_of(const ExpandedItem& item, int half) const {
    return static_cast<float*>(op_.log_sums.data) +
           (item.tile.first_row + Rows::row(half)) * op_.log_sums.stride + item.head;
  }

  // Normalised outputs are those of a softmax whose peak is the log of its sum, and whose sum is 1.
  __device__ void resume(const ExpandedItem& item) {
    constexpr DType kType = std::is_same_v<T, __half> ? DType::kF16 : DType::kBF16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Rows::row(half) >= item.tile.rows) continue;
      rows_.softmax.peak[half] = __ldcg(log_sum_of(item, half));
      rows_.softmax.total[half] = 0.25F;
      const std::uint32_t* pairs = pairs_of(item, half);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const float2 pair = ptx::unpack(__ldcg(pairs + 4 * i), kType);
        rows_.outputs[i][2 * half] = pair.x;
        rows_.outputs[i][2 * half + 1] = pair.y;
      }
    }
  }

  __device__ void write(const ExpandedItem& item) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = quad_sum(rows_.softmax.total[half]);
      if (Rows::row(half) >= item.tile.rows) continue;
      if (Rows::lane() % 4 == 0)
        *log_sum_of(item, half) = rows_.softmax.peak[half] + __log2f(total);
      const float factor = __fdividef(1, total);
      std::uint32_t* pairs = pairs_of(item, half);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        pairs[4 * i] = ptx::pack<T>(rows_.outputs[i][2 * half] * factor,
                                    rows_.outputs[i][2 * half + 1] * factor);
      }
    }
  }

  const AttendExpanded& op_;
  ExpandedShared& shared_;
  Rows rows_;
};

#endif

template <class T>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    attend_expanded_kernel(const __grid_constant__ AttendExpanded op,
                           const __grid_constant__ ExpandedMaps maps, Plan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte expanded_memory[];
  auto& shared = *reinterpret_cast<ExpandedShared*>(expanded_memory);
  if (threadIdx.x == 0) {
    shared.ring.init(1, 1);
    shared.item_full.init(1);
    shared.item_empty.init(attention::kConsumerWarps);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (threadIdx.x == 0) ExpandedProducer(op, maps, shared).run(plan);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    wait_for_previous_kernel();
    release_next_kernel();
    ExpandedConsumer<T>(op, shared, warpgroup - 1).run();
  }
#endif
}

CUtensorMap map_heads(const HeadMatrices& matrices, int heads) {
  Matrix all = matrices.first;
  all.cols += (heads - 1) * matrices.step;
  return slice_map(all, kQueryTileRows);
}

}  // namespace
}  // namespace latent

bool prefers_expanded_cuda(const CudaStream& stream) {
  return stream.gpu().wgmma && !stream.deterministic();
}

void run_cuda(const GatherLatents& op, CudaStream& stream) {
  using namespace latent;
  validate(op);
  launch(op.lines.dtype == DType::kBF16 ? gather_latents_kernel<__nv_bfloat16>
                                        : gather_latents_kernel<__half>,
         {.blocks = dim3(op.lines.rows / kGatherWarps), .threads = 32 * kGatherWarps, .pdl = true},
         stream, op, Plan(op.plan, op.batch.rows));
}

void run_cuda(const AttendExpanded& op, CudaStream& stream) {
  using namespace latent;
  validate(op);
  require(stream.gpu().wgmma, "expanded_attention needs wgmma");
  const ExpandedMaps maps{map_heads(op.queries, op.heads), map_heads(op.rotated_queries, op.heads),
                          slice_map(op.keys_values, kKeyTile),
                          slice_map(op.rotated_keys, kKeyTile)};
  with_half_type(op.out.dtype, AttendExpanded::kName, [&]<class T>(T) {
    launch(attend_expanded_kernel<T>,
           {.blocks = dim3(stream.gpu().sms),
            .threads = 3 * kWarpgroup,
            .shared = sizeof(ExpandedShared),
            .pdl = true},
           stream, op, maps, Plan(op.plan, op.batch.rows));
  });
}

}  // namespace tokenmill
