#pragma once

#include <optional>

#include "layers/moe/routed_experts.h"
#include "layers/relu_mlp.h"

namespace tokenmill {

struct MoeConfig {
  int hidden = 0;
  int width = 0;  // of one routed expert
  RouterRule router{};
  bool router_bias = false;
  ExpertNames names{};
  bool stacked = false;       // always, and not only if the checkpoint has those tensors
  bool squared_relu = false;  // every expert is a `ReluMlp`, and has no gate
  int latent = 0;  // if positive, routed experts work on a projection of the input to this width
  int shared_width = 0;  // 0: no shared expert
  const char* shared_name = "shared_experts";
  bool shared_fused = false;  // see `MlpConfig`
  bool shared_gate = false;   // a sigmoid of the input scales the shared expert
};

// Each row goes through the few gated MLPs that a router picks for it, and through the shared one.
// A rank holds a range of the experts and of their width, sees every row, and adds its part to the
// other ranks'.
class Moe {
 public:
  // It writes its choices to layer `log_layer` of `log`.
  Moe(const Scope& scope, const MoeConfig& config, const RouteLog& log, int log_layer);

  Matrix operator()(Step& step, const Normed& x) const;

 private:
  struct Latent {
    Linear in;
    Linear out;
  };

  bool uses_gemv(const Step& step) const;
  Matrix run_as_gemv(Step& step, const Normed& x) const;
  void score_experts(Step& step, const LinearInput& x, const Matrix& logits) const;
  Routes route(Step& step, const Matrix& logits, const Convert& input) const;
  Matrix run_shared(Step& step, const LinearInput& x) const;
  void run_latent(Step& step, const Routes& routes, const Matrix& x, const Matrix& out) const;

  RouterRule rule_;
  Linear router_;  // the shared expert's gate is its last output
  RoutedExperts experts_;
  const float* router_bias_ = nullptr;
  Matrix replayed_;  // absent, or as in `ReplayRoutes`
  std::optional<Latent> latent_;
  std::optional<GatedMlp> shared_;  // one of these at most
  std::optional<ReluMlp> shared_relu_;
  RouteLog log_;
  int log_layer_;
};

}  // namespace tokenmill
