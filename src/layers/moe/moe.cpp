#include "layers/moe/moe.h"

#include <algorithm>

#include "base/error.h"
#include "base/format.h"
#include "kernels/moe/replay_routes.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {
namespace {

LinearSpec router_spec(const Scope& scope, const MoeSpec& spec) {
  LinearSpec linear{
      .parts = {{(scope / spec.experts.names.router).path(), Slice::whole(spec.router.experts)}},
      .inputs = Slice::whole(scope.context().hidden),
      .keep_wide = true,
      .always_dequantise = true};
  if (spec.shared_gate) {
    linear.parts.push_back({(scope / spec.experts.names.shared_gate).path(), Slice::whole(1)});
  }
  return linear;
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

// A number for each expert, in any shape.
const float* load_per_expert(const Scope& tensor, int experts, const DummyValues& dummy) {
  WeightLoader& weights = tensor.context().weights;
  const StoredTensor* stored = weights.find(tensor.path());
  const Shape shape =
      stored != nullptr && stored->values() == experts ? stored->shape : Shape{experts};
  const Matrix values = weights.allocate(1, experts, DType::kF32);
  weights.fill(tensor.path(), shape,
               {.rows = Slice::whole(1), .cols = Slice::whole(experts), .out = {values}}, dummy);
  return values.at<float>(0);
}

Norm load_router_norm(const Scope& scope, const RouterNormSpec& spec) {
  const BuildContext& context = scope.context();
  const Matrix weight = context.weights.allocate(1, context.hidden, context.dtype);
  context.weights.fill_vector((scope / spec.weight).path(), Slice::whole(context.hidden), weight,
                              Norm::kDummyWeight);
  return Norm(NormOp{.weight = weight, .epsilon = spec.epsilon});
}

const RouterRule& checked_rule(const Scope& scope, const MoeSpec& spec) {
  validate(spec.router, spec.router_bias);
  const bool scaled = spec.shared_gate || spec.shared_scale != 1;
  require(!scaled || (spec.shared && spec.latent == 0),
          "{}: shared_gate and shared_scale need a shared expert, and no latent", scope.path());
  return spec.router;
}

ExpertsSpec experts_spec(const Scope& scope, const MoeSpec& moe) {
  ExpertsSpec experts = moe.experts;
  experts.experts = moe.router.experts;
  experts.inputs = moe.latent > 0 ? moe.latent : scope.context().hidden;
  return experts;
}

}  // namespace

Moe::Moe(const MoeSpec& spec, const Scope& scope)
    : rule_(checked_rule(scope, spec)),
      router_(router_spec(scope, spec), scope, "gemm router"),
      experts_(scope, experts_spec(scope, spec), spec.router.weighs_inputs),
      softcap_(spec.router_softcap),
      shared_scale_(spec.shared_scale) {
  const ExpertNames& names = spec.experts.names;
  BuildContext& context = scope.context();
  if (ExpertOutput& output = context.experts; output.next_layer < output.layers) {
    const int layer = output.next_layer++;
    const ByteRange own{output.offset + layer * output.layer_bytes, output.layer_bytes};
    log_ = {output.layout->state, 4 * output.layout->words()};
    log_.state.offset += own.offset;
    if (!context.weights.skips()) context.written.push_back(own);
    replayed_ = load_replayed_routes(scope, rule_, layer);
  }
  if (spec.latent > 0) {
    const auto projection = [&](const std::string& name, int to, int from) {
      return Linear(
          {.parts = {{(scope / name).path(), Slice::whole(to)}}, .inputs = Slice::whole(from)},
          scope, "gemm expert latent");
    };
    latent_ = Latent{projection(names.latent_in, spec.latent, scope.context().hidden),
                     projection(names.latent_out, scope.context().hidden, spec.latent)};
  }
  if (spec.router_bias) {
    const float* bias =
        load_per_expert(scope / names.router_bias, rule_.experts, {.deviation = 0.01F});
    if (!replayed_.present()) router_bias_ = bias;
  }
  if (spec.expert_scales) {
    expert_scales_ =
        load_per_expert(scope / names.expert_scales, rule_.experts, Norm::kDummyWeight);
  }
  if (spec.router_norm) router_norm_ = load_router_norm(scope, *spec.router_norm);
  if (spec.shared) shared_.emplace(scope, *spec.shared, /*caller_sums=*/spec.latent == 0);
  for (int which = 0; which < kResults; ++which) {
    result_keys_[which] = text("moe result {} {} {} {}", which, rule_.choices,
                               experts_.held().count, router_.outputs());
  }
}

void Moe::score_experts(Step& step, const LinearInput& x, const Matrix& logits) const {
  router_(step, x, logits);
  const Matrix own = logits.col_range(0, rule_.experts);
  if (softcap_ > 0) {
    step.run(Pointwise{.formula = Formula::kSoftcap, .in = own, .factor = softcap_, .out = own});
  }
  if (replayed_.present()) step.run(ReplayRoutes{step.batch(), replayed_, own});
}

// Every layer with these shapes gets the same memory.
Matrix Moe::result(Step& step, Result which, std::int64_t rows, std::int64_t cols,
                   DType dtype) const {
  if (!leaves_combining(step)) return step.scratch(rows, cols, dtype);
  void* data = step.once(result_keys_[which], [&] { return step.keep(rows, cols, dtype).data; });
  return {data, dtype, rows, cols, round_up(cols, 16 / size_of(dtype))};
}

Routes Moe::route(Step& step, const Matrix& logits, RowChoice wanted) const {
  if (4 * wanted.count > 3 * logits.rows) wanted = {};  // too few to save any reading
  Routes routes{.rows = step.batch().rows,
                .choices = rule_.choices,
                .experts = rule_.experts,
                .first_expert = static_cast<int>(experts_.held().first),
                .held_experts = static_cast<int>(experts_.held().count)};
  routes.place_at(result(step, kRoutes, 1, routes.bytes(), DType::kFp8).data);
  step.run(RouteTokens{.batch = step.batch(),
                       .rule = rule_,
                       .logits = logits,
                       .bias = router_bias_,
                       .routes = routes,
                       .log = log_,
                       .expert_scales = expert_scales_,
                       .wanted = wanted.rows,
                       .wanted_count = static_cast<int>(wanted.count)});
  return routes;
}

Matrix Moe::run_shared(Step& step, const LinearInput& x) const {
  if (!shared_) return {};
  const Matrix& in = x.operand.values;
  const Matrix out = step.scratch(in.rows, in.cols, in.dtype);
  (*shared_)(step, x, out);
  return out;
}

void Moe::run_latent(Step& step, const Routes& routes, const Matrix& x, const Matrix& out) const {
  const Matrix narrow = step.scratch(x.rows, latent_->in.outputs(), x.dtype);
  latent_->in(step, {x}, narrow);
  const Matrix values = step.scratch(routes.pairs(), narrow.cols, x.dtype);
  experts_(step, routes, {narrow}, values);
  step.run(CombineExperts{
      .routes = routes, .values = values, .out = narrow, .weighs = !rule_.weighs_inputs});
  if (step.ranks().size() > 1) step.all_reduce(narrow);
  latent_->out(step, {narrow}, out);
  if (const Matrix shared = run_shared(step, x); shared.present()) {
    step.run(Pointwise{.formula = Formula::kAdd, .in = out, .other = shared, .out = out});
  }
}

bool Moe::uses_gemv(const Step& step) const { return !latent_ && experts_.uses_gemv(step, rule_); }

LinearInput Moe::scored_input(Step& step, const BranchCall& call, const LinearInput& input) const {
  return router_norm_ ? call.input.under(*router_norm_).read_by(router_, step) : input;
}

void Moe::run_experts_as_gemv(Step& step, ExpertGemv op, const Matrix& logits) const {
  op.batch = step.batch();
  op.rule = rule_;
  op.logits = logits.col_range(0, rule_.experts);
  op.bias = router_bias_;
  op.log = log_;
  if (logits.cols > rule_.experts) op.shared_gate = logits.col_range(rule_.experts, 1);
  op.expert_scales = expert_scales_;
  op.shared_scale = shared_scale_;
  experts_.run_as_gemv(step, op);
  if (step.ranks().size() > 1) step.all_reduce(op.out);
}

BranchResult Moe::run_as_gemv(Step& step, const BranchCall& call) const {
  const int rows = step.batch().rows;
  const bool adds = step.ranks().size() == 1 && call.add_to.present();
  LinearInput input = call.input.read_by(router_, step);
  LinearInput scored = scored_input(step, call, input);
  const Matrix logits = step.scratch(rows, router_.outputs(), DType::kF32);
  // The experts spread evenly over the GPU only behind a `Gemv` that settles.
  input.settles = scored.settles = true;
  const bool shared_follows = shared_ && shared_->uses_gemv(step, rows);
  if (shared_follows) score_experts(step, scored, logits);
  const Matrix shared = run_shared(step, input);
  if (!shared_follows) score_experts(step, scored, logits);
  run_experts_as_gemv(step,
                      {.logits_settled = shared_follows,
                       .x = input.for_gemv(),
                       .shared = shared,
                       .out = adds ? call.add_to : call.out,
                       .adds = adds},
                      logits);
  return {.added = adds};
}

// The MLP runs between the router and the experts, whose first weights arrive meanwhile.
bool Moe::try_beside(Step& step, const BranchCall& call, const Mlp& mlp,
                     const BranchCall& beside) const {
  const int rows = step.batch().rows;
  if (shared_ || !uses_gemv(step) || !mlp.ends_with_gemv(step, rows)) return false;
  const Step::Frame frame(step);
  const LinearInput input = call.input.read_by(router_, step);
  const Matrix logits = step.scratch(rows, router_.outputs(), DType::kF32);
  score_experts(step, scored_input(step, call, input), logits);
  const BranchResult dense = mlp(step, beside);
  LinearInput gated(dense.in);
  gated.settles = true;
  (*dense.last)(step, gated, beside.out);
  run_experts_as_gemv(step, {.logits_settled = true, .x = input.for_gemv(), .out = call.out},
                      logits);
  return true;
}

BranchResult Moe::operator()(Step& step, const BranchCall& call) const {
  if (uses_gemv(step)) return run_as_gemv(step, call);
  const Matrix& out = call.out;
  const Operand quantised = latent_ ? Operand{} : experts_.quantised_input(step, out.rows);
  const Matrix input = call.input.computed_for(router_, step, quantised).values;
  const Matrix logits = result(step, kLogits, out.rows, router_.outputs(), DType::kF32);
  if (router_norm_) {
    const Step::Frame frame(step);
    score_experts(step, call.input.under(*router_norm_).computed_for(router_, step), logits);
  } else {
    score_experts(step, input, logits);
  }
  CombineExperts combine{.routes = route(step, logits.col_range(0, rule_.experts), call.wanted),
                         .out = out,
                         .shared_scale = shared_scale_,
                         .weighs = !rule_.weighs_inputs};
  if (latent_) {
    run_latent(step, combine.routes, input, out);
    return {};
  }
  combine.values = result(step, kValues, combine.routes.pairs(), out.cols, out.dtype);
  // This rank's part, so that one sum serves both.
  if (shared_) combine.shared = result(step, kShared, out.rows, out.cols, out.dtype);
  if (logits.cols > rule_.experts) combine.shared_gate = logits.col_range(rule_.experts, 1);
  run_experts(step, input, quantised, combine);
  if (leaves_combining(step)) return {.combine = combine};
  step.run(combine);
  if (step.ranks().size() > 1) step.all_reduce(out);
  return {};
}

void Moe::run_experts(Step& step, const Matrix& x, const Operand& quantised,
                      const CombineExperts& results) const {
  {
    const Step::Frame frame(step);
    const SharedExpert shared =
        shared_ ? shared_->as_expert(step, experts_.activation(), results.shared) : SharedExpert{};
    const Operand in = quantised.values.present() ? quantised : Operand{x};
    if (experts_(step, results.routes, in, results.values, shared)) return;
  }
  if (shared_) (*shared_)(step, x, results.shared);
}

}  // namespace tokenmill
