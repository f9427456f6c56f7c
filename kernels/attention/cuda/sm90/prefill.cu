// Attention for wide spans on Hopper. Resident blocks claim tasks of 128 rows. One warpgroup loads,
// and two run the loop of flash.cuh.

#include "kernels/attention/cuda/output.cuh"
#include "kernels/attention/cuda/sm90/prefill_producer.cuh"
#include "kernels/common/cuda/sm90/tma.h"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill::attention {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Shape>
class PrefillConsumer {
 public:
  using Shared = PrefillShared<Shape>;

  __device__ PrefillConsumer(const Problem& problem, Shared& shared, int warpgroup)
      : problem_(problem), shared_(shared), warpgroup_(warpgroup), rows_(shared.ring, warpgroup) {}

  __device__ void run() {
    for (;; tasks_.advance(Shape::kTasks)) {
      shared_.task_full[tasks_.slot].wait(tasks_.parity);
      if (task().rows.count == 0) return;
      prepare_queries();
      attend();
      write_outputs();
      Rows::release(shared_.task_empty[tasks_.slot]);
    }
  }

 private:
  using Stored = typename Shape::Stored;
  using Math = typename Shape::Value;
  using Rows = FlashRows<typename Shape::Key, Math, typename Shape::Ring>;
  static constexpr int kDim = Shape::kDim;

  __device__ const PrefillTask& task() const { return shared_.tasks[tasks_.slot]; }
  __device__ std::byte* queries() const { return shared_.queries[tasks_.slot]; }
  static __device__ int lane() { return Rows::lane(); }
  static __device__ int first_row() { return Rows::first_row(); }

