#include "layers/attention/mla.h"

#include "base/error.h"
#include "checkpoint/kv_scales.h"
#include "kernels/mla/prefill.h"

namespace tokenmill {
namespace {

constexpr const char* kLatentNorm = "kv_a_layernorm";
// transformers gives the inner norms this, whatever `rms_norm_eps` is.
constexpr float kLatentEpsilon = 1e-6F;
// Makes dummy attention sharp enough to pick out tokens, so that context and position matter.
constexpr float kDummyQueryGain = 2;
// The expanded form takes this many positions at a time for 16 heads, and fewer for more: 256 MiB.
constexpr int kChunkPositions = 32768;

MlaSpec mla_spec_on_rank(const Scope& scope, MlaSpec spec) {
  require(2 * std::ssize(spec.rope.frequencies) == spec.shape.rope_dim,
          "{}: RoPE has {} frequencies, and rope_dim is {}; it must be twice that", scope.path(),
          spec.rope.frequencies.size(), spec.shape.rope_dim);
  require(spec.temperature.period > 0 && spec.temperature.offset >= 0,
          "{}: the temperature's period must be positive, and its offset not negative",
          scope.path());
  require(spec.shape.visibility.chunk == 0, "{}: MLA cannot attend in chunks", scope.path());
  spec.shape.heads = scope.own_heads(spec.shape.heads, "attention");
  spec.shape.visibility.window = scope.limited_window(spec.shape.visibility.window);
  return spec;
}

LinearPart query_part(const Scope& scope, const MlaSpec& spec) {
  return {scope.path(), scope.share_heads(spec.shape.heads, spec.key_dim + spec.shape.rope_dim)};
}

LinearSpec mla_input_spec(const Scope& scope, const MlaSpec& spec) {
  LinearPart queries{(scope / "q_a_proj").path(), Slice::whole(spec.query_rank)};
  if (spec.query_rank == 0) {
    queries = query_part(scope / "q_proj", spec);
    require<CheckpointError>(!spec.bias, "attention_bias needs a q_lora_rank; use another model");
  }
  return {
      .parts = {queries, {(scope / "kv_a_proj_with_mqa").path(), Slice::whole(spec.shape.line())}},
      .inputs = Slice::whole(scope.context().hidden),
      .bias = spec.bias,
      .dummy_gain = spec.query_rank == 0 ? kDummyQueryGain : 1};
}

LinearSpec expansion_spec(const Scope& scope, const MlaSpec& spec) {
  const Scope module = scope / "kv_b_proj";
  const Slice outputs = module.share_heads(spec.shape.heads, spec.key_dim + spec.value_dim);
  return {.parts = {{module.path(), outputs}},
          .inputs = Slice::whole(spec.shape.rank),
          .keep_wide = true,
          .always_dequantise = true};
}

Matrix load_expansion(const Scope& scope, const MlaSpec& spec) {
  const BuildContext& context = scope.context();
  return load_linear_weights(expansion_spec(scope, spec), context.dtype, context.weights)
      .weight.values();
}

// A checkpoint's FP8 cache is one of expanded keys and values, so only the user chooses FP8
// latents. Null without them.
Derived<KvScales> latent_scale(const Scope& scope, const MlaShape& shape) {
  BuildContext& context = scope.context();
  if (!context.kv_dtype_demanded) {
    context.kv_dtype = context.dtype;
    return nullptr;
  }
  require(shape.rank % 16 == 0,
          "an FP8 KV cache needs a kv_lora_rank that is a multiple of 16, and this model's is {}; "
          "leave the cache's dtype at auto",
          shape.rank);
  const std::string norm = (scope / kLatentNorm).path();
  const KvSource source{.module = norm, .key_norms = {{norm}}, .normed_keys = shape.rank};
  return derive_kv_scales(source, /*fp8=*/true, context.weights);
}

LatentCache scaled_latents(const StateRef& state, const Derived<KvScales>& scale) {
  LatentCache cache{.state = state};
  if (scale != nullptr) cache.fp8_scale = scale->key;
  return cache;
}

StateRef declare_latents(const Scope& scope, const MlaShape& shape,
                         const Derived<KvScales>& scale) {
  BuildContext& context = scope.context();
  return context.state.declare_paged(scaled_latents({}, scale).line_bytes(shape, context.dtype),
                                     shape.visibility.window);
}

}  // namespace

Mla::Mla(const MlaSpec& spec, const Scope& scope)
    : spec_(mla_spec_on_rank(scope, spec)),
      rotary_(scope, spec.rope),
      input_(mla_input_spec(scope, spec), scope, "gemm latent"),
      latent_norm_(scope, {kLatentNorm, kLatentEpsilon}, spec.shape.rank),
      expansion_(load_expansion(scope, spec)),
      expansion_adapters_(expansion_spec(scope, spec), plain_weight(expansion_), scope),
      output_({.parts = {{(scope / "o_proj").path(), Slice::whole(scope.context().hidden)}},
               .inputs = scope.share_heads(spec.shape.heads, spec.value_dim),
               .bias = spec.bias},
              scope, "gemm output"),
      latent_scale_(latent_scale(scope, spec_.shape)),
      latents_(declare_latents(scope, spec_.shape, latent_scale_)),
      can_expand_(spec.key_dim == kExpandedKeyDim && spec.shape.rope_dim == kExpandedRopeDim &&
                  spec.value_dim == kExpandedValueDim && spec_.shape.visibility.window == 0),
      plan_keys_{text("mla {} {}", spec_.shape.heads, spec_.shape.visibility.window),
                 text("expanded mla {}", spec_.shape.heads)} {
  scope.context().reads_wide_spans |= can_expand_;
  if (spec.query_rank == 0) return;
  query_norm_.emplace(scope, NormSpec{"q_a_layernorm", kLatentEpsilon}, spec.query_rank);
  query_.emplace(LinearSpec{.parts = {query_part(scope / "q_b_proj", spec)},
                            .inputs = Slice::whole(spec.query_rank),
                            .dummy_gain = kDummyQueryGain},
                 scope, "gemm query");
}

Matrix Mla::project_queries(Step& step, const Matrix& compressed) const {
  if (!query_) return compressed;
  const Matrix projected = step.scratch(compressed.rows, query_->outputs(), compressed.dtype);
  const Operand normed = query_->input(step, compressed.rows);
  (*query_norm_)(step, compressed, normed);
  (*query_)(step, normed, projected);
  return projected;
}

void Mla::expand(Step& step, const HeadGemm& op, const char* label) const {
  if (!expansion_adapters_.active(step)) return step.run(op, label);
  const bool keys = op.transposed;
  AdaptHeads adapt{.tables = step.adapters(),
                   .target = expansion_adapters_.targets().first,
                   .batch = step.batch(),
                   .form = RowUpdate::Form::kGains,
                   .heads = op.heads,
                   .wide = keys ? op.out : op.x,
                   .narrow = keys ? op.x : op.out,
                   .first_output = keys ? 0 : spec_.key_dim,
                   .head_outputs = spec_.key_dim + spec_.value_dim};
  if (keys) step.run(adapt);
  step.run(op, label);
  adapt.form = keys ? RowUpdate::Form::kTransposed : RowUpdate::Form::kForward;
  step.run(adapt);
}

Mla::Queries Mla::make_queries(Step& step, const BranchInput& x) const {
  const MlaShape& shape = spec_.shape;
  const int rows = step.batch().rows;
  const Matrix absorbed = step.scratch(rows, shape.heads * shape.line(), expansion_.dtype);
  const Matrix angles = rotary_.angles(step);
  const Matrix inputs = step.scratch(rows, input_.outputs(), absorbed.dtype);
  {
    const Step::Frame frame(step);
    input_(step, x.read_by(input_, step), inputs);
  }
  const std::int64_t query_cols = inputs.cols - shape.line();
  const Matrix projected = project_queries(step, inputs.col_range(0, query_cols));
  step.run(CacheLatent{.batch = step.batch(),
                       .shape = shape,
                       .latent = inputs.col_range(query_cols, shape.line()),
                       .norm = latent_norm_.op().weight,
                       .epsilon = kLatentEpsilon,
                       .projected = projected,
                       .angles = angles,
                       .interleaved = spec_.rope.interleaved,
                       .queries = absorbed,
                       .cache = scaled_latents(latents_, latent_scale_),
                       .temperature = spec_.temperature});
  return {{projected.col_range(0, spec_.key_dim), projected.cols / shape.heads}, absorbed};
}

void Mla::attend_absorbed(Step& step, void* plan, const Queries& queries,
                          const Matrix& values) const {
  const Step::Frame frame(step);
  const MlaShape& shape = spec_.shape;
  const std::int64_t head_weights = expansion_.rows / shape.heads * shape.rank;
  expand(step,
         HeadGemm{.heads = shape.heads,
                  .x = {queries.plain.first.row_range(0, values.rows), queries.plain.step},
                  .weight = {expansion_.row_range(0, spec_.key_dim), head_weights},
                  .transposed = true,
                  .out = {queries.absorbed.row_range(0, values.rows).col_range(0, shape.rank),
                          shape.line()}},
         "absorb keys");
  const Matrix mixed = step.scratch(values.rows, shape.heads * shape.rank, values.dtype);
  step.run(AttendAbsorbed{
      .batch = step.batch(),
      .shape = shape,
      .queries = queries.absorbed,
      .cache = scaled_latents(latents_, latent_scale_),
      .softmax_scale = spec_.softmax_scale,
      .partials = step.scratch(AttendAbsorbed::kPartialRows,
                               shape.rank + AttendAbsorbed::kPartialExtra, DType::kF32),
      .out = mixed,
      .plan = plan});
  expand(step,
         HeadGemm{.heads = shape.heads,
                  .x = {mixed.col_range(0, shape.rank), shape.rank},
                  .weight = {expansion_.row_range(spec_.key_dim, spec_.value_dim), head_weights},
                  .out = {values.col_range(0, spec_.value_dim), spec_.value_dim}},
         "expand values");
}

void Mla::attend_expanded(Step& step, void* plan, const Queries& queries,
                          const Matrix& values) const {
  const Step::Frame frame(step);
  const MlaShape& shape = spec_.shape;
  const Batch& batch = step.batch();
  const int chunk = round_up(kChunkPositions / ceil_div(shape.heads, 16), WideSpans::kAlignment);
  const Matrix log_sums = step.scratch(batch.rows, shape.heads, DType::kF32);
  for (int first = 0; first < batch.wide.context; first += chunk) {
    const Step::Frame chunk_frame(step);
    const int count = std::min(chunk, batch.wide.context - first);
    const Matrix lines = step.scratch(count, shape.line(), values.dtype);
    const Matrix keys_values = step.scratch(count, expansion_.rows, values.dtype);
    step.run(GatherLatents{.batch = batch,
                           .cache = scaled_latents(latents_, latent_scale_),
                           .plan = plan,
                           .first = first,
                           .lines = lines});
    step.run(
        Gemm{.x = {lines.col_range(0, shape.rank)}, .weight = {expansion_}, .out = {keys_values}},
        "gemm expansion");
    step.run(AttendExpanded{
        .batch = batch,
        .heads = shape.heads,
        .plan = plan,
        .first = first,
        .queries = queries.plain,
        .rotated_queries = {queries.absorbed.col_range(shape.rank, shape.rope_dim), shape.line()},
        .keys_values = keys_values,
        .rotated_keys = lines.col_range(shape.rank, shape.rope_dim),
        .softmax_scale = spec_.softmax_scale,
        .log_sums = log_sums,
        .out = values});
  }
}

BranchResult Mla::operator()(Step& step, const BranchCall& call) const {
  const Batch& batch = step.batch();
  const bool expands = can_expand_ && batch.wide.context > 0 && !expansion_adapters_.active(step) &&
                       prefers_expanded(step.stream());
  void* plan = step.once(plan_keys_[expands ? 1 : 0], [&] {
    void* memory = step.keep_bytes(mla_plan_bytes(batch.rows, step.stream()));
    step.run(PlanMla{.batch = batch, .shape = spec_.shape, .expands = expands, .plan = memory});
    return memory;
  });
  const Queries queries = make_queries(step, call.input);
  const Matrix values =
      step.scratch(batch.rows, spec_.shape.heads * spec_.value_dim, expansion_.dtype);
  // First, because it leaves anything in the rows of wide spans.
  const int absorbed_rows = expands ? batch.wide.narrow_rows : batch.rows;
  if (absorbed_rows > 0) attend_absorbed(step, plan, queries, values.row_range(0, absorbed_rows));
  if (expands) attend_expanded(step, plan, queries, values);
  return {&output_, {values}};
}

}  // namespace tokenmill
