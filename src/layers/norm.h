#pragma once

#include "layers/linear.h"
#include "layers/residual.h"

namespace tokenmill {

struct NormConfig {
  int size = 0;
  float epsilon = 0;
  bool one_plus = false;  // it multiplies by 1 + the stored weight
};

// The norm of the residual stream, not computed yet: the layer that reads it knows in which form.
class Normed {
 public:
  Normed(const Matrix& weight, float epsilon, Residual& x)
      : weight_(weight), epsilon_(epsilon), x_(x) {}

  // Makes the pending addition, and writes the norm as scratch for `reader`.
  // If there is no such addition, a reader that can compute the norm is left to.
  LinearInput input_of(const Linear& reader, Step& step) const;
  // The same, always computed.
  Operand computed_for(const Linear& reader, Step& step) const;
  // The norm of `count` chosen rows (-1 gives zeros), which leaves the stream as it is.
  Operand gathered_for(const Linear& reader, Step& step, const std::int32_t* rows,
                       std::int64_t count) const;
  // Where the reader's result goes, to be added to the stream. All layers take turns with it.
  Matrix update(Step& step) const;
  // The stream, for a reader that adds its result itself.
  const Matrix& stream() const { return x_.sum; }
  // Adds `writer(in)` to the stream, or writes it as the update. Returns what is left to add.
  Matrix finish(Step& step, const Linear& writer, const Operand& in) const;
  // Whether `narrow` will keep no row, as for a chunk that does not end its prompt.
  bool wants_no_rows() const { return x_.may_narrow && x_.wanted.count == 0; }
  // Cuts the stream and `in` down to the wanted rows, where that is allowed and pays.
  Operand narrow(Step& step, const Operand& in) const;

 private:
  Matrix weight_;
  float epsilon_;
  Residual& x_;
};

class RmsNorm {
 public:
  static constexpr DummyValues kDummyWeight{.mean = 1, .deviation = 0.1F};

  RmsNorm(const Scope& scope, const NormConfig& config, const DummyValues& dummy = kDummyWeight)
      : weight_(scope.vector(config.size, dummy, config.one_plus)), epsilon_(config.epsilon) {}

  Normed operator()(Residual& x) const { return {weight_, epsilon_, x}; }
  // Makes the pending addition, and writes the norm to `out`, unquantised.
  void write(Step& step, const Residual& x, const Matrix& out) const;

 private:
  Matrix weight_;
  float epsilon_;
};

}  // namespace tokenmill
