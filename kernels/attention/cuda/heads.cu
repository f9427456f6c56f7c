#include "kernels/attention/heads.h"

#include <algorithm>
#include <bit>

#include "kernels/attention/cuda/rope_launch.h"
#include "kernels/attention/cuda/rotate.cuh"
#include "kernels/common/cuda/values.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill {
namespace attention {
namespace {

constexpr int kHeadThreads = 128;
constexpr int kRowThreads = 512;  // of a block that needs a whole row
constexpr int kMostSlots = 3;     // of a lane
static_assert(kMaxHeadDim / 8 + 1 <= 32 * kMostSlots);

// The first `count` of four 16-bit values, and then zeros.
__device__ uint2 read_run(const std::uint16_t* from, int count) {
  if (count >= 4 && reinterpret_cast<std::uintptr_t>(from) % 8 == 0) {
    return *reinterpret_cast<const uint2*>(from);
  }
  const auto code = [&](int i) -> std::uint32_t { return i < count ? from[i] : 0; };
  return {code(0) | code(1) << 16, code(2) | code(3) << 16};
}

// For all threads of a block of `kRowThreads`.
__device__ float2 row_mean_squares(const Matrix& first, const Matrix& second, int row) {
  __shared__ float2 of_warps[kRowThreads / 32];
  const auto squares = [&](const Matrix& part, int col) {
    const uint2 words = col < part.cols ? *part.at<uint2>(row, col) : uint2{};
    const float4 x = ptx::widen_4(words, first.dtype);
    return x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
  };
  float2 sums{};
#pragma unroll 4
  for (int col = 4 * threadIdx.x; col < max(first.cols, second.cols); col += 4 * kRowThreads) {
    sums = {sums.x + squares(first, col), sums.y + squares(second, col)};
  }
  sums = {lane_sum(sums.x), lane_sum(sums.y)};
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sums;
  __syncthreads();
  sums = {};
  for (const float2 part : of_warps) sums = {sums.x + part.x, sums.y + part.y};
  return {sums.x / static_cast<float>(first.cols),
          sums.y / fmaxf(static_cast<float>(second.cols), 1)};
}

// A lane's share of one head, in slots of two runs of up to four elements. A slot holds four
// rotated pairs, or eight elements of the rest.
template <int kSlots>
class HeadShare {
 public:
  // Reads only what is constant. A head past the last has no elements.
  __device__ HeadShare(const PrepareHeads& op, int head, int lane_shift)
      : op_(op), head_(head), lanes_(1 << lane_shift) {
    const int pairs = is_value() ? 0 : static_cast<int>(op.base.angles.cols / 2);
    const int rotated_slots = ceil_div(pairs, 4);
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      Slot& slot = slots_[s];
      const int index = lane() + s * lanes_;
      slot.rotates = index < rotated_slots;
      const bool halves = slot.rotates && !op.rules.interleaved;
      const int first = slot.rotates ? 8 * index : 2 * pairs + 8 * (index - rotated_slots);
      const int end = head >= op.head_count() ? 0 : (slot.rotates ? 2 * pairs : size());
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        slot.cols[run] = halves ? 4 * index + run * pairs : first + 4 * run;
        slot.counts[run] = min(halves ? pairs - 4 * index : end - slot.cols[run], 4);
        if (end == 0) slot.counts[run] = 0;
        if (slot.rotates) {
          const Matrix angles{op.base.angles.template at<float>(blockIdx.x, run * pairs),
                              DType::kF32, 1, pairs};
          linear::load_values(angles, 0, 4 * index, slot.angles[run]);
        }
        if (norm().present() && !is_value()) load_parameters(norm(), slot, run, slot.gains[run]);
      }
    }
  }

  // The whole warp calls it.
  __device__ void prepare(float2 mean_squares, std::byte* page, int cache_index) {
    const HeadRules& rules = op_.rules;
    load();
#pragma unroll 1
    for (const bool rotated : {false, true}) {
      if (rotated == rules.norms_follow_rope && op_.base.query_norm.present()) {
        normalise(mean_squares);
      }
      if (rotated) break;
      if (rules.clip > 0) for_each([&](float& x) { x = fminf(fmaxf(x, -rules.clip), rules.clip); });
      rotate_pairs();
    }
    float factor = 1;
    if (rules.value_epsilon > 0) {
      const float mean_square = mean([](float x) { return x * x; });
      if (is_value()) factor = rsqrtf(mean_square + rules.value_epsilon);
    }
    if (head_ < op_.head_count()) store(factor, page, cache_index);
  }

 private:
  struct Slot {
    int cols[2];
    int counts[2];  // may be negative
    bool rotates;
    float x[2][4];
    float angles[2][4];  // cosines, sines
    float gains[2][4];
  };

