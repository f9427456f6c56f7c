#include "layers/moe/routed_experts.h"

#include "base/error.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {
namespace {

Slice held_experts(const Scope& scope, int experts) {
  const BuildContext& context = scope.context();
  const int groups = context.placement.expert_groups;
  require(groups <= experts, "{} has {} experts, too few for {} groups of ranks; use fewer",
          scope.path(), experts, groups);
  const int group = context.ranks.rank() / (context.ranks.size() / groups);
  const int first = experts * group / groups;
  return {first, experts * (group + 1) / groups - first, experts};
}

// The experts' first layer, or their second.
ExpertLinear expert_layer(const Scope& scope, const ExpertsSpec& spec, const Slice& held,
                          bool first) {
  const BuildContext& context = scope.context();
  const ExpertNames& names = spec.names;
  const int sharers = context.ranks.size() / context.placement.expert_groups;
  const Slice width =
      (scope / "experts").share(spec.width, context.ranks.rank() % sharers, sharers);
  ExpertLinearSpec layer{.module = names.experts,
                         .held = held,
                         .outputs = first ? width : Slice::whole(spec.inputs),
                         .inputs = first ? Slice::whole(spec.inputs) : width,
                         .gathers = first};
  if (spec.stacked || context.weights.find((scope / names.stacked_gate_up).path()) != nullptr) {
    layer.stacked = first ? names.stacked_gate_up : names.stacked_down;
  }
  if (first && spec.gated) layer.projections.push_back({names.gate, "gate_proj"});
  layer.projections.push_back({first ? names.up : names.down, first ? "up_proj" : "down_proj"});
  return {layer, scope, first ? "experts gate_up" : "experts down"};
}

}  // namespace

RoutedExperts::RoutedExperts(const Scope& scope, const ExpertsSpec& spec)
    : held_(held_experts(scope, spec.experts)),
      activation_(spec.activation),
      gated_(spec.gated),
      gate_up_(expert_layer(scope, spec, held_, /*first=*/true)),
      down_(expert_layer(scope, spec, held_, /*first=*/false)) {}

Matrix RoutedExperts::operator()(Step& step, const Routes& routes, const Matrix& x,
                                 const Operand& quantised) const {
  const Matrix out = step.scratch(routes.pairs(), x.cols, x.dtype);
  const Step::Frame frame(step);
  const bool ready = quantised.values.present() && !gate_up_.runs_unfused(step);
  const Operand in = ready ? quantised : Operand{x};
  const Operand hidden =
      gated_ ? down_.input(step, routes.pairs()) : down_.wide_input(step, routes.pairs());
  if (gated_) {
    gate_up_.glu(step, routes, in, activation_, hidden);
  } else {
    const Matrix& up = hidden.values;
    gate_up_(step, routes, in, up);
    step.run(
        Pointwise{.formula = Formula::kActivate, .activation = activation_, .in = up, .out = up});
  }
  down_(step, routes, hidden, out);
  return out;
}

Convert RoutedExperts::static_quantisation(Step& step, const Matrix& x) const {
  if (gate_up_.weight().format.activations != Scaling::kTensor) return {};
  return {.in = {x}, .out = gate_up_.multiplied_input(step, x.rows)};
}

bool RoutedExperts::uses_gemv(const Step& step, int choices) const {
  return gated_ && activation_ == Activation::kSilu && step.lora_rank_groups() == 0 &&
         has_gemv(step.stream()) &&
         fits_expert_gemv(step.batch().rows, choices, gate_up_.weight().values(),
                          down_.weight().values());
}

void RoutedExperts::run_as_gemv(Step& step, ExpertGemv op) const {
  op.first_expert = static_cast<int>(held_.first);
  op.held_experts = static_cast<int>(held_.count);
  op.gate_up = gate_up_.weight().operand();
  op.down = down_.weight().operand();
  op.gated = step.scratch(op.out.rows * op.rule.choices, op.down.values.cols, op.out.dtype);
  step.run(op);
}

}  // namespace tokenmill
