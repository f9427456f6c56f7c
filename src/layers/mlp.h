#pragma once

#include "kernels/moe/expert_mlp.h"
#include "kernels/pointwise/pointwise.h"
#include "layers/branch.h"

namespace tokenmill {

class Mlp;

// down(activation(gate(x)) * up(x)), or without a gate down(activation(up(x))).
struct MlpSpec {
  using Layer = Mlp;
  // An empty `gate` is none. One module under two names holds the gate's rows and then up's.
  struct Names {
    std::string gate = "gate_proj";
    std::string up = "up_proj";
    std::string down = "down_proj";
  };

  std::string name = "mlp";
  int width = 0;
  Activation activation{};
  bool bias = false;
  Names names{};
  bool transposed = false;  // see `LinearPart`
  // Without a gate, a module with the coefficients of xIELU, which then replaces `activation`.
  std::string xielu{};
};

class Mlp {
 public:
  // `caller_sums` is as in `LinearSpec`.
  Mlp(const Scope& parent, const MlpSpec& spec, bool caller_sums = false);

  BranchResult operator()(Step& step, const BranchCall& call) const {
    return {&down_, activations(step, call.input.read_by(up_, step))};
  }
  void operator()(Step& step, const LinearInput& x, const Matrix& out) const;
  // For the kernel of routed experts with this activation, with its scratch. Absent if it takes
  // more than two products and that gate.
  SharedExpert as_expert(Step& step, const Activation& activation, const Matrix& out) const;
  // Whether it starts with a `Gemv`, which can settle.
  bool uses_gemv(const Step& step, std::int64_t rows) const {
    return !up_.is_q4() && up_.uses_gemv(step, rows);
  }
  bool ends_with_gemv(const Step& step, std::int64_t rows) const {
    return !down_.is_q4() && down_.uses_gemv(step, rows);
  }

 private:
  Operand activations(Step& step, const LinearInput& x) const;

  Linear up_;  // with the gate
  Linear down_;
  Activation activation_;
  Derived<Xielu> xielu_;  // null for other activations
  bool gated_;
  DType dtype_;
};

}  // namespace tokenmill
