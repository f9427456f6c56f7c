#include "layers/norm.h"

#include "kernels/norm/rms_norm.h"
#include "kernels/pointwise/embed.h"

namespace tokenmill {

LinearInput Normed::input_of(const Linear& reader, Step& step) const {
  if (x_.pending.present() || !reader.uses_gemv(step, x_.sum.rows))
    return computed_for(reader, step);
  return {x_.sum, weight_, epsilon_};
}

Operand Normed::computed_for(const Linear& reader, Step& step) const {
  const Operand out = gathered_for(reader, step, nullptr, x_.sum.rows);
  x_.pending = {};
  return out;
}

Operand Normed::gathered_for(const Linear& reader, Step& step, const std::int32_t* rows,
                             std::int64_t count) const {
  const Operand out = reader.input(step, count);
  step.run(RmsNormOp{.residual = x_.sum,
                     .delta = x_.pending,
                     .weight = weight_,
                     .epsilon = epsilon_,
                     .out = out,
                     .gather = rows});
  return out;
}

Matrix Normed::update(Step& step) const {
  if (!x_.spare.present()) x_.spare = step.keep(x_.sum.rows, x_.sum.cols, x_.sum.dtype);
  return x_.spare;
}

Matrix Normed::finish(Step& step, const Linear& writer, const Operand& in) const {
  const Matrix out = update(step);
  if (writer.try_add(step, in, x_.sum)) return {};
  writer(step, in, out);
  return out;
}

Operand Normed::narrow(Step& step, const Operand& in) const {
  if (!x_.may_narrow) return in;
  const auto [rows, count] = x_.wanted;
  // Taken even if it goes unused: the step that sizes the arena may not narrow.
  const Matrix kept =
      step.scratch(in.values.rows, in.values.cols, in.values.dtype).row_range(0, count);
  if (4 * count > 3 * x_.sum.rows) return in;
  const Matrix whole = std::exchange(x_.sum, update(step).row_range(0, count));
  step.run(Embed{in.values, rows, kept}, "gather rows");
  step.run(Embed{whole, rows, x_.sum}, "gather rows");
  x_.spare = whole.row_range(0, count);
  x_.narrowed = true;
  return {kept, in.scaling, in.scales};
}

void RmsNorm::write(Step& step, const Residual& x, const Matrix& out) const {
  step.run(RmsNormOp{
      .residual = x.sum, .delta = x.pending, .weight = weight_, .epsilon = epsilon_, .out = {out}});
}

}  // namespace tokenmill
