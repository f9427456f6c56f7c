#pragma once

#include "kernels/moe/expert_gemv.h"
#include "kernels/moe/expert_mlp.h"
#include "layers/expert_linear.h"

namespace tokenmill {

// Of an MoE layer's modules and tensors in a checkpoint, relative to the layer. The first three are
// relative to each expert, "experts.N".
struct ExpertNames {
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
  std::string router = "gate";
  std::string experts = "experts";  // their module in transformers 5, as adapters name it
  // The tensors that hold all experts, if they are stored so. Their biases add "_bias".
  std::string stacked_gate_up = "experts.gate_up_proj";
  std::string stacked_down = "experts.down_proj";
  std::string stacked_up{};  // if it has a tensor of its own, and the first holds only the gate
  std::string router_bias = "gate.e_score_correction_bias";  // a tensor, like the next
  std::string expert_scales = "router.per_expert_scale";
  std::string shared_gate = "shared_expert_gate";
  std::string latent_in = "fc1_latent_proj";
  std::string latent_out = "fc2_latent_proj";
};

struct ExpertsSpec {
  int experts = 0;
  int inputs = 0;  // and outputs
  int width = 0;
  Activation activation{};
  bool gated = true;
  ExpertNames names{};
  bool stacked = false;  // also for dummy weights, and whatever the tensors' format
  StackedLayout gate_up_layout{};
  StackedLayout down_layout{};
  bool bias = false;  // on both projections
};

// The MLPs that a router chooses among. A rank holds a range of them and of their width.
class RoutedExperts {
 public:
  // `weighs_inputs` is as in `RouterRule`.
  RoutedExperts(const Scope& scope, const ExpertsSpec& spec, bool weighs_inputs = false);

  const Slice& held() const { return held_; }
  const Activation& activation() const { return activation_; }
  // Scratch for their input, if the op that makes it may also quantise it. Otherwise absent.
  Operand quantised_input(Step& step, std::int64_t rows) const;
  // x is unquantised or the above, and `out` is [routes.pairs(), inputs]. Returns whether their
  // kernel ran `shared` too.
  bool operator()(Step& step, const Routes& routes, const Operand& x, const Matrix& out,
                  const SharedExpert& shared = {}) const;

  bool uses_gemv(const Step& step, const RouterRule& rule) const;
  // Fills in the experts' part of `op`, and runs it.
  void run_as_gemv(Step& step, ExpertGemv op) const;

 private:
  Slice held_;
  Activation activation_;
  bool gated_;
  bool weighs_inputs_;
  ExpertLinear gate_up_;
  ExpertLinear down_;
};

}  // namespace tokenmill
