#include "kernels/attention/rope.h"

#include <bit>

#include "kernels/attention/cuda/rope_launch.h"
#include "kernels/attention/cuda/rotate.cuh"
#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/ptx.cuh"
#include "kernels/common/cuda/warp.cuh"

namespace tokenmill {
namespace attention {
namespace {

using namespace ptx;

constexpr int kRopeThreads = 128;

// Not a PDL launch, and it publishes its writes before it ends. So the batch and the angles
// are final for every kernel that comes after it.
__global__ void rope_angles_kernel(RopeAngles op) {
  if (op.batch.rope_position(blockIdx.x, 0) < 0) return;
  const int half = static_cast<int>(op.out.cols / 2);
  auto* out = op.out.at<float>(blockIdx.x);
  const bool is_long = op.is_long(blockIdx.x);
  const float* frequencies = is_long ? op.long_frequencies : op.frequencies;
  const float factor = is_long ? op.long_factor : op.factor;
  for (int i = threadIdx.x; i < half; i += blockDim.x) {
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(op.position(blockIdx.x, i)) * frequencies[i], &sine, &cosine);
    out[i] = cosine * factor;
    out[i + half] = sine * factor;
  }
  __threadfence();
}

__device__ void unpack_4(uint2 words, DType dtype, float (&values)[4]) {
  const float4 four = widen_4(words, dtype);
  memcpy(values, &four, sizeof(four));
}

__device__ void load_gains(const Matrix& weights, int first, float (&gains)[4]) {
  if (weights.dtype != DType::kF32)
    return unpack_4(*weights.at<uint2>(0, first), weights.dtype, gains);
#pragma unroll
  for (int i = 0; i < 4; ++i) gains[i] = *weights.at<float>(0, first + i);
}

// A block has part of one row. 1 << lane_shift lanes share a head, each with four of its pairs.
template <int kHeads>
__global__ void __launch_bounds__(kRopeThreads)
    rope_and_cache_kernel(const __grid_constant__ RopeAndCache op, int lane_shift,
                          float value_epsilon) {
  release_next_kernel();
  const Batch& batch = op.batch;
  const int row = blockIdx.x;
  const int cache_index = batch.cache_index[row];
  const int span = batch.row_spans[row];
  std::byte* page = nullptr;
  if (cache_index >= 0) {
    page =
        batch.page<std::byte>(batch.spans[span], op.cache.state, cache_index >> batch.page_shift);
  }

  const int size = op.shape.head_dim;
  const int half = size / 2;
  const int col = 4 * (threadIdx.x & ((1 << lane_shift) - 1));
  // Lanes beyond the rotated pairs share out the rest of the head.
  const int pairs = static_cast<int>(op.angles.cols / 2);
  const bool rotates = col < pairs;
  const int cols[2] = {rotates ? col : col + pairs, col + (rotates ? pairs : half)};
  const int first_value = op.shape.heads + op.shape.kv_heads;
  const int head_count = col < half ? first_value + op.shape.kv_heads : 0;
  const auto head_of = [&](int i) -> int {
    return ((blockIdx.y * kHeads + i) * kRopeThreads + threadIdx.x) >> lane_shift;
  };
  auto* qkv = op.qkv.at<std::uint16_t>(row);
  const float* angles = op.angles.at<float>(row, min(col, pairs - 4));
  const float4 cos4 = *reinterpret_cast<const float4*>(angles);
  const float4 sin4 = *reinterpret_cast<const float4*>(angles + pairs);
  float early_gains[2][4] = {};
  if (const Matrix& weights = head_of(0) < op.shape.heads ? op.query_norm : op.key_norm;
      kHeads == 1 && weights.present() && head_count > 0) {
    load_gains(weights, cols[0], early_gains[0]);
    load_gains(weights, cols[1], early_gains[1]);
  }
  // Ties the look-up to this side of the wait, where it costs nothing.
  asm volatile("" : "+l"(page));
  wait_for_previous_kernel();
  if (cache_index < 0) return;
  uint2 words[kHeads][2] = {};
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (head_of(i) >= head_count) continue;
    words[i][0] = *reinterpret_cast<const uint2*>(qkv + head_of(i) * size + cols[0]);
    words[i][1] = *reinterpret_cast<const uint2*>(qkv + head_of(i) * size + cols[1]);
  }
  const float cosines[4] = {cos4.x, cos4.y, cos4.z, cos4.w};
  const float sines[4] = {sin4.x, sin4.y, sin4.z, sin4.w};

#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const int head = head_of(i);
    float x[2][4];
    unpack_4(words[i][0], op.qkv.dtype, x[0]);
    unpack_4(words[i][1], op.qkv.dtype, x[1]);
    if (op.query_norm.present() || op.key_norm.present()) {
      float squares = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) squares += x[j / 4][j % 4] * x[j / 4][j % 4];
      for (int step = 1; step < 1 << lane_shift; step *= 2) {
        squares += __shfl_xor_sync(kAllLanes, squares, step);
      }
      const Matrix& weights = head < op.shape.heads ? op.query_norm : op.key_norm;
      if (weights.present() && head < min(first_value, head_count)) {
        const float scale = rsqrtf(squares / static_cast<float>(size) + op.epsilon);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          float gains[4];
          if (kHeads > 1) load_gains(weights, cols[j], gains);
#pragma unroll
          for (int k = 0; k < 4; ++k)
            x[j][k] *= scale * (kHeads > 1 ? gains[k] : early_gains[j][k]);
        }
      } else if (value_epsilon > 0 && head >= first_value) {
        const float scale = rsqrtf(squares / static_cast<float>(size) + value_epsilon);
#pragma unroll
        for (int j = 0; j < 8; ++j) x[j / 4][j % 4] *= scale;
      }
    }
    if (head >= head_count) continue;
    if (head < first_value && rotates) {
#pragma unroll
      for (int j = 0; j < 4; ++j) rotate(x[0][j], x[1][j], cosines[j], sines[j]);
    }
    const bool cached = head >= op.shape.heads;
    const DType dtype = cached ? op.cache.dtype : op.qkv.dtype;
    const int line = cached ? ((head - op.shape.heads) << batch.page_shift) +
                                  (cache_index & (batch.page_tokens() - 1))
                            : head;
    float scale = 1;
    if (dtype == DType::kFp8) {
      scale = __frcp_rn(head < first_value ? op.cache.key_scale : op.cache.value_scale);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      store_4(cached ? static_cast<void*>(page) : qkv, line * size + cols[j], dtype,
              {x[j][0] * scale, x[j][1] * scale, x[j][2] * scale, x[j][3] * scale});
    }
  }
}

}  // namespace
}  // namespace attention

