#pragma once

#include "kernels/common/cuda/launch.cuh"

// Runs an op that is a list of independent items, with a thread for each.

namespace tokenmill {

constexpr int kItemThreads = 256;

template <class Op>
__global__ void item_kernel(const Op op) {
  const auto item = static_cast<int>(blockIdx.x * kItemThreads + threadIdx.x);
  if (item < op.items()) op.run_item(item);
}

template <class Op>
void launch_items(const Op& op, CudaStream& stream) {
  launch(item_kernel<Op>,
         {.blocks = dim3(ceil_div(op.items(), kItemThreads)), .threads = kItemThreads}, stream, op);
}

}  // namespace tokenmill
