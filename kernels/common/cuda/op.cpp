#include "kernels/common/op.h"

#include "device/cuda/cuda_stream.h"

namespace tokenmill {

CudaStream& as_cuda(Stream& stream) { return static_cast<CudaStream&>(stream); }

}  // namespace tokenmill
