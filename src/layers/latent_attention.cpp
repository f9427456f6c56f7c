#include "layers/latent_attention.h"

#include "base/error.h"
#include "kernels/rms_norm.h"

namespace tokenmill {
namespace {

// transformers gives the inner norms this, whatever `rms_norm_eps` is.
constexpr float kLatentEpsilon = 1e-6F;
// Makes dummy attention sharp enough to pick out tokens, so that context and position matter.
constexpr float kDummyQueryGain = 2;

LatentAttentionConfig latent_config_on_rank(const Scope& scope, LatentAttentionConfig config,
                                            int layer, int max_positions) {
  config.shape.heads = scope.own_heads(config.shape.heads, "attention");
  config.shape.window = scope.limited_window(config.shape.window, layer, max_positions);
  return config;
}

LinearPart query_part(const Scope& scope, const LatentAttentionConfig& config) {
  return {scope.path(),
          scope.share_heads(config.shape.heads, config.key_dim + config.shape.rope_dim)};
}

LinearSpec latent_input_spec(const Scope& scope, const LatentAttentionConfig& config) {
  LinearPart queries{(scope / "q_a_proj").path(), Slice::whole(config.query_rank)};
  if (config.query_rank == 0) {
    queries = query_part(scope / "q_proj", config);
    require<CheckpointError>(!config.bias, "attention_bias needs a q_lora_rank; use another model");
  }
  return {.parts = {queries,
                    {(scope / "kv_a_proj_with_mqa").path(), Slice::whole(config.shape.line())}},
          .inputs = Slice::whole(config.hidden),
          .bias = config.bias,
          .dummy_gain = config.query_rank == 0 ? kDummyQueryGain : 1};
}

LinearSpec expansion_spec(const Scope& scope, const LatentAttentionConfig& config) {
  const Scope module = scope / "kv_b_proj";
  const Slice outputs = module.share_heads(config.shape.heads, config.key_dim + config.value_dim);
  return {.parts = {{module.path(), outputs}},
          .inputs = Slice::whole(config.shape.rank),
          .keep_wide = true,
          .always_widen = true};
}

Matrix load_expansion(const Scope& scope, const LatentAttentionConfig& config) {
  const BuildContext& context = scope.context();
  return load_linear_weights(expansion_spec(scope, config), context.dtype, context.weights)
      .weight.values;
}

StateRef declare_latents(BuildContext& context, const LatentShape& shape) {
  require(!context.kv_dtype_demanded,
          "latent attention has no FP8 KV cache; leave the cache's dtype at auto");
  context.kv_dtype = context.dtype;
  return context.state.declare_paged(shape.line() * size_of(context.dtype), shape.window);
}

}  // namespace

LatentAttention::LatentAttention(const Scope& scope, const LatentAttentionConfig& config,
                                 const Rotary& rotary, int layer)
    : config_(latent_config_on_rank(scope, config, layer, rotary.max_positions())),
      rotary_(rotary),
      input_(latent_input_spec(scope, config), scope, "gemm latent"),
      latent_norm_((scope / "kv_a_layernorm").vector(config.shape.rank, RmsNorm::kDummyWeight)),
      expansion_(load_expansion(scope, config)),
      expansion_adapters_(expansion_spec(scope, config), {expansion_}, scope),
      output_({.parts = {{(scope / "o_proj").path(), Slice::whole(config.hidden)}},
               .inputs = scope.share_heads(config.shape.heads, config.value_dim),
               .bias = config.bias},
              scope, "gemm output"),
      cache_(declare_latents(scope.context(), config_.shape)) {
  if (config.query_rank == 0) return;
  query_norm_ = (scope / "q_a_layernorm").vector(config.query_rank, RmsNorm::kDummyWeight);
  query_.emplace(LinearSpec{.parts = {query_part(scope / "q_b_proj", config)},
                            .inputs = Slice::whole(config.query_rank),
                            .dummy_gain = kDummyQueryGain},
                 scope, "gemm query");
}

Matrix LatentAttention::project_queries(Step& step, const Matrix& compressed) const {
  if (!query_) return compressed;
  const Matrix projected = step.scratch(compressed.rows, query_->outputs(), compressed.dtype);
  const Operand normed = query_->input(step, compressed.rows);
  step.run(RmsNormOp{
      .residual = compressed, .weight = query_norm_, .epsilon = kLatentEpsilon, .out = normed});
  (*query_)(step, normed, projected);
  return projected;
}

void LatentAttention::expand(Step& step, const HeadGemm& op, const char* label) const {
  if (!expansion_adapters_.active(step)) return step.run(op, label);
  const bool keys = op.transposed;
  AdaptHeads adapt{.tables = step.adapters(),
                   .target = expansion_adapters_.targets().first,
                   .batch = step.batch(),
                   .form = RowUpdate::Form::kGains,
                   .heads = op.heads,
                   .wide = keys ? op.out : op.x,
                   .narrow = keys ? op.x : op.out,
                   .first_output = keys ? 0 : config_.key_dim,
                   .head_outputs = config_.key_dim + config_.value_dim};
  if (keys) step.run(adapt);
  step.run(op, label);
  adapt.form = keys ? RowUpdate::Form::kTransposed : RowUpdate::Form::kForward;
  step.run(adapt);
}

void LatentAttention::make_queries(Step& step, const Normed& x, const Matrix& queries) const {
  const Step::Frame frame(step);
  const LatentShape& shape = config_.shape;
  const Matrix angles = rotary_.angles(step);
  const Matrix inputs = step.scratch(queries.rows, input_.outputs(), queries.dtype);
  input_(step, x.input_of(input_, step), inputs);
  const std::int64_t query_cols = inputs.cols - shape.line();
  const Matrix projected = project_queries(step, inputs.col_range(0, query_cols));
  step.run(CacheLatent{.batch = step.batch(),
                       .shape = shape,
                       .latent = inputs.col_range(query_cols, shape.line()),
                       .norm = latent_norm_,
                       .epsilon = kLatentEpsilon,
                       .projected = projected,
                       .angles = angles,
                       .interleaved = config_.interleaved,
                       .queries = queries,
                       .cache = cache_});
  expand(step,
         HeadGemm{.heads = shape.heads,
                  .x = {projected.col_range(0, config_.key_dim), projected.cols / shape.heads},
                  .weight = {expansion_.row_range(0, config_.key_dim),
                             expansion_.rows / shape.heads * shape.rank},
                  .transposed = true,
                  .out = {queries.col_range(0, shape.rank), shape.line()}},
         "absorb keys");
}

Matrix LatentAttention::operator()(Step& step, const Normed& x) const {
  const Step::Frame frame(step);
  const LatentShape& shape = config_.shape;
  const int rows = step.batch().rows;
  const DType dtype = expansion_.dtype;
  const Matrix queries = step.scratch(rows, shape.heads * shape.line(), dtype);
  make_queries(step, x, queries);

  const Matrix mixed = step.scratch(rows, shape.heads * shape.rank, dtype);
  step.run(
      AttendLatent{.batch = step.batch(),
                   .shape = shape,
                   .queries = queries,
                   .cache = cache_,
                   .softmax_scale = config_.softmax_scale,
                   .partials = step.scratch(AttendLatent::kPartialRows,
                                            shape.rank + AttendLatent::kPartialExtra, DType::kF32),
                   .out = mixed});
  const Matrix values = step.scratch(rows, shape.heads * config_.value_dim, dtype);
  expand(step,
         HeadGemm{.heads = shape.heads,
                  .x = {mixed.col_range(0, shape.rank), shape.rank},
                  .weight = {expansion_.row_range(config_.key_dim, config_.value_dim),
                             expansion_.rows / shape.heads * shape.rank},
                  .out = {values.col_range(0, config_.value_dim), config_.value_dim}},
         "expand values");
  return x.finish(step, output_, {values});
}

}  // namespace tokenmill
