// A thread has one item.

#include "kernels/parallel.h"

#include "kernels/cuda/launch.cuh"

namespace tokenmill {
namespace {

constexpr int kItemThreads = 128;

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

}  // namespace

void run_cuda(const LocalIds& op, CudaStream& stream) { launch_items(op, stream); }
void run_cuda(const AdvanceSlots& op, CudaStream& stream) { launch_items(op, stream); }

}  // namespace tokenmill
