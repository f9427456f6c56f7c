// Attention for wide spans on Hopper. Resident blocks claim items of 128 rows. One warpgroup loads;
// two take 64 rows each and use the tensor cores in turns, so that one's softmax runs under the
// other's products. The schedule is that of FlashAttention-3 (Shah et al., 2024).

#include "kernels/cuda/attention/prompt_producer.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/tensor_map.h"
#include "kernels/cuda/warp.cuh"

namespace tokenmill::attention {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kConsumerWarps = 8;

template <class Stored, int kDim>
class PromptConsumer {
 public:
  using Shared = PromptShared<Stored, kDim>;

  __device__ PromptConsumer(const Problem& problem, Shared& shared, int warpgroup)
      : problem_(problem), shared_(shared), warpgroup_(warpgroup) {}

  __device__ void run() {
    if (warpgroup_ == 1) end_turn();
    for (;; items_.advance(2)) {
      shared_.item_full[items_.slot].wait(items_.parity);
      if (item().rows.count == 0) return;
      prepare_queries();
      attend();
      write_outputs();
      release(shared_.item_empty[items_.slot]);
    }
  }

 private:
  using Math = MathType<Stored>;
  static constexpr int kChunks = kDim / 8;

  __device__ const PromptItem& item() const { return shared_.items[items_.slot]; }
  __device__ std::byte* queries() const { return shared_.queries[items_.slot]; }
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int first_row() { return (threadIdx.x - kWarpgroup) / 32 * 16; }  // the warp's

  static __device__ void release(Barrier& barrier) {
    if (lane() == 0) barrier.arrive();
  }
  __device__ void begin_turn() const { meet(kTurnBarrier + warpgroup_, 2 * kWarpgroup); }
  __device__ void end_turn() const { pass(kTurnBarrier + 1 - warpgroup_, 2 * kWarpgroup); }

  __device__ void prepare_queries() {
    if (sizeof(Stored) == 1 && problem_.queries.dtype == DType::kBF16) {
#pragma unroll
      for (int i = 0; i < kChunks / 2; ++i) {
        auto* words =
            reinterpret_cast<uint4*>(queries() + i / 4 * kPanelBytes + first_row() * 128) +
            i % 4 * 32 + lane();
        const uint4 x = *words;
        *words = {bf16_to_fp16(x.x), bf16_to_fp16(x.y), bf16_to_fp16(x.z), bf16_to_fp16(x.w)};
      }
    }
    fence_async_proxy();
    if constexpr (sizeof(Stored) == 1) meet(kQueryBarrier + warpgroup_, kWarpgroup);
  }

  __device__ void attend() {
    const int tiles = item().tiles();
    // Tiles that start within these bounds need no mask.
    const int plain_from = first_visible(item().end - 1, problem_.shape.window);
    const int plain_to =
        item().rows.start + problem_.group.token(item().rows.first) + 1 - kPromptTileTokens;
    int position = item().begin;
    softmax_ = {};
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) outputs_[i / 4][i % 4] = 0;

    shared_.full[0][ring_.slot].wait(ring_.parity);
    start_scores(ring_.slot);
    wait_for_products<0>();
    pin(scores_);
    release(shared_.empty[0][ring_.slot]);
    if (position < plain_from || position > plain_to) mask(position);
    softmax_.weigh(scores_, problem_.score_scale, [] {});
    pack_weights();

#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      const RingCursor previous = ring_;
      ring_.advance(Shared::kStages);
      position += kPromptTileTokens;
      shared_.full[0][ring_.slot].wait(ring_.parity);
      begin_turn();
      start_scores(ring_.slot);
      shared_.full[1][previous.slot].wait(previous.parity);
      start_outputs(previous.slot);
      end_turn();
      wait_for_products<1>();
      pin(scores_);
      release(shared_.empty[0][ring_.slot]);
      if (position < plain_from || position > plain_to) mask(position);
      bool moved = false;
      softmax_.weigh(scores_, problem_.score_scale, [&] { moved = true; });
      pin(scores_);
      wait_for_products<0>();
      pin(outputs_);
      release(shared_.empty[1][previous.slot]);
      if (moved) softmax_.rescale(outputs_);
      pack_weights();
    }

