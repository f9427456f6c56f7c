#include "layers/moe/routed_experts.h"

#include "base/error.h"
#include "kernels/lora/row_lora.h"
#include "kernels/pointwise/glu.h"
#include "kernels/pointwise/pointwise.h"
#include "lora/target.h"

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

Slice held_width(const Scope& scope, int width) {
  const BuildContext& context = scope.context();
  const int sharers = context.ranks.size() / context.placement.expert_groups;
  return (scope / "experts").share(width, context.ranks.rank() % sharers, sharers);
}

// The named layers of each held expert in turn, as one matrix.
LinearWeights load_experts(const Scope& scope, const Slice& held,
                           std::initializer_list<const char*> layers, const Slice& outputs,
                           const Slice& inputs) {
  LinearSpec spec{.inputs = inputs};
  for (auto expert = static_cast<int>(held.first); expert < held.first + held.count; ++expert) {
    for (const char* layer : layers) {
      spec.parts.push_back({(scope / "experts" / expert / layer).path(), outputs});
    }
  }
  for (int expert = 0; expert < held.total; ++expert) {
    if (expert >= held.first && expert < held.first + held.count) continue;
    scope.context().weights.leave_to_others((scope / "experts" / expert).path() + ".");
  }
  spec.experts = true;
  return load_linear_weights(spec, scope.context().dtype, scope.context().weights);
}

// The same from a tensor that has `layers` matrices for each of all experts.
LinearWeights load_stacked_experts(const Scope& tensor, const Slice& held, int layers,
                                   const Slice& outputs, const Slice& inputs) {
  LinearSpec spec{.inputs = inputs};
  const auto add = [&](std::int64_t matrix, std::int64_t rows) {
    spec.parts.push_back({.module = tensor.path(),
                          .outputs = {matrix * outputs.total + outputs.first, rows,
                                      held.total * layers * outputs.total},
                          .stacked = static_cast<int>(held.total),
                          .suffix = ""});
  };
  if (outputs.is_whole()) {
    add(held.first * layers, held.count * layers * outputs.total);
  } else {
    for (std::int64_t i = 0; i < held.count * layers; ++i) {
      add(held.first * layers + i, outputs.count);
    }
  }
  const BuildContext& context = tensor.context();
  // One part may hold many matrices, and the kernels need each to fill its blocks of scales.
  spec.always_dequantise =
      context.weights.scheme().weights == Scaling::kBlock && outputs.count % kScaleBlock != 0;
  return load_linear_weights(spec, context.dtype, context.weights);
}

bool has_stacked_experts(const Scope& scope, const ExpertsSpec& spec) {
  if (spec.stacked) return true;
  return scope.context().weights.find((scope / spec.names.stacked_gate_up).path()) != nullptr;
}

struct ExpertProjection {
  const char* name;  // in the checkpoint
  const char* role;  // see `ExpertTarget`
};

// Enters the projections that `layer` stacks, each with these outputs and inputs, in the model's
// targets for adapters.
TargetRange add_expert_targets(const Scope& experts, const Slice& held, const LinearWeights& layer,
                               const std::vector<ExpertProjection>& projections,
                               const Slice& outputs, const Slice& inputs) {
  std::vector<AdapterTarget>* all = experts.context().adapter_targets;
  if (all == nullptr) return {};
  const std::int64_t count = std::ssize(projections);
  TargetRange range{.first = static_cast<int>(all->size())};
  for (const auto& [name, role] : projections) {
    const std::int64_t first = range.columns[range.count];
    const Slice stored{range.count * outputs.total, outputs.total, count * outputs.total};
    all->push_back(
        {.module = (experts / name).path(),
         .inputs = inputs,
         .outputs = {outputs},
         .width = outputs.count,
         .weight = layer.weight,
         .first_row = first,
         .experts = ExpertTarget{held, role, count > 1 ? "gate_up_proj" : role, stored}});
    range.columns[++range.count] = static_cast<int>(first + outputs.count);
  }
  return range;
}

}  // namespace

RoutedExperts::RoutedExperts(const Scope& scope, const ExpertsSpec& spec)
    : held_(held_experts(scope, spec.experts)), activation_(spec.activation), gated_(spec.gated) {
  const ExpertNames& names = spec.names;
  const Slice inputs = Slice::whole(spec.inputs);
  const Slice width = held_width(scope, spec.width);
  if (has_stacked_experts(scope, spec)) {
    gate_up_ =
        load_stacked_experts(scope / names.stacked_gate_up, held_, !gated_ ? 1 : 2, width, inputs);
    down_ = load_stacked_experts(scope / names.stacked_down, held_, 1, inputs, width);
  } else {
    gate_up_ = !gated_ ? load_experts(scope, held_, {names.up}, width, inputs)
                       : load_experts(scope, held_, {names.gate, names.up}, width, inputs);
    down_ = load_experts(scope, held_, {names.down}, inputs, width);
  }
  std::vector<ExpertProjection> gate_up{{names.gate, "gate_proj"}, {names.up, "up_proj"}};
  if (!gated_) gate_up.erase(gate_up.begin());
  const Scope experts = scope / names.experts;
  gate_up_targets_ = add_expert_targets(experts, held_, gate_up_, gate_up, width, inputs);
  down_targets_ =
      add_expert_targets(experts, held_, down_, {{names.down, "down_proj"}}, inputs, width);
}

