#pragma once

#include "layers/gated_mlp.h"

namespace tokenmill {

// down(max(up(x), 0)^2)
class ReluMlp {
 public:
  ReluMlp(const Scope& scope, const MlpConfig& config);

  Matrix operator()(Step& step, const Normed& x) const;
  void operator()(Step& step, const LinearInput& x, const Matrix& out) const;

 private:
  Operand activations(Step& step, const LinearInput& x) const;

  Linear up_;
  Linear down_;
  DType dtype_;
};

}  // namespace tokenmill
