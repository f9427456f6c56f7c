#include "layers/attention/attention.h"

#include <cmath>

#include "base/error.h"
#include "checkpoint/kv_scales.h"
#include "kernels/attention/attention.h"
#include "kernels/attention/rope.h"
#include "kernels/pointwise/pointwise.h"

namespace tokenmill {
namespace {

// Makes dummy attention sharp enough to pick out tokens, so that context and position matter.
constexpr float kDummyQkvGain = 1.5F;

AttentionShape shape_on_rank(const Scope& scope, const AttentionShape& whole) {
  return {.heads = scope.own_heads(whole.heads, "attention"),
          .kv_heads = static_cast<int>(scope.share_heads(whole.kv_heads, 1).count),
          .head_dim = whole.head_dim,
          .visibility = {scope.limited_window(whole.visibility.window)}};
}

// Queries, keys and values.
LinearSpec plain_qkv_spec(const Scope& scope, const AttentionSpec& attention) {
  const AttentionShape& shape = attention.shape;
  const Slice kv = scope.share_heads(shape.kv_heads, shape.head_dim);
  const auto inputs = std::max<std::int64_t>(std::ssize(attention.input_norms), 1);
  return {.parts = scope.linear_parts(
              {{attention.names.queries, scope.share_heads(shape.heads, shape.head_dim)},
               {attention.names.keys, kv},
               {attention.names.values, kv}},
              attention.transposed),
          .inputs = Slice::whole(inputs * scope.context().hidden),
          .bias = attention.qkv_bias,
          .dummy_gain = kDummyQkvGain};
}

LinearSpec qkv_spec(const Scope& scope, const AttentionSpec& attention) {
  const AttentionShape& shape = attention.shape;
  LinearSpec spec = plain_qkv_spec(scope, attention);
  if (!attention.gated) return spec;
  // The gates move from between the queries to after the values.
  const LinearPart both = spec.parts.front();
  const Slice& own = both.outputs;
  std::vector<LinearPart> queries;
  for (std::int64_t row = 2 * own.first; row < 2 * (own.first + own.count);
       row += 2 * shape.head_dim) {
    queries.push_back({both.module, {row, shape.head_dim, 2 * own.total}});
    spec.parts.push_back({both.module, {row + shape.head_dim, shape.head_dim, 2 * own.total}});
  }
  spec.parts.insert(spec.parts.erase(spec.parts.begin()), queries.begin(), queries.end());
  return spec;
}

KvCache declare_kv_cache(const Scope& parent, const AttentionSpec& spec,
                         const AttentionShape& shape) {
  const Scope scope = parent / spec.name;
  BuildContext& context = scope.context();
  if (context.kv_dtype == DType::kFp8 && shape.head_dim % 16 != 0) {
    require(!context.kv_dtype_demanded,
            "an FP8 KV cache needs a head size that is a multiple of 16, and this model's is {}; "
            "leave the cache's dtype at auto",
            shape.head_dim);
    context.kv_dtype = context.dtype;
  }
  const LinearSpec qkv = plain_qkv_spec(scope, spec);
  KvSource source{.module = scope.path(),
                  .keys = qkv.parts[1],
                  .values = qkv.parts[2],
                  .bias = spec.qkv_bias,
                  .rope_factor = spec.rope.factor};
  for (const NormSpec& norm : spec.input_norms) {
    source.input_norms.push_back({(parent / norm.name).path(), norm.one_plus, norm.bias});
  }
  if (spec.head_norms)
    source.key_norm = {(scope / spec.names.key_norm).path(), spec.head_norms->one_plus};
  const KvScales scales = find_kv_scales(source, context.kv_dtype == DType::kFp8, context.weights);
  return {.state = context.state.declare_paged(kv_bytes_per_token(shape, context.kv_dtype),
                                               shape.visibility.window),
          .dtype = context.kv_dtype,
          .key_scale = scales.key,
          .value_scale = scales.value};
}

}  // namespace

Attention::Attention(const Scope& parent, const AttentionSpec& spec)
    : Attention(parent, parent / spec.name, spec) {}

Attention::Attention(const Scope& parent, const Scope& scope, const AttentionSpec& spec)
    : shape_(shape_on_rank(scope, spec.shape)),
      rotary_(scope, spec.rope),
      qkv_(qkv_spec(scope, spec), scope, "gemm qkv"),
      output_({.parts = scope.linear_parts(
                   {{spec.names.output, Slice::whole(scope.context().hidden)}}, spec.transposed),
               .inputs = scope.share_heads(spec.shape.heads, spec.shape.head_dim),
               .bias = spec.output_bias},
              scope, "gemm output"),
      gated_(spec.gated),
      softmax_scale_(spec.softmax_scale > 0 ? spec.softmax_scale
                                            : 1 / std::sqrt(static_cast<float>(shape_.head_dim))),
      cache_(declare_kv_cache(parent, spec, shape_)),
      plan_key_(text("attention {} {} {} {} {}", shape_.heads, shape_.kv_heads, shape_.head_dim,
                     cache_.state.kind, name_of(cache_.dtype))) {
  if (!spec.head_norms) return;
  require<Error>(!spec.head_norms->layer_norm, "{}: heads can have only RMSNorm", scope.path());
  epsilon_ = spec.head_norms->epsilon;
  const auto load = [&](const std::string& name) {
    return Norm(scope, spec.head_norms->named(name), shape_.head_dim, {kDummyQkvGain, 0.1F})
        .op()
        .weight;
  };
  query_norm_ = load(spec.names.query_norm);
  key_norm_ = load(spec.names.key_norm);
}

void* Attention::planned_workspace(Step& step) const {
  return step.once(plan_key_, [&] {
    const Batch& batch = step.batch();
    void* workspace = step.keep_bytes(attention_workspace_bytes(batch, shape_, step.stream()));
    step.run(
        PlanAttention{.batch = batch, .shape = shape_, .cache = cache_, .workspace = workspace});
    return workspace;
  });
}

bool Attention::project(Step& step, const LinearInput& input, const Matrix& angles,
                        const Matrix& qkv) const {
  const std::int64_t gates = gated_ ? std::int64_t{shape_.heads} * shape_.head_dim : 0;
  const RopeAndCache rope{.batch = step.batch(),
                          .shape = shape_,
                          .qkv = qkv.col_range(0, qkv.cols - gates),
                          .angles = angles,
                          .query_norm = query_norm_,
                          .key_norm = key_norm_,
                          .epsilon = epsilon_,
                          .cache = cache_};
  if (!gated_) return qkv_.rope_and_cache(step, input, rope);
  qkv_(step, input, qkv);
  step.run(rope);
  return false;
}

void Attention::fill_cache(Step& step, const Matrix& input) const {
  const Step::Frame frame(step);
  const Matrix angles = rotary_.angles(step);
  project(step, {input}, angles, step.scratch(input.rows, qkv_.outputs(), input.dtype));
}

BranchResult Attention::operator()(Step& step, const BranchCall& call) const {
  const Batch& batch = step.batch();
  void* workspace = planned_workspace(step);
  const Matrix angles = rotary_.angles(step);

  const Matrix qkv = step.scratch(batch.rows, qkv_.outputs(), call.out.dtype);
  const bool fused = project(step, call.input.read_by(qkv_, step), angles, qkv);
  const std::int64_t width = std::int64_t{shape_.heads} * shape_.head_dim;
  // Writing FP8 skips a rounding, so a row's bits would depend on whether its step has adapters.
  const Operand mixed =
      gated_ || step.stream().deterministic()
          ? Operand{step.scratch(batch.rows, width, qkv.dtype)}
          : output_.piecewise_input(step, batch.rows, call.may_narrow ? 0 : shape_.head_dim);
  const PagedAttention attention{.batch = batch,
                                 .shape = shape_,
                                 .queries = qkv.col_range(0, width),
                                 .cache = cache_,
                                 .softmax_scale = softmax_scale_,
                                 .workspace = workspace,
                                 .out = mixed,
                                 .follows_gemm = fused};
  if (!call.unread) step.run(attention);
  if (gated_) {
    step.run(Pointwise{.formula = Formula::kSigmoidGate,
                       .in = mixed.values,
                       .other = qkv.col_range(qkv.cols - width, width),
                       .out = mixed.values});
  }
  return {&output_, mixed};
}

}  // namespace tokenmill
