#include "layers/attention.h"

#include <cmath>

#include "base/error.h"
#include "kernels/attention.h"
#include "kernels/rope.h"

namespace tokenmill {
namespace {

// Makes dummy attention sharp enough to pick out tokens, so that context and position matter.
constexpr float kDummyQkvGain = 1.5F;

AttentionShape shape_on_rank(const Scope& scope, const AttentionShape& whole, int layer,
                             int max_positions) {
  const BuildContext& context = scope.context();
  require(whole.heads % context.ranks.size() == 0,
          "{} ranks cannot share {} attention heads; use a number that divides them",
          context.ranks.size(), whole.heads);
  int window = whole.window > 0 ? whole.window : max_positions;
  if (const std::vector<int>& limits = context.window_limits; !limits.empty()) {
    window = std::min(window, limits[layer % limits.size()]);
  }
  return {.heads = static_cast<int>(scope.share_heads(whole.heads, 1).count),
          .kv_heads = static_cast<int>(scope.share_heads(whole.kv_heads, 1).count),
          .head_dim = whole.head_dim,
          .window = window < max_positions ? window : 0};
}

LinearSpec qkv_spec(const Scope& scope, const AttentionConfig& config) {
  const AttentionShape& shape = config.shape;
  const Slice kv = scope.share_heads(shape.kv_heads, shape.head_dim);
  return {.parts = {{(scope / "q_proj").path(), scope.share_heads(shape.heads, shape.head_dim)},
                    {(scope / "k_proj").path(), kv},
                    {(scope / "v_proj").path(), kv}},
          .inputs = Slice::whole(config.hidden),
          .bias = config.qkv_bias,
          .dummy_gain = kDummyQkvGain};
}

// `kind` is 'k' or 'v'. The names are ModelOpt's, compressed-tensors' and an older one for both.
float read_kv_scale(const Scope& scope, char kind) {
  WeightLoader& weights = scope.context().weights;
  if (weights.dummy()) return weights.scheme().fp8_kv ? kDummyActivationScale : 1;
  const float scale =
      weights.read_scale({text("{0}.{1}_proj.{1}_scale", scope.path(), kind),
                          text("{}.{}_scale", scope.path(), kind), scope.path() + ".kv_scale"});
  return scale > 0 ? scale : 1;
}

KvCache declare_kv_cache(const Scope& scope, const AttentionShape& shape) {
  BuildContext& context = scope.context();
  if (context.kv_dtype == DType::kFp8 && shape.head_dim % 16 != 0) {
    require(!context.kv_dtype_demanded,
            "an FP8 KV cache needs a head size that is a multiple of 16, and this model's is {}; "
            "leave the cache's dtype at auto",
            shape.head_dim);
    context.kv_dtype = context.dtype;
  }
  const float key_scale = read_kv_scale(scope, 'k');
  const float value_scale = read_kv_scale(scope, 'v');
  const bool fp8 = context.kv_dtype == DType::kFp8;
  return {.state = context.state.declare_paged(kv_bytes_per_token(shape, context.kv_dtype),
                                               shape.window),
          .dtype = context.kv_dtype,
          .key_scale = fp8 ? key_scale : 1,
          .value_scale = fp8 ? value_scale : 1};
}

}  // namespace

Attention::Attention(const Scope& scope, const AttentionConfig& config, const Rotary& rotary,
                     int layer)
    : shape_(shape_on_rank(scope, config.shape, layer, rotary.max_positions())),
      rotary_(rotary),
      qkv_(qkv_spec(scope, config), scope, "gemm qkv"),
      output_({.parts = {{(scope / "o_proj").path(), Slice::whole(config.hidden)}},
               .inputs = scope.share_heads(config.shape.heads, config.shape.head_dim),
               .bias = config.output_bias},
              scope, "gemm output"),
      epsilon_(config.epsilon),
      cache_(declare_kv_cache(scope, shape_)),
      plan_key_(scope.step_key(text("attention {} {} {} {} {}", shape_.heads, shape_.kv_heads,
                                    shape_.head_dim, cache_.state.kind, name_of(cache_.dtype)))) {
  if (config.head_norms) {
    query_norm_ = (scope / "q_norm").vector(shape_.head_dim, {kDummyQkvGain, 0.1F});
    key_norm_ = (scope / "k_norm").vector(shape_.head_dim, {kDummyQkvGain, 0.1F});
  }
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

Matrix Attention::operator()(Step& step, const Normed& x) const {
  const Step::Frame frame(step);
  const Batch& batch = step.batch();
  void* workspace = planned_workspace(step);
  const Matrix angles = rotary_.angles(step);

  const Matrix qkv = step.scratch(batch.rows, qkv_.outputs(), x.update(step).dtype);
  qkv_.rope_and_cache(step, x.input_of(qkv_, step),
                      {.batch = batch,
                       .shape = shape_,
                       .qkv = qkv,
                       .angles = angles,
                       .query_norm = query_norm_,
                       .key_norm = key_norm_,
                       .epsilon = epsilon_,
                       .cache = cache_});
  const Operand mixed = output_.piecewise_input(step, batch.rows);
  step.run(PagedAttention{.batch = batch,
                          .shape = shape_,
                          .queries = qkv.col_range(0, mixed.values.cols),
                          .cache = cache_,
                          .softmax_scale = 1 / std::sqrt(static_cast<float>(shape_.head_dim)),
                          .workspace = workspace,
                          .out = mixed});
  return x.finish(step, output_, x.narrow(step, mixed));
}

}  // namespace tokenmill
