#include "layers/moe/moe.h"

#include <algorithm>

#include "base/error.h"
#include "kernels/lora/row_lora.h"
#include "kernels/moe/expert_gemv.h"
#include "kernels/moe/replay_routes.h"
#include "kernels/pointwise/convert.h"
#include "kernels/pointwise/pointwise.h"
#include "kernels/pointwise/swiglu.h"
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

LinearSpec router_spec(const Scope& scope, const MoeConfig& config) {
  LinearSpec spec{
      .parts = {{(scope / config.names.router).path(), Slice::whole(config.router.experts)}},
      .inputs = Slice::whole(config.hidden),
      .keep_wide = true,
      .always_dequantise = true};
  if (config.shared_gate) {
    spec.parts.push_back({(scope / "shared_expert_gate").path(), Slice::whole(1)});
  }
  return spec;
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

bool has_stacked_experts(const Scope& scope, const MoeConfig& config) {
  if (config.stacked) return true;
  return scope.context().weights.find((scope / config.names.stacked_gate_up).path()) != nullptr;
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

Matrix load_replayed_routes(const Scope& scope, const RouterRule& rule, int layer) {
  const auto& layers = scope.context().replayed_routes;
  if (layers.empty()) return {};
  const std::vector<int>& experts = layers[layer % layers.size()];
  const auto exists = [&](int expert) { return expert >= 0 && expert < rule.experts; };
  require(!experts.empty() && experts.size() % rule.choices == 0 &&
              std::ranges::all_of(experts, exists),
          "the routing to replay in {} must give each token {} of its {} experts", scope.path(),
          rule.choices, rule.experts);
  return {scope.context().weights.upload(std::vector<float>(experts.begin(), experts.end())),
          DType::kF32, std::ssize(experts) / rule.choices, rule.choices};
}

}  // namespace

Moe::Moe(const Scope& scope, const MoeConfig& config, const RouteLog& log, int log_layer)
    : rule_(config.router),
      held_(held_experts(scope, rule_.experts)),
      router_(router_spec(scope, config), scope, "gemm router"),
      squared_relu_(config.squared_relu),
      log_(log),
      log_layer_(log_layer) {
  if (log.layers > 0 && !scope.context().weights.skips()) {
    scope.context().logged_layers.push_back(log_layer);
  }
  const ExpertNames& names = config.names;
  const Slice inputs = Slice::whole(config.latent > 0 ? config.latent : config.hidden);
  const Slice width = held_width(scope, config.width);
  if (has_stacked_experts(scope, config)) {
    gate_up_ = load_stacked_experts(scope / names.stacked_gate_up, held_, squared_relu_ ? 1 : 2,
                                    width, inputs);
    down_ = load_stacked_experts(scope / names.stacked_down, held_, 1, inputs, width);
  } else {
    gate_up_ = squared_relu_ ? load_experts(scope, held_, {names.up}, width, inputs)
                             : load_experts(scope, held_, {names.gate, names.up}, width, inputs);
    down_ = load_experts(scope, held_, {names.down}, inputs, width);
  }
  std::vector<ExpertProjection> gate_up{{names.gate, "gate_proj"}, {names.up, "up_proj"}};
  if (squared_relu_) gate_up.erase(gate_up.begin());
  const Scope experts = scope / names.experts;
  gate_up_targets_ = add_expert_targets(experts, held_, gate_up_, gate_up, width, inputs);
  down_targets_ =
      add_expert_targets(experts, held_, down_, {{names.down, "down_proj"}}, inputs, width);
  if (config.latent > 0) {
    const auto projection = [&](const char* name, int to, int from) {
      return Linear(
          {.parts = {{(scope / name).path(), Slice::whole(to)}}, .inputs = Slice::whole(from)},
          scope, "gemm expert latent");
    };
    latent_ = Latent{projection("fc1_latent_proj", config.latent, config.hidden),
                     projection("fc2_latent_proj", config.hidden, config.latent)};
  }
  if (log.layers > 0) replayed_ = load_replayed_routes(scope, rule_, log_layer);
  if (config.router_bias) {
    WeightLoader& weights = scope.context().weights;
    const Matrix bias = weights.allocate(1, rule_.experts, DType::kF32);
    weights.fill_vector((scope / "gate" / "e_score_correction_bias").path(),
                        Slice::whole(rule_.experts), bias, {.deviation = 0.01F});
    if (!replayed_.present()) router_bias_ = bias.at<float>(0);
  }
  if (config.shared_width == 0) return;
  const Scope shared = scope / config.shared_name;
  const MlpConfig mlp{.hidden = config.hidden,
                      .intermediate = config.shared_width,
                      .fused = config.shared_fused,
                      .caller_sums = config.latent == 0};
  if (squared_relu_) {
    shared_relu_.emplace(shared, mlp);
  } else {
    shared_.emplace(shared, mlp);
  }
}

void Moe::score_experts(Step& step, const LinearInput& x, const Matrix& logits) const {
  router_(step, x, logits);
  if (!replayed_.present()) return;
  step.run(ReplayRoutes{step.batch(), replayed_, logits.col_range(0, rule_.experts)});
}

Routes Moe::route(Step& step, const Matrix& logits, const Convert& input) const {
  Routes routes{.rows = step.batch().rows,
                .choices = rule_.choices,
                .experts = rule_.experts,
                .first_expert = static_cast<int>(held_.first),
                .held_experts = static_cast<int>(held_.count)};
  routes.place_at(step.scratch(1, routes.bytes(), DType::kFp8).data);
  step.run(RouteTokens{.batch = step.batch(),
                       .rule = rule_,
                       .logits = logits,
                       .bias = router_bias_,
                       .routes = routes,
                       .log = log_,
                       .log_layer = log_layer_,
                       .input = input});
  return routes;
}

bool Moe::adapts_experts(const Step& step) const {
  return step.lora_rank_groups() > 0 && down_targets_.count > 0;
}

// Adapters need each projection's result before the activation, and its input unquantised.
Matrix Moe::run_unfused_experts(Step& step, const Routes& routes, const Matrix& x) const {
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
  if (squared_relu_) {
    project(/*first=*/true, x, gated);
    step.run(Pointwise{.formula = Formula::kSquaredRelu, .in = gated, .out = gated});
  } else {
    const Step::Frame own(step);
    const Matrix gate_up = step.scratch(routes.pairs(), 2 * gated.cols, x.dtype);
    project(/*first=*/true, x, gate_up);
    step.run(SwiGlu{.gate_up = gate_up, .out = {gated}});
  }
  project(/*first=*/false, gated, out);
  return out;
}

Matrix Moe::run_experts(Step& step, const Routes& routes, const Matrix& x,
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
                   .epilogue = squared_relu_ ? Epilogue::kStore : Epilogue::kSwiGlu};
  const Operand gated = first.out;
  if (gated.scaling != Scaling::kNone) {
    // Taken even if unused: the step that sizes the arena may fuse where a smaller does not.
    const Matrix wide = step.scratch(routes.pairs(), gated.values.cols, x.dtype);
    // A row's scale depends on more than one tile.
    if (squared_relu_ || gated.scaling == Scaling::kRow || !can_fuse(first, step.stream())) {
      first.out = {wide};
    }
  }
  step.run(first, "experts gate_up");
  if (squared_relu_) {
    const Matrix& values = first.out.values;
    step.run(Pointwise{.formula = Formula::kSquaredRelu, .in = values, .out = values});
  }
  if (first.out.scaling != gated.scaling) step.run(Convert{.in = first.out, .out = gated});
  step.run(ExpertGemm{.routes = routes, .x = gated, .weight = down_.weight, .out = {out}},
           "experts down");
  return out;
}

