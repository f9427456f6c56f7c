#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/rows.cuh"
#include "kernels/tower/tower.h"

// A block per row, whose threads take chunks of it in turn.

namespace tokenmill::linear {
namespace {

__global__ void blend_rows_kernel(const __grid_constant__ BlendRows op) {
  const std::int64_t row = blockIdx.x;
  for (int col = threadIdx.x * kChunk; col < op.out.cols; col += blockDim.x * kChunk) {
    Chunk sums = {};
    if (op.adds) load_values(op.out, row, col, sums);
    for (int tap = 0; tap < op.taps; ++tap) {
      if (op.id_of(row, tap) < 0) continue;
      Chunk values;
      load_values(op.table, op.id_of(row, tap), col, values);
      const float weight = op.factor * op.weight_of(row, tap);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] += weight * values[i];
    }
    store_values(sums, op.out, row, col);
  }
}

__global__ void adjust_columns_kernel(const __grid_constant__ AdjustColumns op) {
  for (int col = threadIdx.x * kChunk; col < op.out.cols; col += blockDim.x * kChunk) {
    Chunk values;
    load_values(op.in, blockIdx.x, col, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (col + i < op.out.cols) values[i] = op.apply(values[i], col + i);
    }
    store_values(values, op.out, blockIdx.x, col);
  }
}

}  // namespace
}  // namespace tokenmill::linear

namespace tokenmill {

void run_cuda(const BlendRows& op, CudaStream& stream) {
  launch(linear::blend_rows_kernel,
         {.blocks = dim3(op.out.rows), .threads = linear::threads_for_row(op.out.cols, 1, 256)},
         stream, op);
}

void run_cuda(const AdjustColumns& op, CudaStream& stream) {
  launch(linear::adjust_columns_kernel,
         {.blocks = dim3(op.out.rows), .threads = linear::threads_for_row(op.out.cols, 1, 256)},
         stream, op);
}

}  // namespace tokenmill
