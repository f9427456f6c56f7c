#include "kernels/moe/report_routes.h"

#include <algorithm>

#include "kernels/common/cuda/launch.cuh"

namespace tokenmill {
namespace {

// The blocks along y share a span.
__global__ void report_routes_kernel(const __grid_constant__ ReportRoutes op) {
  op.copy_share(blockIdx.x, blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
}

}  // namespace

void run_cuda(const ReportRoutes& op, CudaStream& stream) {
  const int spans = op.batch.span_count;
  const int sharers = std::clamp(2 * stream.gpu().sms / std::max(spans, 1), 1, 64);
  launch(report_routes_kernel, {.blocks = dim3(spans, sharers), .threads = 256}, stream, op);
}

}  // namespace tokenmill
