// What the ops of the linear family check on every device.

#include "base/error.h"
#include "kernels/convert.h"
#include "kernels/embed.h"
#include "kernels/gemm.h"
#include "kernels/quantise_weights.h"
#include "kernels/rms_norm.h"
#include "kernels/swiglu.h"

namespace tokenmill {
namespace {

void require_matrix(const Matrix& matrix, std::int64_t rows, std::int64_t cols, DType dtype,
                    const char* op, const char* name) {
  require(matrix.rows == rows && matrix.cols == cols && matrix.dtype == dtype,
          "{}: {} is {} [{}, {}], not {} [{}, {}]", op, name, name_of(matrix.dtype), matrix.rows,
          matrix.cols, name_of(dtype), rows, cols);
}

void require_activation(const Operand& out, std::int64_t rows, std::int64_t cols, DType input,
                        const char* op) {
  require_operand(out, rows, cols, op, "out");
  require(input != DType::kFp8, "{}: the input cannot be FP8", op);
  require(out.values.dtype == input || out.values.dtype == DType::kFp8,
          "{}: out is {}, and the input is {}", op, name_of(out.values.dtype), name_of(input));
  require(out.scaling != Scaling::kBlock, "{}: out cannot have block scales", op);
}

}  // namespace

void require_operand(const Operand& operand, std::int64_t rows, std::int64_t cols, const char* op,
                     const char* name) {
  require_matrix(operand.values, rows, cols, operand.values.dtype, op, name);
  const bool scaled = operand.scaling != Scaling::kNone;
  require(scaled == (operand.values.dtype == DType::kFp8),
          "{}: {} is {}; FP8 needs scales, and no other type has them", op, name,
          name_of(operand.values.dtype));
}

void validate(const Gemm& op) {
  const Matrix& x = op.x.values;
  const Matrix& weight = op.weight.values;
  const Matrix& out = op.out.values;
  const bool gated = op.epilogue == Epilogue::kSwiGlu;
  require_operand(op.x, x.rows, weight.cols, Gemm::kName, "x");
  require_operand(op.weight, weight.rows, weight.cols, Gemm::kName, "the weight");
  require_operand(op.out, x.rows, gated ? weight.rows / 2 : weight.rows, Gemm::kName, "out");
  require(x.dtype == weight.dtype, "gemm: x is {}, and the weight is {}", name_of(x.dtype),
          name_of(weight.dtype));
  const int multiple = x.dtype == DType::kFp8 ? 16 : 8;
  require(x.cols > 0 && x.cols % multiple == 0, "gemm: {} inputs are not a multiple of {}", x.cols,
          multiple);
  require(!gated || weight.rows % 2 == 0, "gemm: SwiGLU cannot halve {} outputs", weight.rows);
  require(out.dtype != DType::kFp8 || (gated && op.out.scaling == Scaling::kTensor),
          "gemm: only SwiGLU with a static scale writes FP8");
  require(op.x.scaling != Scaling::kBlock && op.weight.scaling != Scaling::kGroup &&
              (op.x.scaling == Scaling::kGroup) == (op.weight.scaling == Scaling::kBlock),
          "gemm: group scales on x go with block scales on the weight, and with nothing else");
  if (op.bias.present()) {
    const DType dtype = out.dtype == DType::kFp8 ? op.bias.dtype : out.dtype;
    require_matrix(op.bias, 1, weight.rows, dtype, Gemm::kName, "the bias");
  }
}

void validate(const RmsNormOp& op) {
  const Matrix& in = op.residual;
  require_activation(op.out, op.gather != nullptr ? op.out.values.rows : in.rows, in.cols, in.dtype,
                     RmsNormOp::kName);
  require_matrix(op.weight, 1, in.cols, in.dtype, RmsNormOp::kName, "the weight");
  if (op.delta.present()) {
    require_matrix(op.delta, in.rows, in.cols, in.dtype, RmsNormOp::kName, "delta");
  }
}

void validate(const SwiGlu& op) {
  require(op.gate_up.cols % 2 == 0, "swiglu: cannot halve {} columns", op.gate_up.cols);
  require_activation(op.out, op.gate_up.rows, op.gate_up.cols / 2, op.gate_up.dtype, SwiGlu::kName);
}

void validate(const Convert& op) {
  require_operand(op.in, op.in.values.rows, op.in.values.cols, Convert::kName, "in");
  require_operand(op.out, op.in.values.rows, op.in.values.cols, Convert::kName, "out");
  require(op.out.scaling != Scaling::kBlock, "convert: out cannot have block scales");
}

void validate(const QuantiseWeights& op) {
  require_activation(op.out, op.in.rows, op.in.cols, op.in.dtype, QuantiseWeights::kName);
  require(op.out.scaling == Scaling::kRow, "quantise_weights: out must have a scale per row");
}

void validate(const Embed& op) {
  require_matrix(op.out, op.out.rows, op.table.cols, op.table.dtype, Embed::kName, "out");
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
