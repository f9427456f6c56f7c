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
  bool weightless = false;  // it stores nothing, and needs no name

  NormSpec named(std::string other) const {
    NormSpec copy = *this;
    copy.name = std::move(other);
    return copy;
  }
};

class Norm {
 public:
  static constexpr DummyValues kDummyWeight{.mean = 1, .deviation = 0.1F};

  // `parent` holds the module that the spec names.
  Norm(const Scope& parent, const NormSpec& spec, int size,
       const DummyValues& dummy = kDummyWeight);
  explicit Norm(const NormOp& op) : op_(op) {}

  // Less its inputs and outputs.
  const NormOp& op() const { return op_; }
  RmsNorm rms() const { return {op_.weight, op_.epsilon}; }  // unless it is a LayerNorm
  // `out` may be `in`.
  void operator()(Step& step, const Matrix& in, const Operand& out) const;

 private:
  NormOp op_;
};

}  // namespace tokenmill
