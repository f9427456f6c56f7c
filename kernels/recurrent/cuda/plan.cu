#include "kernels/common/cuda/launch.cuh"
#include "kernels/recurrent/plan.h"

namespace tokenmill {
namespace recurrent {
namespace {

constexpr int kPlanThreads = 256;

// One block. Not a PDL launch, so the batch is final for every kernel that comes after it.
__global__ void __launch_bounds__(kPlanThreads)
    plan_kernel(const __grid_constant__ PlanRecurrence op) {
  std::int32_t* long_spans = op.plan.long_spans;
  if (threadIdx.x == 0) long_spans[0] = 0;
  __syncthreads();
  for (int index = threadIdx.x; index < op.batch.span_count; index += kPlanThreads) {
    const RecurrentSpan span = op.advance(index);
    op.plan.spans[index] = span;
    if (span.is_long()) long_spans[1 + atomicAdd(long_spans, 1)] = index;
  }
}

}  // namespace
}  // namespace recurrent

void run_cuda(const PlanRecurrence& op, CudaStream& stream) {
  launch(recurrent::plan_kernel, {.blocks = 1, .threads = recurrent::kPlanThreads}, stream, op);
}

}  // namespace tokenmill
