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

std::vector<LinearPart> stacked_parts(const ExpertLinearSpec& spec, const Scope& scope) {
  const auto [first, count, experts] = spec.held;
  const Slice& outputs = spec.outputs;
  const StackedLayout& layout = spec.layout;
  const std::int64_t projections = std::ssize(spec.projections);
  const bool fused = spec.stacked.size() == 1;
  const std::int64_t each = fused ? projections : 1;  // in one tensor
  const int step = layout.interleaved ? static_cast<int>(each) : 1;
  // Neighbouring matrices that are held whole, and stored as they are held, are read as one part.
  const bool as_held = outputs.is_whole() && fused && step == 1 && !layout.transposed;
  const std::int64_t run = as_held ? count * projections : 1;
  std::vector<LinearPart> parts;
  for (std::int64_t matrix = first * projections; matrix < (first + count) * projections;
       matrix += run) {
    const std::int64_t expert = matrix / projections;
    const std::int64_t projection = matrix % projections;
    const std::int64_t offset = projection % each * (step > 1 ? 1 : outputs.total);
    parts.push_back({.module = (scope / spec.stacked[fused ? 0 : projection]).path(),
                     .outputs = {expert * each * outputs.total + offset + outputs.first * step,
                                 run * outputs.count, experts * each * outputs.total},
                     .stacked = static_cast<int>(experts),
                     .suffix = "",
                     .transposed = layout.transposed,
                     .step = step,
                     .flat = layout.flat});
  }
  return parts;
}

// The name of transformers 5's tensor of all experts.
std::string expert_parameter(const ExpertLinearSpec& spec) {
  return spec.projections.size() > 1 ? "gate_up_proj" : spec.projections.front().role;
}

// `parts` are stored one by one. Only a plain layout has them as ranges of that tensor.
void note_stacked_view(const ExpertLinearSpec& spec, const std::vector<LinearPart>& parts,
                       const Scope& scope) {
  if (spec.layout.transposed || spec.layout.interleaved) return;
  const std::int64_t projections = std::ssize(spec.projections);
  WeightRecipe::View view{{spec.held.total, projections * spec.outputs.total, spec.inputs.total}};
  std::int64_t matrix = spec.held.first * projections;
  for (const LinearPart& part : parts) {
    view.parts.emplace(part.module + part.suffix,
                       matrix++ * spec.outputs.total * spec.inputs.total);
  }
  scope.context().weights.note_view((scope / spec.module / expert_parameter(spec)).path(),
                                    std::move(view));
}

LinearWeights load_experts(const ExpertLinearSpec& spec, const Scope& scope) {
  const auto [first, count, experts] = spec.held;
  LinearSpec all{.inputs = spec.inputs,
                 .bias = spec.bias,
                 .expert_outputs = spec.outputs.count,
                 .experts = static_cast<int>(count)};
  if (!spec.stacked.empty()) {
    all.parts = stacked_parts(spec, scope);
  } else {
    for (int expert = 0; expert < experts; ++expert) {
      const Scope own = scope / spec.module / expert;
      if (expert >= first && expert < first + count) {
        std::ranges::copy(one_expert(spec, own).parts, std::back_inserter(all.parts));
      } else {
        scope.context().weights.leave_to_others(own.path() + ".");
      }
    }
    note_stacked_view(spec, all.parts, scope);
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
    const std::string& role = spec.projections[i].role;
    const bool alternates = spec.layout.interleaved;
    scope.context().adapter_targets->at(range.first + i).experts =
        ExpertTarget{.held = spec.held,
                     .role = role,
                     .parameter = expert_parameter(spec),
                     .parameter_outputs = {alternates ? i : i * width, width, range.count * width},
                     .parameter_step = alternates ? range.count : 1,
                     .transposed = spec.layout.transposed,
                     .unmarked = spec.layout.unmarked,
                     .bias = spec.bias};
  }
}

// Adapters need each projection's result before the activation, and its input unquantised. On a GPU
// fusing skips a rounding, unless the weights have 4 bits, so a row's bits would depend on whether
// its step has adapters.
bool ExpertLinear::runs_unfused(const Step& step) const {
  return adapters_.active(step) ||
         (!is_q4() && step.stream().deterministic() && step.stream().kind() == DeviceKind::kCuda);
}

Operand ExpertLinear::input(Step& step, std::int64_t rows) const {
  return runs_unfused(step) ? wide_input(step, rows) : multiplied_input(step, rows);
}

ExpertGemm ExpertLinear::gemm(Step& step, const Routes& routes, const Operand& x,
                              const Matrix& out) const {
  return {.routes = routes,
          .x = converted(step, x),
          .gather = gathers_,
          .weight = weight().operand(),
          .out = {out},
          .bias = bias()};
}

Q4ExpertGemm ExpertLinear::q4_gemm(Step& step, const Routes& routes, const Operand& x,
                                   const Matrix& out) const {
  return {.routes = routes,
          .x = permuted(step, converted(step, x).values, routes, gathers_),
          .gather = gathers_ && weight().q4.order == nullptr,
          .weight = weight().q4,
          .bias = bias(),
          .out = out};
}

void ExpertLinear::operator()(Step& step, const Routes& routes, const Operand& x, const Matrix& out,
                              bool routes_settled) const {
  const Step::Frame frame(step);
  if (is_q4()) {
    Q4ExpertGemm op = q4_gemm(step, routes, x, out);
    op.routes_settled = routes_settled;
    step.run(op, label_);
  } else {
    step.run(gemm(step, routes, x, out), label_);
  }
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
  if (runs_unfused(step) || !has_glu_epilogue(activation, is_q4() ? out.scaling : Scaling::kNone)) {
    const Matrix gate_up = step.scratch(routes.pairs(), 2 * out.values.cols, dtype_);
    (*this)(step, routes, x, gate_up);
    return step.run(Glu{.gate_up = gate_up, .out = out, .activation = activation});
  }
  if (is_q4()) {
    Q4ExpertGemm op = q4_gemm(step, routes, x, out.values);
    op.epilogue = Epilogue::kGlu;
    op.activation = activation;
    return step.run(op, label_);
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