  __device__ int lane() const { return threadIdx.x & (lanes_ - 1); }
  __device__ bool is_query() const { return head_ < op_.base.shape.heads; }
  __device__ bool is_value() const {
    return head_ >= op_.base.shape.heads + op_.base.shape.kv_heads;
  }
  __device__ int size() const { return is_value() ? op_.value_dim : op_.key_dim; }
  __device__ const Matrix& norm() const {
    return is_query() ? op_.base.query_norm : op_.base.key_norm;
  }

  __device__ void load_parameters(const Matrix& stored, const Slot& slot, int run,
                                  float (&values)[4]) const {
    const int line = stored.rows == 1 ? 0 : head_ - (is_query() ? 0 : op_.base.shape.heads);
    const Matrix own{stored.at(line, slot.cols[run]), stored.dtype, 1, slot.counts[run]};
    linear::load_values(own, 0, 0, values);
  }

  // Places past a run's end stay zero.
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < 8 * kSlots; ++i) {
      Slot& slot = slots_[i / 8];
      if (i % 4 < slot.counts[i / 4 % 2]) body(slot.x[i / 4 % 2][i % 4]);
    }
  }

  template <class Term>
  __device__ float mean(const Term& term) {
    float sum = 0;
    for_each([&](float x) { sum += term(x); });
    for (int step = 1; step < lanes_; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum / static_cast<float>(size());
  }

  __device__ void load() {
    const auto* from = op_.base.qkv.template at<std::uint16_t>(blockIdx.x, op_.column_of(head_));
    uint2 words[2 * kSlots];
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) {
      words[i] = read_run(from + slots_[i / 2].cols[i % 2], slots_[i / 2].counts[i % 2]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) {
      const float4 four = ptx::widen_4(words[i], op_.base.qkv.dtype);
      memcpy(slots_[i / 2].x[i % 2], &four, sizeof(four));
    }
  }

  __device__ void normalise(float2 mean_squares) {
    const bool own = norm().present() && !is_value();
    if (op_.rules.layer_norm) {
      const float centre = mean([](float x) { return x; });
      if (own) for_each([&](float& x) { x -= centre; });
    }
    float mean_square = is_query() ? mean_squares.x : mean_squares.y;
    if (!op_.rules.norms_span_heads) mean_square = mean([](float x) { return x * x; });
    if (!own) return;
    const float factor = rsqrtf(mean_square + op_.base.epsilon);
    const Matrix& bias = is_query() ? op_.query_bias : op_.key_bias;
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) {
      Slot& slot = slots_[i / 2];
      float biases[4] = {};
      if (bias.present()) load_parameters(bias, slot, i % 2, biases);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        slot.x[i % 2][j] = fmaf(slot.x[i % 2][j], factor * slot.gains[i % 2][j], biases[j]);
      }
    }
  }

  __device__ void rotate_pairs() {
#pragma unroll
    for (Slot& slot : slots_) {
      if (!slot.rotates) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (op_.rules.interleaved) {
          rotate(slot.x[i / 2][i % 2 * 2], slot.x[i / 2][i % 2 * 2 + 1], slot.angles[0][i],
                 slot.angles[1][i]);
        } else {
          rotate(slot.x[0][i], slot.x[1][i], slot.angles[0][i], slot.angles[1][i]);
        }
      }
    }
  }

  __device__ void store(float factor, std::byte* page, int cache_index) {
    const Batch& batch = op_.base.batch;
    const KvCache& cache = op_.base.cache;
    const int width = op_.base.shape.head_dim;
    Matrix out{op_.queries.at(blockIdx.x, head_ * width), op_.queries.dtype, 1, width};
    if (is_query()) {
      const QueryTemperature& temperature = op_.rules.temperature;
      if (temperature.scale != 0) factor = temperature.at(batch.positions[blockIdx.x]);
    } else {
      const int line = ((head_ - op_.base.shape.heads) << batch.page_shift) +
                       (cache_index & (batch.page_tokens() - 1));
      out = {page + line * width * size_of(cache.dtype), cache.dtype, 1, width};
      if (cache.dtype == DType::kFp8) {
        factor *= __frcp_rn(is_value() ? cache.value_scale : cache.key_scale);
      }
    }
    for_each([&](float& x) { x *= factor; });
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) {
      const Slot& slot = slots_[i / 2];
      linear::store_values(slot.x[i % 2], out.col_range(slot.cols[i % 2], slot.counts[i % 2]), 0,
                           0);
    }
    for (int col = size() + 4 * lane(); col < width; col += 4 * lanes_) {
      ptx::store_4(out.data, col, out.dtype, {});
    }
  }

  const PrepareHeads& op_;
  int head_;
  int lanes_;
  Slot slots_[kSlots];
};

