// A row's first block normalises its latent. In the others a thread rotates one pair of some heads.

#include "kernels/common/cuda/values.cuh"
#include "kernels/common/cuda/warp.cuh"
#include "kernels/mla/mla.h"

namespace tokenmill {
namespace latent {
namespace {

constexpr int kCacheThreads = kMaxLatentRank / 4;
constexpr int kHeadsAtOnce = kCacheThreads / 32;
static_assert(kMaxLatentRopeDim <= 2 * 32);

// These read all that is constant before they wait for the kernel ahead.
template <class T>
__device__ void normalise_latent(const CacheLatent& op, int row, std::byte* line) {
  const int rank = op.shape.rank;
  const int col = 4 * threadIdx.x;
  float values[4] = {};
  float gains[4] = {};
  if (col < rank) linear::unpack(linear::read_packed<4>(op.norm.at<T>(0, col)), gains);
  const float to_stored = op.cache.fp8() ? 1 / op.cache.fp8_scale : 1;
  wait_for_previous_kernel();
  if (col < rank) linear::unpack(linear::read_packed<4>(op.latent.at<T>(row, col)), values);
  float squares = 0;
  for (const float value : values) squares += value * value;
  squares = lane_sum(squares);
  __shared__ float warp_squares[kCacheThreads / 32];
  if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  for (const float part : warp_squares) squares += part;
  const float scale = rsqrtf(squares / static_cast<float>(rank) + op.epsilon) * to_stored;
  for (int i = 0; i < 4; ++i) values[i] = values[i] * scale * gains[i];
  if (col >= rank) return;
  ptx::store_4(line, col, op.cache.latent_type(op.latent.dtype),
               {values[0], values[1], values[2], values[3]});
}

// The key is one more head.
template <class T>
__device__ void rotate_heads(const CacheLatent& op, int row, T* cached_key) {
  const MlaShape& shape = op.shape;
  const int half = shape.rope_dim / 2;
  const int i = threadIdx.x % 32;
  const int head_width = static_cast<int>(op.projected.cols) / shape.heads;
  const float cosine = i < half ? op.angles.at<float>(row)[i] : 0;
  const float sine = i < half ? op.angles.at<float>(row)[i + half] : 0;
  const T* key = op.latent.at<T>(row, shape.rank);
  const T* projected = op.projected.at<T>(row, head_width - shape.rope_dim);
  T* queries = op.queries.at<T>(row);
  const float factor = op.temperature.scale != 0 ? op.temperature.at(op.batch.positions[row]) : 1;
  wait_for_previous_kernel();
  for (int head = (blockIdx.y - 1) * kHeadsAtOnce + threadIdx.x / 32; head <= shape.heads;
       head += (gridDim.y - 1) * kHeadsAtOnce) {
    const bool is_key = head == shape.heads;
    const float own = is_key ? 1 : factor;
#pragma unroll 1
    for (int col = i; own != 1 && col < head_width - shape.rope_dim; col += 32) {
      T& value = *op.projected.at<T>(row, head * head_width + col);
      value = static_cast<T>(static_cast<float>(value) * own);
    }
    if (i >= half) continue;
    const T* from = is_key ? key : projected + head * head_width;
    T* to = is_key ? cached_key : queries + head * shape.line() + shape.rank;
    const auto low = static_cast<float>(from[op.interleaved ? 2 * i : i]);
    const auto high = static_cast<float>(from[op.interleaved ? 2 * i + 1 : i + half]);
    to[i] = static_cast<T>((low * cosine - high * sine) * own);
    to[i + half] = static_cast<T>((high * cosine + low * sine) * own);
  }
}

template <class T>
__global__ void __launch_bounds__(kCacheThreads)
    cache_latent_kernel(const __grid_constant__ CacheLatent op) {
  release_next_kernel();
  const Batch& batch = op.batch;
  const int row = blockIdx.x;
  const int cache_index = batch.cache_index[row];
  if (cache_index < 0) return wait_for_previous_kernel();
  std::byte* line = op.cache.line(batch, batch.spans[batch.row_spans[row]],
                                  op.cache.line_bytes(op.shape, op.latent.dtype), cache_index);
  asm volatile("" : "+l"(line));  // ties the look-up to this side of the wait
  if (blockIdx.y == 0) return normalise_latent<T>(op, row, line);
  rotate_heads(op, row,
               reinterpret_cast<T*>(line + op.cache.latent_bytes(op.shape, op.latent.dtype)));
}

}  // namespace
}  // namespace latent

void run_cuda(const CacheLatent& op, CudaStream& stream) {
  validate(op);
  const int rotators =
      op.batch.rows <= 512 ? ceil_div(op.shape.heads + 1, latent::kHeadsAtOnce) : 1;
  with_half_type(op.latent.dtype, CacheLatent::kName, [&]<class T>(T) {
    launch(latent::cache_latent_kernel<T>,
           {.blocks = dim3(op.batch.rows, 1 + rotators),
            .threads = latent::kCacheThreads,
            .pdl = true},
           stream, op);
  });
}

}  // namespace tokenmill
