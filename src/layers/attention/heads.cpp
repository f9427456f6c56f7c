#include "layers/attention/heads.h"

#include "kernels/attention/rope_attention.h"
#include "layers/attention/projections.h"

namespace tokenmill {
namespace {

// Makes dummy attention sharp enough to pick out tokens, so that context and position matter.
constexpr DummyValues kDummyHeadGains{.mean = 1.5F, .deviation = 0.1F};

// With angles of zero, heads that have no positions can still be cached by their GEMM.
RopeSpec rope_or_zeros(const AttentionSpec& spec) {
  if (!spec.rope.frequencies.empty()) return spec.rope;
  return {std::vector<float>(spec.shape.head_dim / 2)};
}

// The weight and the bias, with a row for all of this rank's heads or for each.
std::pair<Matrix, Matrix> load_head_norm(const Scope& scope, const NormSpec& norm,
                                         HeadNormKind kind, int heads, int size) {
  const Slice own = scope.share_heads(heads, 1);
  if (kind == HeadNormKind::kShared || kind == HeadNormKind::kAllHeads) {
    const int rows = kind == HeadNormKind::kShared ? 1 : heads;
    const NormOp whole = Norm(scope, norm, rows * size, kDummyHeadGains).op();
    const auto share = [&](const Matrix& all) {
      if (rows == 1 || !all.present()) return all;
      return Matrix{all.data, all.dtype, heads, size}.row_range(own.first, own.count);
    };
    return {share(whole.weight), share(whole.bias)};
  }
  const Scope module = scope / norm.name;
  WeightLoader& weights = scope.context().weights;
  const Matrix all = weights.allocate(heads, size, scope.context().dtype);
  if (kind == HeadNormKind::kStacked) {
    weights.fill(module.path() + ".weight",
                 {.rows = Slice::whole(heads), .cols = Slice::whole(size), .out = {all}},
                 kDummyHeadGains);
  }
  for (int head = 0; head < heads && kind == HeadNormKind::kListed; ++head) {
    weights.fill_vector((module / "norms" / head).path() + ".weight", Slice::whole(size),
                        all.row_range(head, 1), kDummyHeadGains);
  }
  return {all.row_range(own.first, own.count), {}};
}

// Over the heads of all ranks. Those that several ranks repeat count alike, so the mean is right.
Matrix mean_squares_of_ranks(Step& step, const Matrix& first, const Matrix& second) {
  const Matrix means = step.scratch(first.rows, 2, DType::kF32);
  const int ranks = step.ranks().size();
  step.run(MeanSquares{{first, second}, 1 / static_cast<float>(ranks), means});
  if (ranks > 1) step.all_reduce(means);
  return means;
}

}  // namespace

HeadInputs::HeadInputs(const Scope& scope, const AttentionSpec& spec, const KvPages& pages)
    : pages_(pages),
      rotary_(scope, rope_or_zeros(spec)),
      qkv_(qkv_projection(scope, spec), scope, "gemm qkv"),
      gate_cols_(spec.gate_in_queries() ? pages.shape.heads * spec.shape.head_dim : 0),
      op_{.base = {.shape = pages.shape},
          .key_dim = spec.shape.head_dim,
          .value_dim = spec.value_size(),
          .rules = {.clip = spec.clip,
                    .interleaved = spec.rope.interleaved && !spec.rope.frequencies.empty(),
                    .value_epsilon = spec.value_norm_epsilon,
                    .temperature = spec.temperature}} {
  if (spec.values_from_keys) op_.rules.columns = KvColumns::kKeys;
  if (spec.kv_from) op_.rules.columns = KvColumns::kNone;
  if (spec.gate && !spec.gate_in_queries()) {
    gate_.emplace(gate_projection(scope, spec, *spec.gate), scope, "gemm gate");
  }
  if (!spec.head_norms) return;
  const NormSpec& norm = *spec.head_norms;
  op_.base.epsilon = norm.epsilon;
  op_.rules.layer_norm = norm.layer_norm;
  op_.rules.norms_span_heads = spec.head_norm_kind == HeadNormKind::kAllHeads;
  op_.rules.norms_follow_rope = spec.norms_follow_rope;
  const auto load = [&](const std::string& name, int heads) {
    return load_head_norm(scope, norm.named(name), spec.head_norm_kind, heads, op_.key_dim);
  };
  std::tie(op_.base.query_norm, op_.query_bias) = load(spec.names.query_norm, spec.shape.heads);
  if (spec.kv_from) return;
  std::tie(op_.base.key_norm, op_.key_bias) = load(spec.names.key_norm, spec.shape.kv_heads);
}

HeadInputs::Result HeadInputs::operator()(Step& step, const BranchInput& x, DType dtype,
                                          bool attends) const {
  PrepareHeads op = op_;
  const AttentionShape& shape = op.base.shape;
  op.base.batch = step.batch();
  op.base.cache = pages_.cache();
  op.base.angles = rotary_.angles(step);
  const int rows = op.base.batch.rows;
  const Matrix projected = step.scratch(rows, qkv_.outputs(), dtype);
  op.base.qkv = projected.col_range(0, projected.cols - gate_cols_);
  const std::int64_t width = std::int64_t{shape.heads} * shape.head_dim;
  op.queries = op.key_dim == shape.head_dim ? projected.col_range(0, width)
                                            : step.scratch(rows, width, dtype);
  Result result{op.queries, {}};

  const LinearInput input = gate_ ? x.computed_for(*gate_, step) : x.read_by(qkv_, step);
  if (gate_) {
    result.gates = step.scratch(rows, gate_->outputs(), dtype);
    (*gate_)(step, input, result.gates);
  } else if (gate_cols_ > 0) {
    result.gates = projected.col_range(op.base.qkv.cols, gate_cols_);
  }
  if (attends && op.plain() && fuses_into_attention(op.base, step.stream())) {
    qkv_(step, input, projected);
    result.left = op.base;
    return result;
  }
  if (op.plain() && gate_cols_ == 0) {
    result.fused = qkv_.rope_and_cache(step, input, op.base);
    return result;
  }
  qkv_(step, input, projected);
  if (op.rules.norms_span_heads && step.ranks().size() > 1) {
    op.mean_squares = mean_squares_of_ranks(step, op.normed_part(0), op.normed_part(1));
  }
  op.plain() ? step.run(op.base) : step.run(op);
  return result;
}

HeadOutputs::HeadOutputs(const Scope& scope, const AttentionSpec& spec, const KvPages& pages)
    : cols_(std::int64_t{pages.shape.heads} * spec.value_size()),
      scales_(spec.gate || spec.value_scale != 1 || spec.value_size() != pages.shape.head_dim),
      scale_{.heads = pages.shape.heads,
             .factor = spec.value_scale,
             .softplus = spec.gate && spec.gate->softplus},
      norm_{.heads = pages.shape.heads} {
  if (!spec.output_norm) return;
  const Slice own = scope.share_heads(spec.shape.heads, spec.value_size());
  const Norm whole(scope, *spec.output_norm, static_cast<int>(own.total));
  norm_.weight = whole.op().weight.col_range(own.first, own.count);
  norm_.epsilon = spec.output_norm->epsilon;
}

Matrix HeadOutputs::operator()(Step& step, const Matrix& mixed, const Matrix& gates) const {
  const Matrix out = mixed.cols == cols_ ? mixed : step.scratch(mixed.rows, cols_, mixed.dtype);
  if (scales_) {
    FinishHeads op = scale_;
    op.in = mixed;
    op.gate = gates;
    op.out = out;
    step.run(op);
  }
  if (norm_.weight.present()) {
    FinishHeads op = norm_;
    op.mean_squares = mean_squares_of_ranks(step, out, {});
    op.in = op.out = out;
    step.run(op);
  }
  return out;
}

}  // namespace tokenmill
