#pragma once

#include "kernels/moe/experts.h"
#include "layers/linear.h"

namespace tokenmill {

// How one tensor holds a projection, or several, of all experts. By default it is [experts,
// outputs, inputs], with each projection's outputs together.
struct StackedLayout {
  bool transposed = false;   // [experts, inputs, outputs]
  bool interleaved = false;  // the projections' outputs alternate
  bool flat = false;         // its first two dimensions are stored as one
  // It is transposed, and transformers does not tell PEFT so. That decides how a square one's
  // adapter is read.
  bool unmarked = false;
  bool by_shape = false;  // it is transposed if the stored shape fits only so
};

// Projections of routed experts that read the same input, fused by stacking each expert's rows.
struct ExpertLinearSpec {
  struct Projection {
    std::string name{};  // in the checkpoint
    std::string role{};  // see `ExpertTarget`
  };

  std::vector<Projection> projections{};
  std::string module{};  // of all experts, as adapters name it
  // If all experts are stored together: one tensor, or one for each projection.
  std::vector<std::string> stacked{};
  StackedLayout layout{};  // of those, and in transformers
  Slice held{};            // this rank's experts
  Slice outputs{};         // of each projection
  Slice inputs{};
  bool bias = false;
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
  // `routes_settled` is as in `Q4ExpertGemm`.
  void operator()(Step& step, const Routes& routes, const Operand& x, const Matrix& out,
                  bool routes_settled = false) const;
  void glu(Step& step, const Routes& routes, const Operand& x, Activation activation,
           const Operand& out) const;
  // Whether the op below is all that multiplying `x` takes.
  bool is_one_gemm(const Step& step, const Operand& x) const {
    return !is_q4() && !runs_unfused(step) && x.scaling == weight().format.activations;
  }
  // It first quantises `x`, if need be.
  ExpertGemm gemm(Step& step, const Routes& routes, const Operand& x, const Matrix& out) const;

 private:
  Q4ExpertGemm q4_gemm(Step& step, const Routes& routes, const Operand& x, const Matrix& out) const;

  bool gathers_;
};

}  // namespace tokenmill
