#include "layers/norm.h"

#include "kernels/rms_norm.h"

namespace tokenmill {

Operand Normed::input_of(const Linear& reader, Step& step) const {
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
  const Matrix& sum = x_.sum;
  void* memory = step.once(sum.data, [&] { return step.keep_bytes(sum.bytes()); });
  return {memory, sum.dtype, sum.rows, sum.cols};
}

}  // namespace tokenmill
