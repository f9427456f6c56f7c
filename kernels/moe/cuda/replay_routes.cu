#include "kernels/moe/replay_routes.h"

#include "kernels/common/cuda/items.cuh"

namespace tokenmill {

void run_cuda(const ReplayRoutes& op, CudaStream& stream) { launch_items(op, stream); }

}  // namespace tokenmill
