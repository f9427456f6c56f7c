#pragma once

#include "base/error.h"
#include "layers/residual.h"

// What passes between `Block` and the op of one of its branches. Each op is called as
// `op(step, BranchCall) -> BranchResult`, in a frame that outlives the call.

namespace tokenmill {

// Often a norm of the residual that is not computed yet: the layer that reads it knows in which
// form. Ask for it once.
class BranchInput {
 public:
  explicit BranchInput(const Matrix& values) : values_(values) {}
  BranchInput(Residual& x, const Norm& norm) : x_(&x), norm_(&norm) {}

  // As scratch in the form that `reader` multiplies. If that is 16-bit, it can also fill
  // `quantised`.
  Operand computed_for(const Linear& reader, Step& step, const Operand& quantised = {}) const {
    if (x_ == nullptr) {
      if (quantised.values.present()) step.run(Convert{{values_}, quantised});
      return {values_};
    }
    const Operand out = reader.input(step, x_->sum_.rows);
    x_->normalise(step, *norm_, out, quantised);
    return out;
  }
  // The same, but a reader that can compute the norm is left to.
  LinearInput read_by(const Linear& reader, Step& step) const {
    if (x_ == nullptr || x_->pending_.present() || norm_->op().layer_norm ||
        !reader.uses_gemv(step, x_->sum_.rows)) {
      return computed_for(reader, step);
    }
    return {x_->sum_, norm_->op().weight, norm_->op().epsilon};
  }
  // The same residual under another norm, which may be asked for as well.
  BranchInput under(const Norm& other) const {
    require(x_ != nullptr,
            "an op with a norm of its own needs a branch that reads the residual through one");
    return {*x_, other};
  }

 private:
  Matrix values_;
  Residual* x_ = nullptr;
  const Norm* norm_ = nullptr;
};

struct BranchCall {
  BranchInput input;
  // [rows, hidden], for an op that does not end in one GEMM. Both are free once it has its input.
  Matrix out{};
  Matrix add_to{};          // if present, it may add its result to this instead
  bool unread = false;      // no row of the result is wanted: it only has to write its state
  bool may_narrow = false;  // rows of `BranchResult::in` may be gathered, without their scales
  Matrix layer_inputs{};    // see `Residual`
  RowChoice wanted{};       // if set, other rows of the result may be left wrong
};

struct BranchResult {
  // If set, the result is `(*last)(in)`, which is left to `Block` so that it can fuse the addition.
  const Linear* last = nullptr;
  Operand in{};
  bool added = false;  // otherwise it is in `out`, unless it has been added to `add_to`
  // If set, this has yet to write `out`, and is left to `Block` likewise. It reads kept memory,
  // which the next MoE layer reuses.
  std::optional<CombineExperts> combine{};
};

}  // namespace tokenmill
