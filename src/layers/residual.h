#pragma once

#include <optional>

#include "kernels/moe/experts.h"
#include "layers/norm.h"

namespace tokenmill {

struct RowChoice {
  const std::int32_t* rows = nullptr;  // [count], in device memory; -1 is padding
  std::int64_t count = 0;
};

// The residual stream, [rows, hidden], in kept memory of the step. Others start and read it, and
// only `Block` changes its value. That is sum + pending: an addition that no GEMM could make waits
// so that the next norm can make it in the same pass.
class Residual {
 public:
  explicit Residual(const Matrix& sum, const Matrix& pending = {}) : sum_(sum), pending_(pending) {}

  // The value, once any pending addition has been made.
  const Matrix& settled(Step& step);
  // Rounded as the next norm will round it.
  void copy_to(Step& step, const Matrix& out) const;
  // Also settles it. `quantised` is as in `NormOp`.
  void normalise(Step& step, const Norm& norm, const Operand& out, const Operand& quantised = {});
  // Row i of `out` is from the batch's row `rows[i]`, or zeros for -1. If `Block` has dropped rows,
  // these are the ones that it was told to keep.
  void normalise_rows(Step& step, const Norm& norm, const std::int32_t* rows,
                      const Operand& out) const;
  // The same without a norm.
  void copy_rows(Step& step, const std::int32_t* rows, const Matrix& out) const;

  // What travels beside it to every layer, if the model has `LayerInputs`.
  Matrix layer_inputs{};

 private:
  friend class Block;
  friend class BranchInput;

  NormOp norm_op(const Norm& norm, const Operand& out) const;
  void write_pending(Step& step) const;

  Matrix sum_;
  Matrix pending_;  // absent if nothing waits
  // If set, this has yet to write what is pending. The next norm can do that in its pass too.
  mutable std::optional<CombineExperts> combine_;
  Matrix spare_;  // where branches take turns to write what will be pending
  bool narrowed_ = false;
};

}  // namespace tokenmill
