#include "kernels/common/cuda/launch.cuh"
#include "kernels/common/cuda/rows.cuh"
#include "kernels/tower/cut_patches.h"

namespace tokenmill::linear {
namespace {

// A block per patch, whose threads take chunks of it in turn.
__global__ void cut_patches_kernel(const __grid_constant__ CutPatches op) {
  const std::uint8_t* corner = op.corner_of(static_cast<int>(blockIdx.x));
  for (int col = threadIdx.x * kChunk; col < op.out.cols; col += blockDim.x * kChunk) {
    Chunk values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = op.value_of(corner, col + i);
    store_values(values, op.out, blockIdx.x, col);
  }
}

}  // namespace
}  // namespace tokenmill::linear

namespace tokenmill {

void run_cuda(const CutPatches& op, CudaStream& stream) {
  launch(linear::cut_patches_kernel,
         {.blocks = dim3(op.out.rows), .threads = linear::threads_for_row(op.out.cols, 1, 256)},
         stream, op);
}

}  // namespace tokenmill
