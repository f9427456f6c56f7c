#include "layers/vocabulary.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/encoder/inputs.h"
#include "kernels/pointwise/pointwise.h"
#include "kernels/step/parallel.h"
#include "kernels/step/segments.h"
#include "lora/target.h"

namespace tokenmill {
namespace {

constexpr float kDummyLogitDeviation = 2;

int table_width(const BuildContext& context, const VocabularySpec& spec) {
  return spec.width > 0 ? spec.width : context.hidden;
}

bool stage_embeds(const BuildContext& context) {
  return context.placement.is_first() || (context.placement.is_last() && context.drafter_embeds);
}

Embedding load_embedding(const Scope& scope, const Scope& head, const VocabularySpec& spec) {
  const BuildContext& context = scope.context();
  const bool tied = spec.tied && !spec.head.empty();
  const bool only_head =
      tied && !context.weights.stores(scope.path()) && context.weights.stores(head.path());
  const StagePart part(scope, stage_embeds(context) || (context.placement.is_last() && tied));
  const float scale = spec.rounds_embedding_scale
                          ? rounded_scale(spec.embedding_scale, context.dtype)
                          : spec.embedding_scale;
  const Embedding embedding(scope, (only_head ? head : scope).path() + ".weight", spec.size,
                            table_width(context, spec), scale);
  // A later stage has it only for the head or a drafter.
  if (context.adapter_targets != nullptr)
    context.adapter_targets->back().elsewhere = !context.placement.is_first();
  return embedding;
}

std::optional<Linear> load_projection(const Scope& scope, int inputs, int outputs, bool held) {
  if (inputs == outputs) return std::nullopt;
  const StagePart part(scope, held);
  const LinearSpec linear{.parts = {{scope.path(), Slice::whole(outputs)}},
                          .inputs = Slice::whole(inputs),
                          .keep_wide = true};
  return Linear(linear, scope, "gemm embedding projection");
}

// One that is added to the embeddings.
Matrix load_added_table(const Scope& root, const std::string& name, const Slice& rows) {
  if (name.empty()) return {};
  const BuildContext& context = root.context();
  const StagePart part(root, context.placement.is_first());
  const Matrix table = context.weights.allocate(rows.count, context.hidden, context.dtype);
  context.weights.fill((root / name / "weight").path(),
                       {.rows = rows, .cols = Slice::whole(table.cols), .out = {table}},
                       {.deviation = 1});
  return table;
}

Matrix load_positions(const Scope& root, const VocabularySpec& spec) {
  const int stored = spec.position_offset + root.context().max_positions;
  const int first = spec.counts_positions ? 0 : spec.position_offset;
  return load_added_table(root, spec.positions, {first, stored - first, stored});
}

std::optional<Norm> load_embedding_norm(const Scope& root, const VocabularySpec& spec) {
  if (!spec.embedding_norm) return std::nullopt;
  const StagePart part(root, root.context().placement.is_first());
  return Norm(root, *spec.embedding_norm, root.context().hidden);
}

std::optional<Norm> load_final_norm(const Scope& root, const VocabularySpec& spec) {
  if (!spec.has_norm) return std::nullopt;
  const int hidden = root.context().hidden;
  const StagePart part(root, root.context().placement.is_last());
  // Signs at random keep a tied dummy head from always predicting the token that it was given.
  const DummyValues signs{.deviation =
                              kDummyLogitDeviation / std::sqrt(static_cast<float>(hidden))};
  return Norm(root, spec.norm, hidden, spec.tied ? signs : Norm::kDummyWeight);
}

std::optional<OutputHead> load_head(const Scope& scope, const Scope& table,
                                    const VocabularySpec& spec, const Embedding& embedding,
                                    const Matrix& bias) {
  if (spec.head.empty()) return std::nullopt;
  BuildContext& context = scope.context();
  const StagePart part(scope, context.placement.is_last());
  WeightLoader& weights = context.weights;
  const std::array names{table.path() + ".weight", scope.path() + ".weight"};
  const bool tied =
      spec.tied && (weights.find(names[0]) == nullptr || weights.find(names[1]) == nullptr ||
                    weights.duplicates(names[0], names[1]));
  if (tied) weights.note_tie(names[0], names[1]);
  const LinearSpec own{.parts = {{scope.path(), embedding.tokens()}},
                       .inputs = Slice::whole(embedding.table().cols),
                       .keep_wide = true,
                       .dummy_gain = kDummyLogitDeviation};
  // An adapter's rows go in between the GEMM and its update, so the head is the target itself.
  std::vector<AdapterTarget>* const targets = std::exchange(context.adapter_targets, nullptr);
  const Linear linear = tied ? Linear(embedding.table(), embedding.tokens(), scope, "gemm head")
                             : Linear(own, scope, "gemm head");
  context.adapter_targets = targets;
  return OutputHead{
      scope, spec.size, linear, {linear.weight(), embedding.tokens(), bias, tied, scope}};
}

// It is added apart, because the fast GEMMs that write FP32 take no bias.
Matrix load_head_bias(const Scope& scope, const VocabularySpec& spec) {
  if (!spec.head_bias || spec.head.empty()) return {};
  const BuildContext& context = scope.context();
  const StagePart part(scope, context.placement.is_last());
  const Matrix bias = context.weights.allocate(1, spec.size, context.dtype);
  context.weights.fill_vector(scope.path() + ".bias", Slice::whole(spec.size), bias,
                              {.deviation = 0.1F});
  return bias;
}

void scale_in_place(Step& step, const Matrix& values, float factor) {
  if (factor != 1) step.run(Pointwise{.in = values, .factor = factor, .out = values});
}

}  // namespace

float rounded_scale(float scale, DType dtype) {
  float stored = 0;
  narrow(&scale, &stored, dtype, 1);
  widen(&stored, dtype, &scale, 1);
  return scale;
}

Embedding::Embedding(const Scope& scope, const std::string& tensor, int tokens, int hidden,
                     float scale)
    : tokens_(scope.share(tokens)),
      table_(scope.context().weights.allocate(tokens_.count, hidden, scope.context().dtype)),
      scale_(scale),
      adapters_(table_, tokens_, scope) {
  scope.context().weights.fill(
      tensor, {.rows = tokens_, .cols = Slice::whole(hidden), .out = {table_}}, {.deviation = 1});
}

// Ranks give zeros for tokens that they do not hold, so the sum is exact.
Matrix Embedding::operator()(Step& step, const std::int32_t* ids) const {
  const Step::Frame frame(step);
  const Batch& batch = step.batch();
  const Matrix out = step.keep(batch.rows, table_.cols, table_.dtype);
  const std::int32_t* rows = ids != nullptr ? ids : batch.token_ids;
  if (!tokens_.is_whole()) {
    auto* own = step.scratch(1, batch.rows, DType::kF32).at<std::int32_t>(0);
    step.run(LocalIds{rows, batch.rows, static_cast<int>(tokens_.first),
                      static_cast<int>(tokens_.count) + adapters_.added_tokens(step), own});
    rows = own;
  }
  step.run(Embed{.table = table_, .ids = rows, .out = out});
  if (adapters_.active(step)) adapters_.adapt_embeddings(step, rows, out);
  if (!tokens_.is_whole()) step.all_reduce(out);
  scale_in_place(step, out, scale_);
  return out;
}

OutputHead::OutputHead(const Scope& scope, int outputs, Linear own, const AdapterSite& adapters)
    : own_(std::move(own)), adapters_(adapters) {
  const int ranks = scope.context().ranks.size();
  for (int rank = 0; rank < ranks; ++rank) shares_.push_back(scope.share(outputs, rank, ranks));
}

void OutputHead::multiply(Step& step, const Operand& x, const Matrix& out,
                          const std::int32_t* gather) const {
  own_(step, x, out.col_range(0, own_.outputs()));
  if (adapters_.active(step)) adapters_.adapt_logits(step, x.values, gather, out);
}

void OutputHead::operator()(Step& step, const Operand& x, const Matrix& logits,
                            const std::int32_t* gather) const {
  if (shares_.size() == 1) return multiply(step, x, logits, gather);
  const Step::Frame frame(step);
  std::vector<Slice> shares = shares_;
  shares.back().count += logits.cols - outputs();
  const std::int64_t widest = std::ranges::max(shares, {}, &Slice::count).count;
  const Matrix parts = step.scratch(std::ssize(shares_) * logits.rows, widest, DType::kF32);
  const auto part_of = [&](int rank) {
    return parts.row_range(rank * logits.rows, logits.rows).col_range(0, shares[rank].count);
  };
  multiply(step, x, part_of(step.ranks().rank()), gather);
  step.all_gather(parts);
  for (int rank = 0; rank < std::ssize(shares_); ++rank) {
    const Matrix columns = logits.col_range(shares[rank].first, shares[rank].count);
    step.run(Convert{.in = {part_of(rank)}, .out = {columns}}, "join logits");
  }
}

Vocabulary::Vocabulary(const Scope& top, const Scope& root, const VocabularySpec& spec)
    : spec_(spec),
      embedding_(load_embedding(root / spec.embedding, top / spec.head, spec)),
      project_in_(load_projection(root / spec.project_in, hidden(), root.context().hidden,
                                  stage_embeds(root.context()))),
      token_types_(load_added_table(root, spec.token_types, Slice::whole(spec.token_type_count))),
      positions_(load_positions(root, spec)),
      embedding_norm_(load_embedding_norm(root, spec)),
      norm_(load_final_norm(root, spec)),
      project_out_(load_projection(root / spec.project_out, root.context().hidden, hidden(),
                                   root.context().placement.is_last())),
      head_bias_(load_head_bias(top / spec.head, spec)),
      head_(load_head(top / spec.head, root / spec.embedding, spec, embedding_, head_bias_)) {}

Matrix Vocabulary::embed_tokens(Step& step) const {
  const Matrix tokens = embedding_(step);
  if (const Matrix& table = step.segment_table(); table.present()) {
    step.run(CopySegmentRows{step.batch().segment_rows, table.col_range(0, tokens.cols), tokens});
  }
  if (!project_in_) return tokens;
  const Matrix projected = step.keep(tokens.rows, project_in_->outputs(), tokens.dtype);
  (*project_in_)(step, {tokens}, projected);
  return projected;
}

const std::int32_t* Vocabulary::position_rows(Step& step) const {
  const Batch& batch = step.batch();
  if (!spec_.counts_positions) return batch.positions;
  auto* rows = step.keep(1, batch.rows, DType::kF32).at<std::int32_t>(0);
  step.run(CountPositions{batch, spec_.position_offset - 1, rows});
  return rows;
}

Residual Vocabulary::embed(Step& step) const {
  const Matrix tokens = embed_tokens(step);
  Residual x(tokens);
  const auto add = [&](const Matrix& table, const std::int32_t* ids) {
    const Matrix rows = step.keep(tokens.rows, tokens.cols, tokens.dtype);
    step.run(Embed{.table = table, .ids = ids, .out = rows});
    x = Residual(x.settled(step), rows);
  };
  if (token_types_.present()) add(token_types_, step.encoder_inputs().token_types);
  if (positions_.present()) add(positions_, position_rows(step));
  if (embedding_norm_) (*embedding_norm_)(step, x.settled(step), {tokens});
  return x;
}

Matrix Vocabulary::final_states(Step& step, const Residual& x, const std::int32_t* rows,
                                std::int64_t count) const {
  const DType dtype = embedding_.table().dtype;
  const Matrix last =
      step.scratch(count, project_out_ ? project_out_->weight().inputs : hidden(), dtype);
  if (norm_) {
    x.normalise_rows(step, *norm_, rows, {last});
  } else {
    rows != nullptr ? x.copy_rows(step, rows, last) : x.copy_to(step, last);
  }
  if (!project_out_) return last;
  const Matrix projected = step.scratch(count, hidden(), dtype);
  (*project_out_)(step, {last}, projected, rows);
  return projected;
}

void Vocabulary::head(Step& step, const Residual& x, const std::int32_t* rows,
                      const Matrix& logits) const {
  const Step::Frame frame(step);
  const OutputHead& head = output();
  const Linear& reader = project_out_ ? *project_out_ : head.linear();
  const bool adapted = head.adapters().active(step);
  Operand last =
      norm_ && !adapted ? reader.input(step, logits.rows) : reader.wide_input(step, logits.rows);
  norm_ ? x.normalise_rows(step, *norm_, rows, last) : x.copy_rows(step, rows, last.values);
  if (project_out_) {
    const Operand projected = head.linear().wide_input(step, logits.rows);
    (*project_out_)(step, last, projected.values, rows);
    last = projected;
  }
  const Matrix of_model = logits.col_range(0, spec_.size);
  const Matrix out = adapted ? logits : of_model;
  head(step, last, out, rows);
  if (head_bias_.present()) {
    const Matrix bias{head_bias_.data, head_bias_.dtype, logits.rows, spec_.size, /*stride=*/0};
    step.run(Pointwise{.formula = Formula::kAdd, .in = of_model, .other = bias, .out = of_model});
  }
  scale_in_place(step, out, spec_.logit_scale);
  if (spec_.logit_softcap != 0) {
    step.run(Pointwise{
        .formula = Formula::kSoftcap, .in = out, .factor = spec_.logit_softcap, .out = out});
  }
  if (adapted) head.adapters().ban_absent_tokens(step, rows, spec_.size, out);
}

}  // namespace tokenmill
