#include "base/error.h"
#include "kernels/convert.h"
#include "kernels/embed.h"
#include "kernels/fill_random.h"
#include "kernels/gemm.h"
#include "kernels/rms_norm.h"
#include "kernels/swiglu.h"

namespace tokenmill {

void require_gemm_library() { fail<DeviceError>("the linear ops have no GPU kernels yet"); }
bool can_fuse_cuda(const Gemm& /*op*/, CudaStream& /*stream*/) { return false; }
void run_cuda(const Gemm& /*op*/, CudaStream& /*stream*/) { require_gemm_library(); }
void run_cuda(const RmsNormOp& /*op*/, CudaStream& /*stream*/) { require_gemm_library(); }
void run_cuda(const SwiGlu& /*op*/, CudaStream& /*stream*/) { require_gemm_library(); }
void run_cuda(const Convert& /*op*/, CudaStream& /*stream*/) { require_gemm_library(); }
void run_cuda(const Embed& /*op*/, CudaStream& /*stream*/) { require_gemm_library(); }
void run_cuda(const FillRandom& /*op*/, CudaStream& /*stream*/) { require_gemm_library(); }

}  // namespace tokenmill
