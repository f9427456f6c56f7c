#include "layers/expert_linear.h"

#include "kernels/lora/row_lora.h"
#include "kernels/pointwise/pointwise.h"
#include "lora/target.h"

namespace tokenmill {
namespace {

// The projections of the expert whose modules are under `scope`.
LinearSpec one_expert(const ExpertLinearSpec& spec, const Scope& scope) {
  LinearSpec one{.inputs = spec.inputs, .expert_outputs = spec.outputs.count};
  for (const auto& [name, role] : spec.projections) {
    one.parts.push_back({(scope / name).path(), spec.outputs});
  }
  return one;
}

LinearWeights load_experts(const ExpertLinearSpec& spec, const Scope& scope) {
  const auto [first, count, experts] = spec.held;
  const Slice& outputs = spec.outputs;
  LinearSpec all{.inputs = spec.inputs, .expert_outputs = outputs.count};
  if (spec.stacked != nullptr) {
    // Neighbouring matrices that are held whole are read as one part.
    const std::int64_t each = std::ssize(spec.projections);
    const std::int64_t run = outputs.is_whole() ? count * each : 1;
    for (std::int64_t matrix = first * each; matrix < (first + count) * each; matrix += run) {
      all.parts.push_back({.module = (scope / spec.stacked).path(),
                           .outputs = {matrix * outputs.total + outputs.first, run * outputs.count,
                                       experts * each * outputs.total},
                           .stacked = static_cast<int>(experts),
                           .suffix = ""});
    }
  } else {
    for (int expert = 0; expert < experts; ++expert) {
      const Scope own = scope / "experts" / expert;
      if (expert >= first && expert < first + count) {
        std::ranges::copy(one_expert(spec, own).parts, std::back_inserter(all.parts));
      } else {
        scope.context().weights.leave_to_others(own.path() + ".");
      }
    }
  }
  return load_linear_weights(all, scope.context().dtype, scope.context().weights);
}

}  // namespace

ExpertLinear::ExpertLinear(const ExpertLinearSpec& spec, const Scope& scope, const char* label)
    : LinearBase(load_experts(spec, scope), one_expert(spec, scope / spec.module), scope, label),
      gathers_(spec.gathers) {
  const TargetRange& range = adapters_.targets();
  const std::int64_t width = spec.outputs.total;
  for (int i = 0; i < range.count; ++i) {
    const char* role = spec.projections[i].role;
    scope.context().adapter_targets->at(range.first + i).experts =
        ExpertTarget{spec.held,
                     role,
                     range.count > 1 ? "gate_up_proj" : role,
                     {i * width, width, range.count * width}};
  }
}

// Adapters need each projection's result before the activation, and its input unquantised. On a GPU
// fusing skips a rounding, so a row's bits would depend on whether its step has adapters.
bool ExpertLinear::runs_unfused(const Step& step) const {
  return adapters_.active(step) ||
         (step.stream().deterministic() && step.stream().kind() == DeviceKind::kCuda);
}

Operand ExpertLinear::input(Step& step, std::int64_t rows) const {
  return runs_unfused(step) ? wide_input(step, rows) : multiplied_input(step, rows);
}

ExpertGemm ExpertLinear::gemm(Step& step, const Routes& routes, const Operand& x,
                              const Matrix& out) const {
  return {routes, converted(step, x), gathers_, weight().operand(), {out}};
}

void ExpertLinear::operator()(Step& step, const Routes& routes, const Operand& x,
                              const Matrix& out) const {
  const Step::Frame frame(step);
  step.run(gemm(step, routes, x, out), label_);
  if (!adapters_.active(step)) return;
  step.run(AdaptExperts{.tables = step.adapters(),
                        .targets = adapters_.targets(),
                        .batch = step.batch(),
                        .routes = routes,
                        .x = x.values,
                        .gather = gathers_,
                        .out = out});
}

void ExpertLinear::glu(Step& step, const Routes& routes, const Operand& x, Activation activation,
                       const Operand& out) const {
  const Step::Frame frame(step);
  if (runs_unfused(step) || !has_glu_epilogue(activation, Scaling::kNone)) {
    const Matrix gate_up = step.scratch(routes.pairs(), 2 * out.values.cols, dtype_);
    (*this)(step, routes, x, gate_up);
    return step.run(Glu{.gate_up = gate_up, .out = out, .activation = activation});
  }
  const ExpertGemm op = gemm(step, routes, x, {});
  // Taken even if it goes unused: the step that sizes the arena may fuse where a smaller does not.
  const Matrix wide =
      step.scratch(out.scaling == Scaling::kNone ? 0 : routes.pairs(), out.values.cols, dtype_);
  if (try_glu(step, op, activation, out)) return;
  try_glu(step, op, activation, {wide});  // which every kernel can write
  step.run(Convert{.in = {wide}, .out = out});
}

}  // namespace tokenmill