  __device__ void prepare_queries() {
    if constexpr (sizeof(typename Shape::Key) == 1) {
      quantise_queries(0);
      quantise_queries(1);
    } else if (sizeof(Stored) == 1 && problem_.queries.dtype == DType::kBF16) {
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        auto* words =
            reinterpret_cast<uint4*>(queries() + i / 4 * kPanelBytes + first_row() * 128) +
            i % 4 * 32 + lane();
        *words = bf16_to_fp16(*words);
      }
    }
    fence_async_proxy();
    if constexpr (sizeof(Stored) == 1) meet(kQueryBarrier + warpgroup_, kWarpgroup);
  }

  // In place, into the first panel, with a scale for each row. A quad shares one.
  __device__ void quantise_queries(int half) {
    static_assert(kDim == 128);
    const auto chunk_at = [&](int chunk) {
      return reinterpret_cast<uint4*>(queries() + swizzled(Rows::row(half), chunk));
    };
    float2 pairs[16];
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 four = *chunk_at(lane() % 4 * 4 + i);
      const std::uint32_t words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = pairs[4 * i + j] = unpack(words[j], problem_.queries.dtype);
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
    }
    // Never 0, which would turn a masked score into NaN.
    const float scale = fmaxf(quad_max(largest), 1e-20F) / kFp8Max;
    const float factor = __frcp_rn(scale);
    score_scales_[half] = problem_.score_scale * scale;
    const auto codes = [&](int i) {
      return pack<Stored>(pairs[i].x * factor, pairs[i].y * factor) |
             pack<Stored>(pairs[i + 1].x * factor, pairs[i + 1].y * factor) << 16;
    };
    __syncwarp();
    *chunk_at(lane() % 4 * 2) = {codes(0), codes(2), codes(4), codes(6)};
    *chunk_at(lane() % 4 * 2 + 1) = {codes(8), codes(10), codes(12), codes(14)};
  }

  __device__ void attend() {
    const int tiles = task().tiles;
    // Tiles that start within these bounds need no mask.
    const int plain_from = problem_.shape.visibility.begin(
        task().rows.cache_index(problem_.group, task().rows.count - 1));
    const int plain_to = problem_.plan.end(task().rows, problem_.group, 0) - Shape::kTokens;
    const int begin = task().begin;
    rows_.clear();
    if (problem_.rules.sinks != nullptr) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int head = problem_.head(task().rows, Rows::row(half), task().kv_head);
        rows_.softmax.start_with(half, __ldg(problem_.rules.sinks + head));
      }
    }
    constexpr bool kCapsLate = Shape::kGeneral && kDim == 128;  // wider heads have time to spare
    const auto scored = [&](int tile) {
      const int cache_index = begin + tile * Shape::kTokens;
      const bool masks = cache_index < plain_from || cache_index > plain_to;
      const bool caps = Shape::kGeneral && problem_.cap_scale > 0;
      if (caps && (masks || !kCapsLate)) rows_.cap_scores(problem_.cap_scale);
      if (Shape::kGeneral && problem_.rules.slopes != nullptr) add_slopes(cache_index);
      if (masks) mask(cache_index);
      return caps && !masks;  // a later cap would bring masked scores back
    };
    constexpr int kByFma = sizeof(Stored) == 2 ? 2 : 0;  // widening keeps the FMA units busy
    rows_.template attend<false, kCapsLate, kByFma>(queries(), tiles, score_scales_, scored,
                                                    problem_.cap_scale);
  }

  __device__ void add_slopes(int tile_begin) {
    const RowRange rows = task().rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int cache_index = rows.cache_index(problem_.group, Rows::row(half));
      rows_.add_slope(half, problem_.slope(rows, Rows::row(half), task().kv_head),
                      cache_index - tile_begin);
    }
  }

  __device__ void mask(int tile_begin) {
    const RowRange rows = task().rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int cache_index = rows.cache_index(problem_.group, Rows::row(half));
      rows_.mask(half, problem_.shape.visibility.begin(cache_index) - tile_begin,
                 problem_.plan.end(rows, problem_.group, Rows::row(half)) - 1 - tile_begin);
    }
  }

  __device__ void write_outputs() {
    if (problem_.out.values.dtype == DType::kFp8) {
      write_as<__nv_fp8_e4m3>(problem_.value_scale * static_out_factor(problem_));
    } else if (sizeof(Stored) == 1 && problem_.out.values.dtype == DType::kBF16) {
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
    constexpr int kOutChunks = Shape::kValueDim * sizeof(Out) / 16;
    std::byte* results = queries();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float factor = __fdividef(scale, quad_sum(rows_.softmax.total[half]));
      const int row = Rows::row(half);
      if (sizeof(Out) == 1 && problem_.scales_heads<kDim>()) {
        float largest = 0;
#pragma unroll
        for (const auto& four : rows_.outputs) {
          largest = fmaxf(largest, fmaxf(fabsf(four[2 * half]), fabsf(four[2 * half + 1])));
        }
        const float own = quad_max(largest) * factor / kFp8Max;
        if (row < task().rows.count) *problem_.group_scale(task().rows, row, task().kv_head) = own;
        factor *= inverse_scale(own);
      }
#pragma unroll
      for (int i = 0; i < Shape::kValueDim / 8; ++i) {
        const int byte = 8 * i * sizeof(Out);
        reinterpret_cast<Pair*>(results + swizzled(row, byte / 16) + byte % 16)[lane() % 4] =
            pack<Out>(rows_.outputs[i][2 * half] * factor, rows_.outputs[i][2 * half + 1] * factor);
      }
    }
    __syncwarp();
    const RowRange rows = task().rows;
    const int chunk = lane() % kOutChunks;
    const int column = (value_parts(kDim) > 1 ? task().first_value : 0) + chunk * 16 / sizeof(Out);
    const int count = !Shape::kGeneral || column < Shape::head_dim(problem_) ? rows.count : 0;
    // Lane r finds the warp's row r for all.
    const std::int64_t found =
        problem_.element(problem_.out.values, rows, first_row() + lane() % 16, task().kv_head);
    Out* out = static_cast<Out*>(problem_.out.values.data) + column;
    uint4 words[kOutChunks / 2];
    const auto row_of = [&](int i) { return i * (32 / kOutChunks) + lane() / kOutChunks; };
#pragma unroll
    for (int i = 0; i < kOutChunks / 2; ++i) {
      words[i] =
          *reinterpret_cast<const uint4*>(results + swizzled(first_row() + row_of(i), chunk));
    }
#pragma unroll
    for (int i = 0; i < kOutChunks / 2; ++i) {
      auto* to = reinterpret_cast<uint4*>(out + __shfl_sync(kAllLanes, found, row_of(i)));
      if (first_row() + row_of(i) < count) *to = words[i];
    }
  }

  const Problem& problem_;
  Shared& shared_;
  int warpgroup_;
  RingCursor tasks_;
  Rows rows_;
  float score_scales_[2] = {problem_.score_scale, problem_.score_scale};
};

