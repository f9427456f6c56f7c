#include "kernels/pointwise/pointwise.h"

#include "base/error.h"

namespace tokenmill {

void validate(const Pointwise& op) {
  const auto fits = [&](const Matrix& matrix) {
    return matrix.rows == op.out.rows && matrix.cols == op.out.cols && matrix.dtype != DType::kFp8;
  };
  const bool binary = op.formula >= Formula::kAdd;
  require(fits(op.out) && fits(op.in) && (binary ? fits(op.other) : !op.other.present()),
          "pointwise: the formula takes {} of [{}, {}], not in FP8",
          binary ? "two inputs" : "one input", op.out.rows, op.out.cols);
}

void validate(const Glu& op) {
  require(op.gate_up.cols % 2 == 0, "glu: cannot halve {} columns", op.gate_up.cols);
  require_activation(op.out, op.gate_up.rows, op.gate_up.cols / 2, op.gate_up.dtype, Glu::kName);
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

}  // namespace tokenmill
