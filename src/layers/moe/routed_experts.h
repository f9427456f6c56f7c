#pragma once

#include "kernels/moe/expert_gemv.h"
#include "layers/expert_linear.h"

namespace tokenmill {

// The names of an MoE layer's layers in a checkpoint.
struct ExpertNames {
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  const char* router = "gate";
  const char* experts = "experts";  // their module in transformers 5, as adapters name it
  // The tensors that hold all experts, if they are stored so: [experts, 2 * width, hidden] with the
  // gate's rows first, and [experts, hidden, width].
  const char* stacked_gate_up = "experts.gate_up_proj";
  const char* stacked_down = "experts.down_proj";
};

struct ExpertsSpec {
  int experts = 0;
  int inputs = 0;  // and outputs
  int width = 0;
  Activation activation = Activation::kSilu;
  bool gated = true;
  ExpertNames names{};
  bool stacked = false;  // always, and not only if the checkpoint has those tensors
};

// The MLPs that a router chooses among. A rank holds a range of them and of their width.
class RoutedExperts {
 public:
  RoutedExperts(const Scope& scope, const ExpertsSpec& spec);

  const Slice& held() const { return held_; }
  // What quantises `x` for them, if a static scale lets the routing kernel do that. Else empty.
  Convert static_quantisation(Step& step, const Matrix& x) const;
  // [routes.pairs(), inputs] as scratch. `quantised` is absent, or the result of the above.
  Matrix operator()(Step& step, const Routes& routes, const Matrix& x,
                    const Operand& quantised = {}) const;

  bool uses_gemv(const Step& step, int choices) const;
  // Fills in the experts' part of `op`, and runs it.
  void run_as_gemv(Step& step, ExpertGemv op) const;

 private:
  Slice held_;
  Activation activation_;
  bool gated_;
  ExpertLinear gate_up_;
  ExpertLinear down_;
};

}  // namespace tokenmill
