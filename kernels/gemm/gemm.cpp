#include "kernels/gemm/gemm.h"

#include "base/error.h"

namespace tokenmill {

void validate(const Gemm& op) {
  const Matrix& x = op.x.values;
  const Matrix& weight = op.weight.values;
  const Matrix& out = op.out.values;
  const bool gated = op.epilogue == Epilogue::kGlu;
  require_operand(op.x, x.rows, weight.cols, Gemm::kName, "x");
  require_operand(op.weight, weight.rows, weight.cols, Gemm::kName, "the weight");
  require_operand(op.out, x.rows, gated ? weight.rows / 2 : weight.rows, Gemm::kName, "out");
  require(x.dtype == weight.dtype, "gemm: x is {}, and the weight is {}", name_of(x.dtype),
          name_of(weight.dtype));
  const int multiple = x.dtype == DType::kFp8 ? 16 : 8;
  require(x.cols > 0 && x.cols % multiple == 0, "gemm: {} inputs are not a multiple of {}", x.cols,
          multiple);
  require(!gated || weight.rows % 2 == 0, "gemm: a gate cannot halve {} outputs", weight.rows);
  require(!gated || op.activation.is_sigmoidal(), "gemm: it fuses only SiLU and tanh-GELU");
  require(out.dtype != DType::kFp8 || (gated && op.out.scaling == Scaling::kTensor),
          "gemm: only a gate with a static scale writes FP8");
  require(op.x.scaling != Scaling::kBlock && op.weight.scaling != Scaling::kGroup &&
              (op.x.scaling == Scaling::kGroup) == (op.weight.scaling == Scaling::kBlock),
          "gemm: group scales on x go with block scales on the weight, and with nothing else");
  if (op.bias.present()) {
    const DType dtype = out.dtype == DType::kFp8 ? op.bias.dtype : out.dtype;
    require_matrix(op.bias, 1, weight.rows, dtype, Gemm::kName, "the bias");
  }
}

bool can_fuse(const Gemm& op, Stream& stream) {
  if (op.epilogue == Epilogue::kStore) return true;
  // The CPU matches the unfused ops by rounding to the type between them, which FP8 does not name.
  if (stream.kind() == DeviceKind::kCpu) return op.out.values.dtype != DType::kFp8;
  if constexpr (kHasCuda) return can_fuse_cuda(op, as_cuda(stream));
  return false;
}

#ifndef TOKENMILL_CUDA
void require_gemm_library() { fail<DeviceError>("this build has no GPU back end"); }
#endif

}  // namespace tokenmill
