// A thread has 8 columns of one row.

#include "kernels/pointwise/pointwise.h"

#include "kernels/common/cuda/values.cuh"

namespace tokenmill {
namespace {

constexpr int kPointwiseThreads = 256;
constexpr int kPointwiseCols = 8;

__global__ void __launch_bounds__(kPointwiseThreads)
    pointwise_kernel(const __grid_constant__ Pointwise op) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int col = static_cast<int>(blockIdx.y * kPointwiseThreads + threadIdx.x) * kPointwiseCols;
  if (col >= op.out.cols) return;
  float values[kPointwiseCols];
  float others[kPointwiseCols] = {};
  linear::load_values(op.in, blockIdx.x, col, values);
  if (op.other.present()) linear::load_values(op.other, blockIdx.x, col, others);
#pragma unroll
  for (int i = 0; i < kPointwiseCols; ++i) values[i] = op.apply(values[i], others[i]);
  linear::store_values(values, op.out, blockIdx.x, col);
}

}  // namespace

void run_cuda(const Pointwise& op, CudaStream& stream) {
  validate(op);
  const dim3 blocks(op.out.rows, ceil_div(op.out.cols, kPointwiseThreads * kPointwiseCols));
  launch(pointwise_kernel, {.blocks = blocks, .threads = kPointwiseThreads, .pdl = true}, stream,
         op);
}

}  // namespace tokenmill