Matrix Moe::run_shared(Step& step, const LinearInput& x) const {
  if (!shared_ && !shared_relu_) return {};
  const Matrix& in = x.operand.values;
  const Matrix out = step.scratch(in.rows, in.cols, in.dtype);
  if (shared_) (*shared_)(step, x, out);
  if (shared_relu_) (*shared_relu_)(step, x, out);
  return out;
}

void Moe::run_latent(Step& step, const Routes& routes, const Matrix& x, const Matrix& out) const {
  const Matrix narrow = step.scratch(x.rows, latent_->in.outputs(), x.dtype);
  latent_->in(step, {x}, narrow);
  step.run(
      CombineExperts{.routes = routes, .values = run_experts(step, routes, narrow), .out = narrow});
  if (step.ranks().size() > 1) step.all_reduce(narrow);
  latent_->out(step, {narrow}, out);
  if (const Matrix shared = run_shared(step, x); shared.present()) {
    step.run(Pointwise{.formula = Formula::kAdd, .in = out, .other = shared, .out = out});
  }
}

bool Moe::uses_gemv(const Step& step) const {
  return !squared_relu_ && !latent_ && step.lora_rank_groups() == 0 && has_gemv(step.stream()) &&
         fits_expert_gemv(step.batch().rows, rule_.choices, gate_up_.weight.values,
                          down_.weight.values);
}

