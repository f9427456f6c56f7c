#include "layers/residual.h"

#include "kernels/draft/draft.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {

const Matrix& Residual::settled(Step& step) {
  if (const Matrix other = std::exchange(pending_, {}); other.present()) {
    step.run(Pointwise{.formula = Formula::kAdd, .in = sum_, .other = other, .out = sum_});
  }
  return sum_;
}

void Residual::copy_to(Step& step, const Matrix& out) const {
  step.run(CopyResidual{sum_, pending_, out});
}

NormOp Residual::norm_op(const Norm& norm, const Operand& out) const {
  NormOp op = norm.op();
  op.residual = sum_;
  op.delta = pending_;
  op.out = out;
  return op;
}

void Residual::normalise(Step& step, const Norm& norm, const Operand& out) {
  step.run(norm_op(norm, out));
  pending_ = {};
}

void Residual::normalise_rows(Step& step, const Norm& norm, const std::int32_t* rows,
                              const Operand& out) const {
  NormOp op = norm_op(norm, out);
  op.gather = narrowed_ ? nullptr : rows;
  step.run(op);
}

void Residual::copy_rows(Step& step, const std::int32_t* rows, const Matrix& out) const {
  const Step::Frame frame(step);
  // Taken even if it goes unused: the step that sizes the arena may narrow.
  const Matrix whole = step.scratch(step.batch().rows, sum_.cols, sum_.dtype);
  copy_to(step, narrowed_ ? out : whole);
  if (!narrowed_) step.run(Embed{whole, rows, out}, "gather rows");
}

}  // namespace tokenmill
