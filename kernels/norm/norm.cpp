#include "kernels/norm/norm.h"

#include "base/error.h"

namespace tokenmill {

void validate(const NormOp& op) {
  const Matrix& in = op.residual;
  require_activation(op.out, op.gather != nullptr ? op.out.values.rows : in.rows, in.cols, in.dtype,
                     NormOp::kName);
  require_matrix(op.weight, 1, in.cols, in.dtype, NormOp::kName, "the weight");
  if (op.quantised.values.present()) {
    require(op.out.scaling == Scaling::kNone, "norm: only one of its outputs can be quantised");
    require_activation(op.quantised, op.out.values.rows, in.cols, in.dtype, NormOp::kName);
  }
  if (op.bias.present()) {
    require(op.layer_norm, "norm: only LayerNorm has a bias");
    require_matrix(op.bias, 1, in.cols, in.dtype, NormOp::kName, "the bias");
  }
  if (op.delta.present()) {
    require_matrix(op.delta, in.rows, in.cols, in.dtype, NormOp::kName, "delta");
  }
}

void validate(const AddNormed& op) {
  const Matrix& x = op.residual;
  require(x.dtype != DType::kFp8 && op.parts[0].present(),
          "add_normed: it needs a first part, and a residual that is not FP8");
  for (const Matrix& part : op.parts) {
    if (part.present()) require_matrix(part, x.rows, x.cols, x.dtype, AddNormed::kName, "a part");
  }
  for (const RmsNorm& norm : {op.norms[0], op.norms[1], op.of_sum}) {
    if (!norm.weight.present()) continue;
    require_matrix(norm.weight, 1, x.cols, x.dtype, AddNormed::kName, "a weight");
  }
}

}  // namespace tokenmill