Matrix Moe::run_as_gemv(Step& step, const Normed& x) const {
  const Step::Frame frame(step);
  const int rows = step.batch().rows;
  const bool alone = step.ranks().size() == 1;
  const Matrix out = alone ? x.stream() : x.update(step);
  LinearInput input = x.input_of(router_, step);
  const Matrix logits = step.scratch(rows, router_.outputs(), DType::kF32);
  // The experts spread evenly over the GPU only behind a `Gemv` that settles.
  input.settles = true;
  const bool shared_follows = shared_ && shared_->uses_gemv(step, rows);
  if (shared_follows) score_experts(step, input, logits);
  const Matrix shared = run_shared(step, input);
  if (!shared_follows) score_experts(step, input, logits);
  step.run(ExpertGemv{
      .batch = step.batch(),
      .rule = rule_,
      .logits = logits.col_range(0, rule_.experts),
      .bias = router_bias_,
      .log = log_,
      .log_layer = log_layer_,
      .logits_settled = shared_follows,
      .first_expert = static_cast<int>(held_.first),
      .held_experts = static_cast<int>(held_.count),
      .x = input.for_gemv(),
      .gate_up = gate_up_.weight,
      .down = down_.weight,
      .gated =
          step.scratch(std::int64_t{rows} * rule_.choices, down_.weight.values.cols, out.dtype),
      .shared = shared,
      .shared_gate = logits.cols > rule_.experts ? logits.col_range(rule_.experts, 1) : Matrix{},
      .out = out,
      .adds = alone});
  if (alone) return {};
  step.all_reduce(out);
  return out;
}

Matrix Moe::operator()(Step& step, const Normed& x) const {
  if (uses_gemv(step)) return run_as_gemv(step, x);
  const Step::Frame frame(step);
  const Matrix out = x.update(step);
  const Matrix input = x.computed_for(router_, step).values;
  const Matrix logits = step.scratch(out.rows, router_.outputs(), DType::kF32);
  score_experts(step, input, logits);
  Convert quantise;
  if (!latent_ && gate_up_.input_scaling == Scaling::kTensor) {
    quantise = {.in = {input}, .out = multiplied_input(step, gate_up_, input.rows)};
  }
  CombineExperts combine{.routes = route(step, logits.col_range(0, rule_.experts), quantise),
                         .out = out};
  if (latent_) {
    run_latent(step, combine.routes, input, out);
    return out;
  }
  combine.values = run_experts(step, combine.routes, input, quantise.out);
  combine.shared = run_shared(step, input);  // this rank's part, so that one sum serves both
  if (logits.cols > rule_.experts) combine.shared_gate = logits.col_range(rule_.experts, 1);
  step.run(combine);
  if (step.ranks().size() > 1) step.all_reduce(out);
  return out;
}

}  // namespace tokenmill
