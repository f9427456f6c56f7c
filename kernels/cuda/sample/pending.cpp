#include "base/error.h"
#include "kernels/sample.h"

namespace tokenmill {

void run_cuda(const Sample& /*op*/, CudaStream& /*stream*/) {
  fail<DeviceError>("sample: this build has no GPU kernel for it");
}

}  // namespace tokenmill
