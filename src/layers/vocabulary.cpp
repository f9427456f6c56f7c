#include "layers/vocabulary.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/pointwise/pointwise.h"
#include "kernels/step/parallel.h"

namespace tokenmill {
namespace {

constexpr float kDummyLogitDeviation = 2;

Embedding load_embedding(const Scope& scope, const Scope& head, const VocabularySpec& spec) {
  const BuildContext& context = scope.context();
  const bool only_head =
      spec.tied && !context.weights.stores(scope.path()) && context.weights.stores(head.path());
  const Placement& place = context.placement;
  const StagePart part(
      scope, place.is_first() || (place.is_last() && (context.drafter_embeds || spec.tied)));
  return {scope, (only_head ? head : scope).path() + ".weight", spec.size, context.hidden};
}

Matrix load_positions(const Scope& root, const VocabularySpec& spec) {
  if (spec.positions.empty()) return {};
  const BuildContext& context = root.context();
  const StagePart part(root, context.placement.is_first());
  const Matrix table =
      context.weights.allocate(context.max_positions, context.hidden, context.dtype);
  context.weights.fill(
      (root / spec.positions / "weight").path(),
      {.rows = Slice::whole(table.rows), .cols = Slice::whole(table.cols), .out = {table}},
      {.deviation = 1});
  return table;
}

Norm load_final_norm(const Scope& root, const VocabularySpec& spec) {
  const int hidden = root.context().hidden;
  const StagePart part(root, root.context().placement.is_last());
  // Signs at random keep a tied dummy head from always predicting the token that it was given.
  const DummyValues signs{.deviation =
                              kDummyLogitDeviation / std::sqrt(static_cast<float>(hidden))};
  return {root, spec.norm, hidden, spec.tied ? signs : Norm::kDummyWeight};
}

OutputHead load_head(const Scope& scope, const Scope& table, const VocabularySpec& spec,
                     const Embedding& embedding) {
  const StagePart part(scope, scope.context().placement.is_last());
  WeightLoader& weights = scope.context().weights;
  const std::array names{table.path() + ".weight", scope.path() + ".weight"};
  if (spec.tied && (weights.find(names[0]) == nullptr || weights.find(names[1]) == nullptr ||
                    weights.duplicates(names[0], names[1]))) {
    return {scope, spec.size, {embedding.table(), embedding.tokens(), scope, "gemm head"}};
  }
  const LinearSpec linear{.parts = {{scope.path(), embedding.tokens()}},
                          .inputs = Slice::whole(scope.context().hidden),
                          .keep_wide = true,
                          .dummy_gain = kDummyLogitDeviation};
  return {scope, spec.size, {linear, scope, "gemm head"}};
}

void scale_in_place(Step& step, const Matrix& values, float factor) {
  if (factor != 1) step.run(Pointwise{.in = values, .factor = factor, .out = values});
}

}  // namespace

Embedding::Embedding(const Scope& scope, const std::string& tensor, int tokens, int hidden)
    : tokens_(scope.share(tokens)),
      table_(scope.context().weights.allocate(tokens_.count, hidden, scope.context().dtype)),
      adapters_(table_, tokens_, scope) {
  scope.context().weights.fill(
      tensor, {.rows = tokens_, .cols = Slice::whole(hidden), .out = {table_}}, {.deviation = 1});
}

// Ranks give zeros for tokens that they do not hold, so the sum is exact.
Matrix Embedding::operator()(Step& step) const {
  const Step::Frame frame(step);
  const Batch& batch = step.batch();
  const Matrix out = step.keep(batch.rows, table_.cols, table_.dtype);
  const std::int32_t* rows = batch.token_ids;
  if (!tokens_.is_whole()) {
    auto* own = step.scratch(1, batch.rows, DType::kF32).at<std::int32_t>(0);
    step.run(LocalIds{rows, batch.rows, static_cast<int>(tokens_.first),
                      static_cast<int>(tokens_.count), own});
    rows = own;
  }
  step.run(Embed{.table = table_, .ids = rows, .out = out});
  if (adapters_.active(step)) adapters_.add_to_embeddings(step, rows, out);
  if (!tokens_.is_whole()) step.all_reduce(out);
  return out;
}

OutputHead::OutputHead(const Scope& scope, int outputs, Linear own) : own_(own) {
  const int ranks = scope.context().ranks.size();
  for (int rank = 0; rank < ranks; ++rank) shares_.push_back(scope.share(outputs, rank, ranks));
}

void OutputHead::operator()(Step& step, const Operand& x, const Matrix& logits,
                            const std::int32_t* gather) const {
  if (shares_.size() == 1) return own_(step, x, logits, gather);
  const Step::Frame frame(step);
  const std::int64_t widest = std::ranges::max(shares_, {}, &Slice::count).count;
  const Matrix parts = step.scratch(std::ssize(shares_) * logits.rows, widest, DType::kF32);
  const auto part_of = [&](int rank) {
    return parts.row_range(rank * logits.rows, logits.rows).col_range(0, shares_[rank].count);
  };
  own_(step, x, part_of(step.ranks().rank()), gather);
  step.all_gather(parts);
  for (int rank = 0; rank < std::ssize(shares_); ++rank) {
    const Matrix columns = logits.col_range(shares_[rank].first, shares_[rank].count);
    step.run(Convert{.in = {part_of(rank)}, .out = {columns}}, "join logits");
  }
}

Vocabulary::Vocabulary(const Scope& top, const Scope& root, const VocabularySpec& spec)
    : spec_(spec),
      embedding_(load_embedding(root / spec.embedding, top / spec.head, spec)),
      positions_(load_positions(root, spec)),
      norm_(load_final_norm(root, spec)),
      head_(load_head(top / spec.head, root / spec.embedding, spec, embedding_)) {}

Matrix Vocabulary::embed_tokens(Step& step) const {
  const Matrix tokens = embedding_(step);
  scale_in_place(step, tokens, spec_.embedding_scale);
  return tokens;
}

Residual Vocabulary::embed(Step& step) const {
  const Matrix tokens = embed_tokens(step);
  if (!positions_.present()) return Residual(tokens);
  const Matrix places = step.keep(tokens.rows, tokens.cols, tokens.dtype);
  step.run(Embed{.table = positions_, .ids = step.batch().positions, .out = places});
  return Residual(tokens, places);
}

void Vocabulary::head(Step& step, const Residual& x, const std::int32_t* rows,
                      const Matrix& logits) const {
  const Step::Frame frame(step);
  const Operand normed = head_.linear().input(step, logits.rows);
  x.normalise_rows(step, norm_, rows, normed);
  head_(step, normed, logits, rows);
  scale_in_place(step, logits, spec_.logit_scale);
  if (spec_.logit_softcap == 0) return;
  step.run(Pointwise{
      .formula = Formula::kSoftcap, .in = logits, .factor = spec_.logit_softcap, .out = logits});
}

}  // namespace tokenmill