void run_cuda(const RopeAngles& op, CudaStream& stream) {
  launch(attention::rope_angles_kernel,
         {.blocks = static_cast<unsigned>(op.batch.rows), .threads = 64}, stream, op);
}

void run_cuda(const RopeAndCache& op, CudaStream& stream) {
  attention::launch_rope_and_cache(op, 0, stream);
}

void attention::launch_rope_and_cache(const RopeAndCache& op, float value_epsilon,
                                      CudaStream& stream) {
  check_kv_cache(RopeAndCache::kName, op.shape, op.cache, op.qkv.dtype);
  require_half_type(op.qkv.dtype, RopeAndCache::kName);
  require(op.shape.head_dim <= kMaxPlainHeadDim, "rope_and_cache: heads of {} are too wide",
          op.shape.head_dim);
  const int lane_shift = std::bit_width(static_cast<unsigned>(op.shape.head_dim / 8 - 1));
  const int lanes = (op.shape.heads + 2 * op.shape.kv_heads) << lane_shift;
  // Few rows wait for each instruction, and many for memory.
  constexpr int kMostHeads = 3;
  const bool few = op.batch.rows <= 64;
  const int blocks = ceil_div(lanes, attention::kRopeThreads * (few ? 1 : kMostHeads));
  launch(few ? attention::rope_and_cache_kernel<1> : attention::rope_and_cache_kernel<kMostHeads>,
         {.blocks = dim3(op.batch.rows, blocks), .threads = attention::kRopeThreads, .pdl = true},
         stream, op, lane_shift, value_epsilon);
}

}  // namespace tokenmill
