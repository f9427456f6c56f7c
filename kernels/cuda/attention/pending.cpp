#include "base/error.h"
#include "kernels/attention.h"
#include "kernels/rope.h"

namespace tokenmill {

void run_cuda(const RopeAngles&, CudaStream&) { fail("rope_angles has no GPU kernel yet"); }
void run_cuda(const RopeAndCache&, CudaStream&) { fail("rope_and_cache has no GPU kernel yet"); }
void run_cuda(const PlanAttention&, CudaStream&) { fail("plan_attention has no GPU kernel yet"); }
void run_cuda(const PagedAttention&, CudaStream&) { fail("attention has no GPU kernel yet"); }

}  // namespace tokenmill
