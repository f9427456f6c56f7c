#include "kernels/norm/rms_norm.h"

namespace tokenmill {

void validate(const RmsNormOp& op) {
  const Matrix& in = op.residual;
  require_activation(op.out, op.gather != nullptr ? op.out.values.rows : in.rows, in.cols, in.dtype,
                     RmsNormOp::kName);
  require_matrix(op.weight, 1, in.cols, in.dtype, RmsNormOp::kName, "the weight");
  if (op.delta.present()) {
    require_matrix(op.delta, in.rows, in.cols, in.dtype, RmsNormOp::kName, "delta");
  }
}

}  // namespace tokenmill