    shared_.full[1][ring_.slot].wait(ring_.parity);
    start_outputs(ring_.slot);
    wait_for_products<0>();
    pin(outputs_);
    release(shared_.empty[1][ring_.slot]);
    ring_.advance(Shared::kStages);
  }

  __device__ void start_scores(int slot) {
    const std::uint32_t a = describe(queries() + warpgroup_ * 64 * 128);
    const std::uint32_t b = describe(shared_.tiles[0][slot]);
    begin_products();
    multiply_transposed<Math, false>(scores_, a, b);
#pragma unroll
    for (int k = 1; k < kDim / 16; ++k) {
      const int step = (k / 4 * kPanelBytes + k % 4 * 32) / 16;
      multiply_transposed<Math, true>(scores_, a + step, b + step);
    }
    commit_products();
  }

  __device__ void start_outputs(int slot) {
    const std::uint32_t b = describe(shared_.tiles[1][slot]);
    pin(outputs_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kPromptTileTokens / 16; ++k) {
      multiply_add<Math>(outputs_, weights_[k], b + k * 128);
    }
    commit_products();
  }

  __device__ void mask(int tile_begin) {
    const RowRange rows = item().rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + 8 * half + lane() / 4;
      const int position = rows.start + problem_.group.token(rows.first + row);
      const int oldest = first_visible(position, problem_.shape.window);
      const unsigned age = tile_begin + 2 * (lane() % 4) - oldest;
      const unsigned visible = position + 1 - oldest;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        if (age + i / 2 * 8 + i % 2 >= visible) scores_[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  __device__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      weights_[i / 4][i % 4] = pack<Math>(scores_[i / 2][i % 2 * 2], scores_[i / 2][i % 2 * 2 + 1]);
    }
  }

  __device__ void write_outputs() {
    if (problem_.out.dtype == DType::kFp8) {
      write_as<__nv_fp8_e4m3>(problem_.value_scale / *problem_.out_scale);
    } else if (sizeof(Stored) == 1 && problem_.out.dtype == DType::kBF16) {
      write_as<__nv_bfloat16>(problem_.value_scale);
    } else {
      write_as<Math>(problem_.value_scale);
    }
    __syncwarp();
  }

  // Through the warp's own query rows, so that global stores are whole lines.
  template <class Out>
  __device__ void write_as(float scale) {
    using Pair = std::conditional_t<sizeof(Out) == 1, std::uint16_t, std::uint32_t>;
    constexpr int kOutChunks = kDim * sizeof(Out) / 16;
    std::byte* staged = queries();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = __fdividef(scale, quad_sum(softmax_.total[half]));
      const int row = first_row() + 8 * half + lane() / 4;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int byte = 8 * i * sizeof(Out);
        reinterpret_cast<Pair*>(staged + swizzled(row, byte / 16) + byte % 16)[lane() % 4] =
            pack<Out>(outputs_[i][2 * half] * factor, outputs_[i][2 * half + 1] * factor);
      }
    }
    __syncwarp();
    const RowRange rows = item().rows;
    const int kv_head = item().kv_head;
    const int chunk = lane() % kOutChunks;
#pragma unroll
    for (int i = 0; i < kOutChunks / 2; ++i) {
      const int row = first_row() + i * (32 / kOutChunks) + lane() / kOutChunks;
      const uint4 words = *reinterpret_cast<const uint4*>(staged + swizzled(row, chunk));
      Out* out =
          static_cast<Out*>(problem_.out.data) + problem_.element(problem_.out, rows, row, kv_head);
      if (row < rows.count) reinterpret_cast<uint4*>(out)[chunk] = words;
    }
  }

  const Problem& problem_;
  Shared& shared_;
  int warpgroup_;
  RingCursor items_;
  RingCursor ring_;
  RunningSoftmax softmax_;
  float scores_[16][4];
  std::uint32_t weights_[8][4];
  float outputs_[kChunks][4];
};

#endif

template <class Stored, int kDim>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    prompt_kernel(const __grid_constant__ Problem problem,
                  const __grid_constant__ CUtensorMap pool) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Shared = PromptShared<Stored, kDim>;
  extern __shared__ __align__(1024) std::byte prompt_memory[];
  auto& shared = *reinterpret_cast<Shared*>(prompt_memory);
  // The streaming kernel comes next and does not wait, so every block must before it ends or
  // releases it.
  if (blockIdx.x >= problem.plan.header->prompt_sms) return wait_for_previous_kernel();
  if (threadIdx.x < 2) {
    shared.item_full[threadIdx.x].init(kWarpgroup + 1);
    shared.item_empty[threadIdx.x].init(kConsumerWarps);
    for (int stage = 0; stage < Shared::kStages; ++stage) {
      shared.full[threadIdx.x][stage].init(sizeof(Stored) == 1 ? kWarpgroup : 1);
      shared.empty[threadIdx.x][stage].init(kConsumerWarps);
    }
    fence_async_proxy();
  }
  __syncthreads();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    PromptProducer<Stored, kDim>(problem, pool, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    wait_for_previous_kernel();
    release_next_kernel();
    PromptConsumer<Stored, kDim>(problem, shared, warpgroup - 1).run();
  }
#endif
}

CUtensorMap map_pool(const Problem& problem, const PagedAttention& op) {
  const int cols = op.shape.head_dim;
  const Matrix lines{const_cast<std::byte*>(problem.layer), op.cache.dtype,
                     op.batch.pool_bytes / (2 * cols), cols};
  return sliding_map(lines, 1 << box_shift(problem.page_shift));
}

template <class Stored, int kDim>
void launch_prompts_as(const Problem& problem, const PagedAttention& op, CudaStream& stream) {
  launch(prompt_kernel<Stored, kDim>,
         {.blocks = static_cast<unsigned>(problem.plan.prompt_blocks),
          .threads = 3 * kWarpgroup,
          .shared = sizeof(PromptShared<Stored, kDim>),
          .dependent = true},
         stream, problem, sizeof(Stored) == 1 ? CUtensorMap{} : map_pool(problem, op));
}

}  // namespace

void launch_prompts(const Problem& problem, const PagedAttention& op, CudaStream& stream) {
  const auto launch_for = [&]<class Stored>(Stored /*type*/) {
    if (op.shape.head_dim == 64) return launch_prompts_as<Stored, 64>(problem, op, stream);
    launch_prompts_as<Stored, 128>(problem, op, stream);
  };
  if (op.cache.dtype == DType::kFp8) return launch_for(__nv_fp8_e4m3{});
  with_half_type(op.cache.dtype, PagedAttention::kName, launch_for);
}

}  // namespace tokenmill::attention