bool RoutedExperts::adapts_experts(const Step& step) const {
  return step.lora_rank_groups() > 0 && down_targets_.count > 0;
}

// Adapters need each projection's result before the activation, and its input unquantised.
Matrix RoutedExperts::run_unfused_experts(Step& step, const Routes& routes, const Matrix& x) const {
  const Matrix out = step.scratch(routes.pairs(), x.cols, x.dtype);
  const Step::Frame frame(step);
  const auto project = [&](bool first, const Matrix& in, const Matrix& result) {
    const Step::Frame own(step);
    const LinearWeights& layer = first ? gate_up_ : down_;
    step.run(ExpertGemm{.routes = routes,
                        .x = converted_for(step, layer, {in}),
                        .gather = first,
                        .weight = layer.weight,
                        .out = {result}},
             first ? "experts gate_up" : "experts down");
    if (!adapts_experts(step)) return;
    step.run(AdaptExperts{.tables = step.adapters(),
                          .targets = first ? gate_up_targets_ : down_targets_,
                          .batch = step.batch(),
                          .routes = routes,
                          .x = in,
                          .gather = first,
                          .out = result});
  };
  const Matrix gated = step.scratch(routes.pairs(), down_.weight.values.cols, x.dtype);
  if (!gated_) {
    project(/*first=*/true, x, gated);
    step.run(Pointwise{
        .formula = Formula::kActivate, .activation = activation_, .in = gated, .out = gated});
  } else {
    const Step::Frame own(step);
    const Matrix gate_up = step.scratch(routes.pairs(), 2 * gated.cols, x.dtype);
    project(/*first=*/true, x, gate_up);
    step.run(Glu{.gate_up = gate_up, .out = {gated}, .activation = activation_});
  }
  project(/*first=*/false, gated, out);
  return out;
}

Matrix RoutedExperts::operator()(Step& step, const Routes& routes, const Matrix& x,
                                 const Operand& quantised) const {
  // Fusing skips a rounding, so a row's bits would depend on whether its step has adapters.
  const bool fusing_shows =
      step.stream().deterministic() && step.stream().kind() == DeviceKind::kCuda;
  if (adapts_experts(step) || fusing_shows) return run_unfused_experts(step, routes, x);
  const Matrix out = step.scratch(routes.pairs(), x.cols, x.dtype);
  const Step::Frame frame(step);
  ExpertGemm first{.routes = routes,
                   .x = quantised.values.present() ? quantised : converted_for(step, gate_up_, {x}),
                   .gather = true,
                   .weight = gate_up_.weight,
                   .out = multiplied_input(step, down_, routes.pairs()),
                   .epilogue = !gated_ ? Epilogue::kStore : Epilogue::kSwiGlu};
  const Operand gated = first.out;
  if (gated.scaling != Scaling::kNone) {
    // Taken even if unused: the step that sizes the arena may fuse where a smaller does not.
    const Matrix wide = step.scratch(routes.pairs(), gated.values.cols, x.dtype);
    // A row's scale depends on more than one tile.
    if (!gated_ || gated.scaling == Scaling::kRow || !can_fuse(first, step.stream())) {
      first.out = {wide};
    }
  }
  step.run(first, "experts gate_up");
  if (!gated_) {
    const Matrix& values = first.out.values;
    step.run(Pointwise{
        .formula = Formula::kActivate, .activation = activation_, .in = values, .out = values});
  }
  if (first.out.scaling != gated.scaling) step.run(Convert{.in = first.out, .out = gated});
  step.run(ExpertGemm{.routes = routes, .x = gated, .weight = down_.weight, .out = {out}},
           "experts down");
  return out;
}

Convert RoutedExperts::static_quantisation(Step& step, const Matrix& x) const {
  if (gate_up_.input_scaling != Scaling::kTensor) return {};
  return {.in = {x}, .out = multiplied_input(step, gate_up_, x.rows)};
}

bool RoutedExperts::uses_gemv(const Step& step, int choices) const {
  return gated_ && step.lora_rank_groups() == 0 && has_gemv(step.stream()) &&
         fits_expert_gemv(step.batch().rows, choices, gate_up_.weight.values, down_.weight.values);
}

void RoutedExperts::run_as_gemv(Step& step, ExpertGemv op) const {
  op.first_expert = static_cast<int>(held_.first);
  op.held_experts = static_cast<int>(held_.count);
  op.gate_up = gate_up_.weight;
  op.down = down_.weight;
  op.gated = step.scratch(op.out.rows * op.rule.choices, down_.weight.values.cols, op.out.dtype);
  step.run(op);
}

}  // namespace tokenmill
