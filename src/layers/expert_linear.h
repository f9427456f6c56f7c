#pragma once

#include "kernels/moe/experts.h"
#include "layers/linear.h"

namespace tokenmill {

// Projections of routed experts that read the same input, fused by stacking each expert's rows.
struct ExpertLinearSpec {
  struct Projection {
    const char* name;  // in the checkpoint
    const char* role;  // see `ExpertTarget`
  };

  std::vector<Projection> projections{};
  const char* module = nullptr;   // of all experts, as adapters name it
  const char* stacked = nullptr;  // the tensor that holds all experts, if they are stored so
  Slice held{};                   // this rank's experts
  Slice outputs{};                // of each projection
  Slice inputs{};
  bool gathers = false;  // its input has the batch's rows, and not one for each place
};

// A `Linear` for each held expert. Its output has a row for each place in `Routes`.
class ExpertLinear : public LinearBase {
 public:
  // `scope` is the MoE layer's.
  ExpertLinear(const ExpertLinearSpec& spec, const Scope& scope, const char* label);

  // Whether in this step it quantises its own input, and has no epilogue.
  bool runs_unfused(const Step& step) const;
  // These are as in `Linear`.
  Operand input(Step& step, std::int64_t rows) const;
  void operator()(Step& step, const Routes& routes, const Operand& x, const Matrix& out) const;
  void glu(Step& step, const Routes& routes, const Operand& x, Activation activation,
           const Operand& out) const;

 private:
  ExpertGemm gemm(Step& step, const Routes& routes, const Operand& x, const Matrix& out) const;

  bool gathers_;
};

}  // namespace tokenmill
