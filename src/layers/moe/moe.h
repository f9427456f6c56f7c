#pragma once

#include <array>
#include <optional>

#include "layers/mlp.h"
#include "layers/moe/routed_experts.h"

namespace tokenmill {

class Moe;

// An RMSNorm through which the router reads the residual, in place of the branch's own norm.
struct RouterNormSpec {
  std::string weight = "router.scale";  // a tensor, relative to the MoE layer
  float epsilon = 0;
};

struct MoeSpec {
  using Layer = Moe;

  std::string name = "mlp";
  RouterRule router{};
  bool router_bias = false;  // the rule says what it is added to
  ExpertsSpec experts{};     // `Moe` fills in their number and inputs
  int latent = 0;  // if positive, routed experts work on a projection of the input to this width
  std::optional<MlpSpec> shared{};
  bool shared_gate = false;    // a sigmoid of the input scales the shared expert
  float shared_scale = 1;      // and so does this
  bool expert_scales = false;  // each expert has a stored factor for its weight
  float router_softcap = 0;    // if positive, c * tanh(logit / c), ahead of all that the rule does
  std::optional<RouterNormSpec> router_norm{};
};

// Each row goes through the few MLPs that a router picks for it, and through the shared one.
// A rank holds a range of the experts and of their width, sees every row, and adds its part to the
// other ranks'.
class Moe {
 public:
  Moe(const Scope& parent, const MoeSpec& spec) : Moe(spec, parent / spec.name) {}

  BranchResult operator()(Step& step, const BranchCall& call) const;
  // Writes its result to `call.out`, and that of an MLP beside it to `beside.out`, if that is
  // faster than running them in turn. Otherwise nothing runs.
  bool try_beside(Step& step, const BranchCall& call, const Mlp& mlp,
                  const BranchCall& beside) const;

 private:
  struct Latent {
    Linear in;
    Linear out;
  };

  // What `CombineExperts` reads.
  enum Result : std::uint8_t { kLogits, kRoutes, kValues, kShared, kResults };

  Moe(const MoeSpec& spec, const Scope& scope);
  // Whether `Block` runs `CombineExperts`, which it can then fuse with the next norm.
  bool leaves_combining(const Step& step) const { return !latent_ && step.ranks().size() == 1; }
  Matrix result(Step& step, Result which, std::int64_t rows, std::int64_t cols, DType dtype) const;
  bool uses_gemv(const Step& step) const;
  BranchResult run_as_gemv(Step& step, const BranchCall& call) const;
  // Takes the rest of the op from `op`.
  void run_experts_as_gemv(Step& step, ExpertGemv op, const Matrix& logits) const;
  LinearInput scored_input(Step& step, const BranchCall& call, const LinearInput& input) const;
  void score_experts(Step& step, const LinearInput& x, const Matrix& logits) const;
  Routes route(Step& step, const Matrix& logits, RowChoice wanted) const;
  // Writes the inputs of `results`. `quantised` is x for the routed experts, or absent.
  void run_experts(Step& step, const Matrix& x, const Operand& quantised,
                   const CombineExperts& results) const;
  Matrix run_shared(Step& step, const LinearInput& x) const;
  void run_latent(Step& step, const Routes& routes, const Matrix& x, const Matrix& out) const;

  RouterRule rule_;
  Linear router_;  // the shared expert's gate is its last output
  RoutedExperts experts_;
  const float* router_bias_ = nullptr;
  const float* expert_scales_ = nullptr;
  float softcap_;
  float shared_scale_;
  std::optional<Norm> router_norm_;
  Matrix replayed_;  // absent, or as in `ReplayRoutes`
  std::optional<Latent> latent_;
  std::optional<Mlp> shared_;
  TokenLog log_;
  std::array<std::string, kResults> result_keys_;
};

}  // namespace tokenmill
