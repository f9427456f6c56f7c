#pragma once

#include "kernels/norm/norm.h"
#include "layers/linear.h"

namespace tokenmill {

struct NormSpec {
  std::string name{};
  float epsilon = 0;
  bool one_plus = false;    // it multiplies by 1 + the stored weight
  bool layer_norm = false;  // it subtracts the mean first; otherwise RMSNorm
  bool bias = false;

  NormSpec named(std::string other) const {
    return {std::move(other), epsilon, one_plus, layer_norm, bias};
  }
};

class Norm {
 public:
  static constexpr DummyValues kDummyWeight{.mean = 1, .deviation = 0.1F};

  // `parent` holds the module that the spec names.
  Norm(const Scope& parent, const NormSpec& spec, int size,
       const DummyValues& dummy = kDummyWeight);

  // Less its inputs and outputs.
  const NormOp& op() const { return op_; }
  // `out` may be `in`.
  void operator()(Step& step, const Matrix& in, const Operand& out) const;

 private:
  NormOp op_;
};

}  // namespace tokenmill
