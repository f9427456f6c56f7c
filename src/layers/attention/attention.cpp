#include "layers/attention/attention.h"

#include <cmath>

#include "base/format.h"
#include "kernels/attention/rope_attention.h"
#include "layers/attention/projections.h"

namespace tokenmill {
namespace {

ScoreRules load_score_rules(const Scope& scope, const AttentionSpec& spec) {
  WeightLoader& weights = scope.context().weights;
  const Slice own = scope.share_heads(spec.shape.heads, 1);
  ScoreRules rules{.softcap = spec.softcap};
  if (!spec.alibi_slopes.empty()) {
    const auto first = spec.alibi_slopes.begin() + own.first;
    rules.slopes = weights.upload(std::vector<float>(first, first + own.count));
  }
  if (spec.sinks) {
    const Matrix sinks = weights.allocate(1, own.count, DType::kF32);
    weights.fill_vector((scope / spec.names.sinks).path(), own, sinks, {.mean = 2, .deviation = 1});
    rules.sinks = sinks.at<float>(0);
  }
  return rules;
}

}  // namespace

Attention::Attention(const Scope& parent, const AttentionSpec& spec)
    : Attention(parent / spec.name, spec, declare_kv_pages(parent, spec)) {}

Attention::Attention(const Scope& scope, const AttentionSpec& spec, const KvPages& pages)
    : pages_(pages),
      inputs_(scope, spec, pages),
      op_{.shape = pages.shape,
          .softmax_scale = spec.softmax_scale > 0
                               ? spec.softmax_scale
                               : 1 / std::sqrt(static_cast<float>(spec.shape.head_dim)),
          .scores = load_score_rules(scope, spec),
          .bidirectional_images = spec.bidirectional_images},
      outputs_(scope, spec, pages),
      projection_(output_projection(scope, spec), scope, "gemm output"),
      plan_key_(text("attention {} {} {} {} {} {} {} {}", op_.shape.heads, op_.shape.kv_heads,
                     op_.shape.head_dim, op_.shape.visibility.window, op_.shape.visibility.chunk,
                     pages.unscaled.state.kind, name_of(pages.unscaled.dtype),
                     op_.bidirectional_images ? "images" : "causal")) {}

void* Attention::planned_workspace(Step& step) const {
  return step.once(plan_key_, [&] {
    const Batch& batch = step.batch();
    void* workspace = step.keep_bytes(attention_workspace_bytes(batch, op_.shape, step.stream()));
    step.run(PlanAttention{.batch = batch,
                           .shape = op_.shape,
                           .cache = pages_.cache(),
                           .workspace = workspace,
                           .bidirectional_images = op_.bidirectional_images});
    return workspace;
  });
}

void Attention::fill_cache(Step& step, const Matrix& input) const {
  const Step::Frame frame(step);
  inputs_(step, BranchInput(input), input.dtype);
}

BranchResult Attention::operator()(Step& step, const BranchCall& call) const {
  PagedAttention op = op_;
  op.batch = step.batch();
  op.cache = pages_.cache();
  op.workspace = planned_workspace(step);
  const auto [queries, gates, fused, rope] =
      inputs_(step, call.input, call.out.dtype, !call.unread);
  op.queries = queries;
  op.follows_gemm = fused;
  const bool scales_heads = !call.may_narrow && !op.scores.change_scores();
  // Writing FP8 skips a rounding, so a row's bits would depend on whether its step has adapters.
  op.out =
      outputs_.needed() || step.stream().deterministic()
          ? Operand{step.scratch(queries.rows, queries.cols, queries.dtype)}
          : projection_.piecewise_input(step, queries.rows, scales_heads ? op.shape.head_dim : 0);
  if (rope.qkv.present()) {
    step.run(RopeAndAttention{rope, op});
  } else if (!call.unread) {
    step.run(op);
  }
  if (!outputs_.needed()) return {&projection_, op.out};
  return {&projection_, {outputs_(step, op.out.values, gates)}};
}

}  // namespace tokenmill
