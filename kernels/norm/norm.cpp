#include "kernels/norm/norm.h"

#include "base/error.h"

namespace tokenmill {

void validate(const NormOp& op) {
  const Matrix& in = op.residual;
  require_activation(op.out, op.gather != nullptr ? op.out.values.rows : in.rows, in.cols, in.dtype,
                     NormOp::kName);
  require_matrix(op.weight, 1, in.cols, in.dtype, NormOp::kName, "the weight");
  if (op.bias.present()) {
    require(op.layer_norm, "norm: only LayerNorm has a bias");
    require_matrix(op.bias, 1, in.cols, in.dtype, NormOp::kName, "the bias");
  }
  if (op.delta.present()) {
    require_matrix(op.delta, in.rows, in.cols, in.dtype, NormOp::kName, "delta");
  }
}

}  // namespace tokenmill