#endif

template <class Shape>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    prefill_kernel(const __grid_constant__ Problem problem,
                   const __grid_constant__ CUtensorMap pool) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Shared = PrefillShared<Shape>;
  extern __shared__ __align__(1024) std::byte prefill_memory[];
  auto& shared = *reinterpret_cast<Shared*>(prefill_memory);
  // The split-KV kernel comes next and does not wait, so every block must before it ends or
  // releases it.
  if (blockIdx.x >= problem.plan.header->prefill_sms) return wait_for_previous_kernel();
  if (threadIdx.x < 2) {
    shared.task_full[threadIdx.x].init(Shape::kQueryThreads + 1);
    shared.task_empty[threadIdx.x].init(kConsumerWarps);
    shared.codes_full[threadIdx.x].init(1);
    if (threadIdx.x == 0) {
      shared.ring.init(Shape::kWidensKeys ? kWarpgroup : 1, Shape::kWidensValues ? kWarpgroup : 1);
    }
    fence_async_proxy();
  }
  __syncthreads();
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shape::kProducerRegisters));
    PrefillProducer<Shape>(problem, pool, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shape::kConsumerRegisters));
    wait_for_previous_kernel();
    release_next_kernel();
    PrefillConsumer<Shape>(problem, shared, warpgroup - 1).run();
  }
#endif
}

template <class Shape>
void launch_prompts_as(const Problem& problem, const PagedAttention& op, CudaStream& stream) {
  const int row_bytes = op.shape.head_dim * sizeof(typename Shape::Stored);
  const CUtensorMap pool =
      Shape::kWidensKeys ? CUtensorMap{}
                         : sliding_map(problem.layer, op.batch.pool_bytes, line_bytes(row_bytes),
                                       row_bytes, 1 << Shape::box_shift(problem.page_shift));
  launch(prefill_kernel<Shape>,
         {.blocks = static_cast<unsigned>(problem.plan.prefill_blocks),
          .threads = 3 * kWarpgroup,
          .shared = sizeof(PrefillShared<Shape>),
          .pdl = true},
         stream, problem, pool);
}

}  // namespace

void launch_prompts(const Problem& problem, const PagedAttention& op, CudaStream& stream) {
  const auto launch_for = [&]<class Stored>(Stored /*type*/) {
    constexpr PrefillExtra kGeneral = PrefillExtra::kGeneral;
    const int size = op.shape.head_dim;
    if (!op.scores.change_scores()) {
      if (size == 64) return launch_prompts_as<PrefillShape<Stored, 64>>(problem, op, stream);
      if (size == 128) return launch_prompts_as<PrefillShape<Stored, 128>>(problem, op, stream);
      if (size == 256) return launch_prompts_as<PrefillShape<Stored, 256>>(problem, op, stream);
    }
    if (size <= 128)
      return launch_prompts_as<PrefillShape<Stored, 128, kGeneral>>(problem, op, stream);
    if (size <= 256)
      return launch_prompts_as<PrefillShape<Stored, 256, kGeneral>>(problem, op, stream);
    if constexpr (sizeof(Stored) == 2) {
      launch_prompts_as<PrefillShape<Stored, 512, kGeneral>>(problem, op, stream);
    }
  };
  if (op.may_round_queries()) {
    return launch_prompts_as<PrefillShape<__nv_fp8_e4m3, 128, PrefillExtra::kFp8Scores>>(
        problem, op, stream);
  }
  with_operand_type(op.cache.dtype, PagedAttention::kName, launch_for);
}

}  // namespace tokenmill::attention
