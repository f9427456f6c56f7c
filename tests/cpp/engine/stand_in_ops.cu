#include "kernels/common/cuda/launch.cuh"
#include "stand_in_ops.h"

namespace tokenmill {
namespace {

template <class Op>
__global__ void each_span_kernel(const Op op) {
  op.run_span(static_cast<int>(blockIdx.x));
}

template <class Op>
void launch_each_span(const Op& op, CudaStream& stream) {
  launch(each_span_kernel<Op>, {.blocks = dim3(op.batch.span_count), .threads = 1}, stream, op);
}

}  // namespace

void run_cuda(const StirTokens& op, CudaStream& stream) { launch_each_span(op, stream); }
void run_cuda(const FollowScript& op, CudaStream& stream) { launch_each_span(op, stream); }

}  // namespace tokenmill
