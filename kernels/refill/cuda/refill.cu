#include "kernels/common/cuda/rows.cuh"
#include "kernels/refill/refill.h"

namespace tokenmill {
namespace refill {
namespace {

using linear::kChunk;
constexpr int kThreads = 256;
constexpr int kTile = 32;

// In these two, a block has a part of one row and a thread has a chunk.
dim3 chunk_blocks(const Matrix& matrix) {
  return dim3(matrix.rows, ceil_div(matrix.cols, kThreads * kChunk));
}
__device__ std::int64_t chunk_start() { return (blockIdx.y * kThreads + threadIdx.x) * kChunk; }

__global__ void raise_to_largest_kernel(const __grid_constant__ RaiseToLargest op) {
  const std::int64_t col = chunk_start();
  linear::Chunk values;
  linear::load_values(op.in, blockIdx.x, col, values);
  const float most = lane_max<kScaleBlock / kChunk>(linear::largest_magnitude(values, 0));
  if (col >= op.in.cols || col % kScaleBlock != 0) return;
  // Magnitudes order as integers. A stale look costs only a needless atomic.
  float* entry = op.largest.values + op.largest.index(blockIdx.x, col);
  if (*entry < most) atomicMax(reinterpret_cast<unsigned*>(entry), __float_as_uint(most));
}

__global__ void divide_to_fp8_kernel(const __grid_constant__ DivideToFp8 op) {
  const std::int64_t col = chunk_start();
  if (col >= op.in.cols) return;
  linear::Chunk values;
  linear::load_values(op.in, blockIdx.x, col, values);
  const float scale = op.scales.values[op.scales.index(blockIdx.x, col)];
#pragma unroll
  for (float& value : values) value = scale > 0 ? __fdiv_rn(value, scale) : 0;
  linear::store_values(values, op.out, blockIdx.x, col);
}

template <class Element>
__global__ void transpose_kernel(const __grid_constant__ Transpose op) {
  __shared__ Element tile[kTile][kTile + 1];
  const std::int64_t row = std::int64_t{blockIdx.x} * kTile;
  const std::int64_t col = std::int64_t{blockIdx.y} * kTile;
  const int lane = threadIdx.x % kTile;
  for (int i = threadIdx.x / kTile; i < kTile; i += kThreads / kTile) {
    if (col + i >= op.out.cols || row + lane >= op.out.rows) continue;
    tile[i][lane] = *op.in.at<const Element>(col + i, (row + lane) * op.step);
  }
  __syncthreads();
  for (int i = threadIdx.x / kTile; i < kTile; i += kThreads / kTile) {
    if (row + i >= op.out.rows || col + lane >= op.out.cols) continue;
    *op.out.at<Element>(row + i, col + lane) = tile[lane][i];
  }
}

}  // namespace
}  // namespace refill

void run_cuda(const RaiseToLargest& op, CudaStream& stream) {
  launch(refill::raise_to_largest_kernel,
         {.blocks = refill::chunk_blocks(op.in), .threads = refill::kThreads}, stream, op);
}

void run_cuda(const DivideToFp8& op, CudaStream& stream) {
  launch(refill::divide_to_fp8_kernel,
         {.blocks = refill::chunk_blocks(op.in), .threads = refill::kThreads}, stream, op);
}

void run_cuda(const CopyRows& op, CudaStream& stream) {
  const int element = size_of(op.in.dtype);
  check_cuda(
      cudaMemcpy2DAsync(op.out.data, op.out.stride * element, op.in.data, op.in.stride * element,
                        op.in.cols * element, op.in.rows, cudaMemcpyDefault, stream.handle()),
      "copying rows");
}

void run_cuda(const Transpose& op, CudaStream& stream) {
  const int element = size_of(op.in.dtype);
  const auto kernel = element == 1   ? refill::transpose_kernel<std::uint8_t>
                      : element == 2 ? refill::transpose_kernel<std::uint16_t>
                                     : refill::transpose_kernel<std::uint32_t>;
  const dim3 tiles(ceil_div(op.out.rows, refill::kTile), ceil_div(op.out.cols, refill::kTile));
  launch(kernel, {.blocks = tiles, .threads = refill::kThreads}, stream, op);
}

}  // namespace tokenmill