// A block has part of one row, or all of it if it must sum the row's squares. 1 << lane_shift lanes
// share a head.
template <int kSlots>
__global__ void __launch_bounds__(kRowThreads)
    prepare_heads_kernel(const __grid_constant__ PrepareHeads op, int lane_shift) {
  release_next_kernel();
  const Batch& batch = op.base.batch;
  const int row = blockIdx.x;
  const int cache_index = batch.cache_index[row];
  if (cache_index < 0) return wait_for_previous_kernel();
  auto* page = batch.page<std::byte>(batch.spans[batch.row_spans[row]], op.base.cache.state,
                                     cache_index >> batch.page_shift);
  asm volatile("" : "+l"(page));  // ties the look-up to this side of the wait
  float2 mean_squares{};
  if (op.rules.norms_span_heads) {
    wait_for_previous_kernel();
    mean_squares = op.mean_squares.present()
                       ? *op.mean_squares.at<float2>(row)
                       : row_mean_squares(op.normed_part(0), op.normed_part(1), row);
  }
#pragma unroll 1
  for (int first = blockIdx.y * blockDim.x; first >> lane_shift < op.head_count();
       first += gridDim.y * blockDim.x) {
    HeadShare<kSlots> share(op, (first + threadIdx.x) >> lane_shift, lane_shift);
    wait_for_previous_kernel();
    share.prepare(mean_squares, page, cache_index);
  }
}

__global__ void __launch_bounds__(kRowThreads)
    mean_squares_kernel(const __grid_constant__ MeanSquares op) {
  release_next_kernel();
  wait_for_previous_kernel();
  const float2 means = row_mean_squares(op.parts[0], op.parts[1], blockIdx.x);
  if (threadIdx.x > 0) return;
  *op.out.at<float2>(blockIdx.x) = {op.factor * means.x, op.factor * means.y};
}

// A thread has four elements of a row.
__global__ void __launch_bounds__(kHeadThreads)
    finish_heads_kernel(const __grid_constant__ FinishHeads op, int size, int padding) {
  release_next_kernel();
  const int row = blockIdx.x;
  const int col = 4 * (blockIdx.y * kHeadThreads + threadIdx.x);
  const int head = col / size;
  wait_for_previous_kernel();
  if (head >= op.heads) return;
  const bool per_head = op.gate.cols == op.heads;
  const uint2 words = *op.in.at<uint2>(row, col + head * padding);
  float gates[4] = {};
  if (op.gate.present()) linear::load_values(op.gate, row, per_head ? head : col, gates);
  float weights[4] = {1, 1, 1, 1};
  if (op.weight.present()) linear::load_values(op.weight, 0, col, weights);
  const float4 x = ptx::widen_4(words, op.in.dtype);
  const float factor = op.row_factor(row);
  const auto finish = [&](float value, int i) {
    value *= factor * weights[i];
    return op.gate.present() ? op.gated(value, per_head ? gates[0] : gates[i]) : value;
  };
  ptx::store_4(op.out.at(row), col, op.out.dtype,
               {finish(x.x, 0), finish(x.y, 1), finish(x.z, 2), finish(x.w, 3)});
}

}  // namespace
}  // namespace attention

void run_cuda(const PrepareHeads& op, CudaStream& stream) {
  using namespace attention;
  validate(op);
  require_half_type(op.base.qkv.dtype, PrepareHeads::kName);
  // The plain kernel is faster, and can also normalise values.
  PrepareHeads rest = op;
  rest.rules.value_epsilon = 0;
  if (op.rules.value_epsilon > 0 && rest.plain() && op.base.query_norm.present() &&
      op.queries.data == op.base.qkv.data) {
    return launch_rope_and_cache(op.base, op.rules.value_epsilon, stream);
  }
  const int pairs = static_cast<int>(op.base.angles.cols / 2);
  const int slots =
      std::max(ceil_div(pairs, 4) + ceil_div(op.key_dim - 2 * pairs, 8), ceil_div(op.value_dim, 8));
  const int lane_shift = std::bit_width(static_cast<unsigned>(std::min(slots, 32) - 1));
  const bool sums = op.rules.norms_span_heads && !op.mean_squares.present();
  const int blocks = sums ? 1 : ceil_div(op.head_count() << lane_shift, kHeadThreads);
  launch(slots <= 32 ? prepare_heads_kernel<1> : prepare_heads_kernel<kMostSlots>,
         {.blocks = dim3(op.base.batch.rows, blocks),
          .threads = sums ? kRowThreads : kHeadThreads,
          .pdl = true},
         stream, op, lane_shift);
}

void run_cuda(const MeanSquares& op, CudaStream& stream) {
  require_half_type(op.parts[0].dtype, MeanSquares::kName);
  launch(attention::mean_squares_kernel,
         {.blocks = dim3(op.out.rows), .threads = attention::kRowThreads, .pdl = true}, stream, op);
}

void run_cuda(const FinishHeads& op, CudaStream& stream) {
  validate(op);
  require_half_type(op.in.dtype, FinishHeads::kName);
  const int size = static_cast<int>(op.out.cols / op.heads);
  launch(attention::finish_heads_kernel,
         {.blocks = dim3(op.out.rows, ceil_div(op.out.cols / 4, attention::kHeadThreads)),
          .threads = attention::kHeadThreads,
          .pdl = true},
         stream, op, size, static_cast<int>(op.in.cols / op.heads) - size);
}

}  // namespace tokenmill
