#include "kernels/pointwise.h"

#include "base/error.h"

namespace tokenmill {

void validate(const Pointwise& op) {
  const auto fits = [&](const Matrix& matrix) {
    return matrix.rows == op.out.rows && matrix.cols == op.out.cols && matrix.dtype != DType::kFp8;
  };
  const bool binary = op.formula == Formula::kSigmoidGate || op.formula == Formula::kAdd;
  require(fits(op.out) && fits(op.in) && (binary ? fits(op.other) : !op.other.present()),
          "pointwise: the formula takes {} of [{}, {}], not in FP8",
          binary ? "two inputs" : "one input", op.out.rows, op.out.cols);
}

}  // namespace tokenmill
