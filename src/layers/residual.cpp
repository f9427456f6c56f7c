#include "layers/residual.h"

#include "kernels/draft/draft.h"
#include "kernels/moe/combine_norm.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {

void Residual::write_pending(Step& step) const {
  if (const auto combine = std::exchange(combine_, {})) step.run(*combine);
}

const Matrix& Residual::settled(Step& step) {
  write_pending(step);
  if (const Matrix other = std::exchange(pending_, {}); other.present()) {
    step.run(Pointwise{.formula = Formula::kAdd, .in = sum_, .other = other, .out = sum_});
  }
  return sum_;
}

void Residual::copy_to(Step& step, const Matrix& out) const {
  write_pending(step);
  step.run(CopyResidual{sum_, pending_, out});
}

NormOp Residual::norm_op(const Norm& norm, const Operand& out) const {
  NormOp op = norm.op();
  op.residual = sum_;
  op.delta = pending_;
  op.out = out;
  return op;
}

void Residual::normalise(Step& step, const Norm& norm, const Operand& out,
                         const Operand& quantised) {
  NormOp op = norm_op(norm, out);
  op.quantised = quantised;
  if (const auto combine = std::exchange(combine_, {})) {
    step.run(CombineAndNorm{*combine, op});
  } else {
    step.run(op);
  }
  pending_ = {};
}

void Residual::normalise_rows(Step& step, const Norm& norm, const std::int32_t* rows,
                              const Operand& out) const {
  write_pending(step);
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
