// A block per row.

#include "kernels/cuda/linear/values.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/latent.h"

namespace tokenmill {
namespace latent {
namespace {

constexpr int kCacheThreads = kMaxLatentRank / 4;

template <class T>
__global__ void __launch_bounds__(kCacheThreads)
    cache_latent_kernel(const __grid_constant__ CacheLatent op) {
  release_next_kernel();
  wait_for_previous_kernel();
  const Batch& batch = op.batch;
  const LatentShape& shape = op.shape;
  const int row = blockIdx.x;
  const int position = batch.positions[row];
  if (position < 0) return;
  T* line =
      latent_line<T>(batch, batch.spans[batch.row_spans[row]], op.cache, shape.line(), position);

  const int col = 4 * threadIdx.x;
  float values[4] = {};
  float gains[4] = {};
  if (col < shape.rank) {
    linear::unpack(linear::read_packed<4>(op.latent.at<T>(row, col)), values);
    linear::unpack(linear::read_packed<4>(op.norm.at<T>(0, col)), gains);
  }
  float squares = 0;
  for (const float value : values) squares += value * value;
  squares = lane_sum(squares);
  __shared__ float warp_squares[kCacheThreads / 32];
  if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  for (const float part : warp_squares) squares += part;
  const float scale = rsqrtf(squares / static_cast<float>(shape.rank) + op.epsilon);
  for (int i = 0; i < 4; ++i) values[i] = values[i] * scale * gains[i];
  if (col < shape.rank) linear::write_packed(linear::pack<T>(values), line + col);

  // The key is one more head.
  const int half = shape.rope_dim / 2;
  const int head_width = static_cast<int>(op.projected.cols) / shape.heads;
  const float* angles = op.angles.at<float>(row);
  for (int index = threadIdx.x; index < (shape.heads + 1) * half; index += kCacheThreads) {
    const int head = index / half;
    const int i = index % half;
    const bool is_key = head == shape.heads;
    const T* from = is_key ? op.latent.at<T>(row, shape.rank)
                           : op.projected.at<T>(row, (head + 1) * head_width - shape.rope_dim);
    T* to = (is_key ? line : op.queries.at<T>(row, head * shape.line())) + shape.rank;
    const auto low = static_cast<float>(from[op.interleaved ? 2 * i : i]);
    const auto high = static_cast<float>(from[op.interleaved ? 2 * i + 1 : i + half]);
    const float cosine = angles[i];
    const float sine = angles[i + half];
    to[i] = static_cast<T>(low * cosine - high * sine);
    to[i + half] = static_cast<T>(high * cosine + low * sine);
  }
}

}  // namespace
}  // namespace latent

void run_cuda(const CacheLatent& op, CudaStream& stream) {
  validate(op);
  with_half_type(op.latent.dtype, CacheLatent::kName, [&]<class T>(T) {
    launch(latent::cache_latent_kernel<T>,
           {.blocks = dim3(op.batch.rows), .threads = latent::kCacheThreads, .dependent = true},
           stream, op);
  });
}

}  // namespace tokenmill
