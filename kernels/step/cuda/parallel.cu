#include "kernels/step/parallel.h"

#include "kernels/common/cuda/items.cuh"

namespace tokenmill {

void run_cuda(const LocalIds& op, CudaStream& stream) { launch_items(op, stream); }
void run_cuda(const AdvanceSlots& op, CudaStream& stream) { launch_items(op, stream); }

}  // namespace tokenmill
