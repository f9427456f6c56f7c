#include "layers/moe/routed_experts.h"

#include "base/error.h"
#include "kernels/pointwise/pointwise.h"
#include "kernels/q4/expert_gemv.h"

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
                          bool first, bool gathers) {
  const BuildContext& context = scope.context();
  const ExpertNames& names = spec.names;
  const int sharers = context.ranks.size() / context.placement.expert_groups;
  const Slice width =
      (scope / "experts").share(spec.width, context.ranks.rank() % sharers, sharers);
  ExpertLinearSpec layer{.module = names.experts,
                         .layout = first ? spec.gate_up_layout : spec.down_layout,
                         .held = held,
                         .outputs = first ? width : Slice::whole(spec.inputs),
                         .inputs = first ? Slice::whole(spec.inputs) : width,
                         .bias = spec.bias,
                         .gathers = gathers};
  // Quantisers give each expert modules of its own, even where the model never does.
  const bool apart = context.weights.stores((scope / names.experts / 0).path());
  if ((spec.stacked && !apart) ||
      context.weights.find((scope / names.stacked_gate_up).path()) != nullptr) {
    layer.stacked = {first ? names.stacked_gate_up : names.stacked_down};
    if (first && spec.gated && !names.stacked_up.empty()) layer.stacked.push_back(names.stacked_up);
    const StoredTensor* stored = context.weights.find((scope / layer.stacked[0]).path());
    if (layer.layout.by_shape && stored != nullptr && !stored->shape.empty()) {
      layer.layout.transposed = stored->shape.back() != layer.inputs.total;
    }
  }
  if (first && spec.gated) layer.projections.push_back({names.gate, "gate_proj"});
  layer.projections.push_back({first ? names.up : names.down, first ? "up_proj" : "down_proj"});
  return {layer, scope, first ? "experts gate_up" : "experts down"};
}

}  // namespace

RoutedExperts::RoutedExperts(const Scope& scope, const ExpertsSpec& spec, bool weighs_inputs)
    : held_(held_experts(scope, spec.experts)),
      activation_(spec.activation),
      gated_(spec.gated),
      weighs_inputs_(weighs_inputs),
      gate_up_(expert_layer(scope, spec, held_, /*first=*/true, /*gathers=*/!weighs_inputs)),
      down_(expert_layer(scope, spec, held_, /*first=*/false, /*gathers=*/false)) {}

bool RoutedExperts::operator()(Step& step, const Routes& routes, const Operand& x,
                               const Matrix& out, const SharedExpert& shared) const {
  const Step::Frame frame(step);
  Operand in = x;
  if (weighs_inputs_) {
    step.run(WeighInputs{routes, x.values, out});  // which is free until the last product
    in = {out};
  }
  const Operand hidden =
      gated_ ? down_.input(step, routes.pairs()) : down_.wide_input(step, routes.pairs());
  if (gated_ && gate_up_.is_one_gemm(step, in) && down_.is_one_gemm(step, hidden)) {
    ExpertMlp both{gate_up_.gemm(step, routes, in, {}), down_.gemm(step, routes, hidden, out),
                   shared};
    both.gate_up.out = hidden;
    both.gate_up.epilogue = Epilogue::kGlu;
    both.gate_up.activation = activation_;
    if (shared.present() && !can_fuse(both, step.stream())) both.shared = {};
    if (can_fuse(both, step.stream())) {
      step.run(both, "experts");
      return both.shared.present();
    }
  }
  if (gated_) {
    gate_up_.glu(step, routes, in, activation_, hidden);
  } else {
    const Matrix& up = hidden.values;
    gate_up_(step, routes, in, up);
    step.run(
        Pointwise{.formula = Formula::kActivate, .activation = activation_, .in = up, .out = up});
  }
  down_(step, routes, hidden, out, /*routes_settled=*/gate_up_.is_q4());
  return false;
}

Operand RoutedExperts::quantised_input(Step& step, std::int64_t rows) const {
  const bool quantises = gate_up_.weight().format.activations != Scaling::kNone;
  if (!quantises || weighs_inputs_ || gate_up_.runs_unfused(step)) return {};
  return gate_up_.multiplied_input(step, rows);
}

bool RoutedExperts::uses_gemv(const Step& step, const RouterRule& rule) const {
  if (!gated_ || !activation_.is_sigmoidal() || step.lora_rank_groups() > 0 ||
      !has_gemv(step.stream()))
    return false;
  const int rows = step.batch().rows;
  const Weight& gate_up = gate_up_.weight();
  const Weight& down = down_.weight();
  return gate_up_.is_q4() || down_.is_q4()
             ? fits_q4_expert_gemv(rows, rule, gate_up.q4, down.q4)
             : fits_expert_gemv(rows, rule, gate_up.values(), down.values());
}

void RoutedExperts::run_as_gemv(Step& step, ExpertGemv op) const {
  op.first_expert = static_cast<int>(held_.first);
  op.held_experts = static_cast<int>(held_.count);
  op.gate_up = gate_up_.weight().operand();
  op.down = down_.weight().operand();
  op.activation = activation_;
  op.gate_up_bias = gate_up_.bias();
  op.down_bias = down_.bias();
  op.gated = step.scratch(op.out.rows * op.rule.choices, op.down.values.cols, op.out.dtype);
  if (down_.is_q4()) return step.run(Q4ExpertGemv{op, gate_up_.weight().q4, down_.weight().q4});
  step.run(op);
}

}  // namespace tokenmill
