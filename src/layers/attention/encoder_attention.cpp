#include "layers/attention/encoder_attention.h"

#include <bit>
#include <cmath>

#include "kernels/tower/tower.h"
#include "layers/attention/projections.h"

namespace tokenmill {
namespace {

constexpr int kDistanceBuckets = 32;

// Its projections are stored, and shared among ranks, as those of causal attention are.
AttentionSpec checked_projections(const EncoderAttentionSpec& spec, const std::string& path) {
  require(spec.head_dim % 8 == 0 && spec.head_dim <= kMaxBidirectionalHeadDim,
          "{}: head_dim must be a multiple of 8, up to {}", path, kMaxBidirectionalHeadDim);
  require(!spec.rope.when_long, "{}: bidirectional attention cannot have LongRoPE", path);
  AttentionSpec causal{
      .shape = {.heads = spec.heads, .kv_heads = spec.kv_heads, .head_dim = spec.head_dim},
      .rope = spec.rope,
      .qkv_bias = spec.qkv_bias,
      .output_bias = spec.output_bias,
      .names = spec.names};
  check_attention_spec(causal, path);
  return causal;
}

// Each direction has 16: one for each distance below 8, and then two for each doubling.
std::vector<std::int32_t> distance_buckets() {
  std::vector<std::int32_t> buckets;
  for (int offset = -RelativeBias::kReach; offset <= RelativeBias::kReach; ++offset) {
    const int distance = std::abs(offset);
    const int far =
        static_cast<int>(std::bit_width(static_cast<unsigned>(distance * distance))) + 1;
    buckets.push_back((offset > 0 ? kDistanceBuckets / 2 : 0) +
                      (distance < 8 ? distance : std::min(far, kDistanceBuckets / 2 - 1)));
  }
  return buckets;
}

RelativeBias load_relative_bias(const Scope& scope, const EncoderAttentionSpec& spec) {
  if (spec.relative_bias.empty()) return {};
  WeightLoader& weights = scope.context().weights;
  const std::string tensor = stored_path(weights, "", spec.relative_bias) + ".weight";
  return scope.shared(tensor, [&] {
    const Slice heads = scope.share_heads(spec.heads, 1);
    const Matrix table = weights.allocate(kDistanceBuckets, heads.count, DType::kF32);
    weights.fill(tensor, {.rows = Slice::whole(kDistanceBuckets), .cols = heads, .out = {table}},
                 {.deviation = 1});
    return RelativeBias{table, weights.upload_indices(distance_buckets())};
  });
}

const float* load_head_gains(const Scope& scope, const EncoderAttentionSpec& spec,
                             const BidirectionalAttention& op) {
  WeightLoader& weights = scope.context().weights;
  const Matrix gains = weights.allocate(1, op.value_column(0), DType::kF32);
  for (std::int64_t head = 0; head < op.heads + op.kv_heads; ++head) {
    const Scope norm = scope / (head < op.heads ? spec.names.query_norm : spec.names.key_norm);
    weights.fill_vector(norm.path() + ".weight", Slice::whole(op.head_dim),
                        gains.col_range(head * op.head_dim, op.head_dim), Norm::kDummyWeight);
  }
  return gains.at<float>(0);
}

}  // namespace

EncoderAttention::EncoderAttention(const Scope& parent, const EncoderAttentionSpec& spec)
    : EncoderAttention(parent / spec.name, spec,
                       checked_projections(spec, (parent / spec.name).path())) {}

EncoderAttention::EncoderAttention(const Scope& scope, const EncoderAttentionSpec& spec,
                                   const AttentionSpec& projections)
    : qkv_(qkv_projection(scope, projections), scope, "gemm qkv"),
      interleaved_(spec.rope.interleaved),
      op_{.heads = scope.own_heads(spec.heads, "attention"),
          .kv_heads = static_cast<int>(scope.share_heads(spec.kv_heads, 1).count),
          .head_dim = spec.head_dim,
          .window = spec.window,
          .softmax_scale = spec.softmax_scale > 0
                               ? spec.softmax_scale
                               : 1 / std::sqrt(static_cast<float>(spec.head_dim)),
          .bias = load_relative_bias(scope, spec)},
      projection_(output_projection(scope, projections), scope, "gemm output") {
  if (!spec.rope.frequencies.empty()) rotary_.emplace(scope, spec.rope);
  if (spec.head_norm_epsilon <= 0) return;
  head_norm_.emplace(scope, NormSpec{.epsilon = spec.head_norm_epsilon, .weightless = true},
                     spec.head_dim);
  head_gains_ = load_head_gains(scope, spec, op_);
}

BranchResult EncoderAttention::operator()(Step& step, const BranchCall& call) const {
  BidirectionalAttention op = op_;
  op.batch = step.batch();
  op.out = projection_.wide_input(step, op.batch.rows).values;
  const Step::Frame frame(step);
  op.qkv = step.scratch(op.batch.rows, qkv_.outputs(), op.out.dtype);
  qkv_(step, call.input.read_by(qkv_, step), op.qkv);
  const Matrix queries_and_keys = op.qkv.col_range(0, op.value_column(0));
  if (head_norm_) {
    const Matrix heads{op.qkv.data, op.qkv.dtype, op.qkv.rows * op.qkv.cols / op.head_dim,
                       op.head_dim};
    (*head_norm_)(step, heads, {heads});
    step.run(AdjustColumns{.in = queries_and_keys, .scale = head_gains_, .out = queries_and_keys});
  }
  const EncoderInputs& given = step.encoder_inputs();
  if (const Matrix angles = rotary_ ? rotary_->angles(step) : given.angles; angles.present()) {
    step.run(RotateHeads{op.batch, queries_and_keys, op.head_dim, angles, interleaved_,
                         given.split_angles});
  }
  step.run(op);
  return {&projection_, {op.out}};
}

}  // namespace tokenmill
