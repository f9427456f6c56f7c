#include "layers/vocabulary.h"

#include <algorithm>
#include <cmath>

#include "kernels/pointwise/convert.h"
#include "kernels/pointwise/embed.h"
#include "kernels/pointwise/pointwise.h"
#include "kernels/step/parallel.h"

namespace tokenmill {
namespace {

constexpr float kDummyLogitDeviation = 2;

bool shares_one_matrix(const Vocabulary::Scopes& scopes, const VocabularyConfig& config) {
  if (!config.tied) return false;
  WeightLoader& weights = scopes.head.context().weights;
  const std::string table = scopes.embedding.path() + ".weight";
  const std::string head = scopes.head.path() + ".weight";
  return weights.find(table) == nullptr || weights.find(head) == nullptr ||
         weights.duplicates(table, head);
}

Embedding load_embedding(const Vocabulary::Scopes& scopes, const VocabularyConfig& config) {
  const BuildContext& context = scopes.embedding.context();
  WeightLoader& weights = context.weights;
  std::string name = scopes.embedding.path() + ".weight";
  if (const std::string head = scopes.head.path() + ".weight";
      config.tied && weights.find(name) == nullptr && weights.find(head) != nullptr) {
    name = head;
  }
  const Placement& place = context.placement;
  const StagePart part(
      scopes.embedding,
      place.is_first() || (place.is_last() && (context.drafter_embeds || config.tied)));
  return {scopes.embedding, name, config.size, config.norm.size};
}

// Signs at random keep a tied dummy head from always predicting the token that it was given.
DummyValues dummy_final_norm(const VocabularyConfig& config) {
  if (!config.tied) return RmsNorm::kDummyWeight;
  return {.deviation = kDummyLogitDeviation / std::sqrt(static_cast<float>(config.norm.size))};
}

RmsNorm load_final_norm(const Scope& scope, const VocabularyConfig& config) {
  const StagePart part(scope, scope.context().placement.is_last());
  return {scope, config.norm, dummy_final_norm(config)};
}

OutputHead load_head(const Vocabulary::Scopes& scopes, const VocabularyConfig& config,
                     const Embedding& embedding) {
  const Scope& scope = scopes.head;
  const StagePart part(scope, scope.context().placement.is_last());
  if (shares_one_matrix(scopes, config)) {
    return {scope, config.size, {embedding.table(), embedding.tokens(), scope, "gemm head"}};
  }
  const LinearSpec spec{.parts = {{scope.path(), embedding.tokens()}},
                        .inputs = Slice::whole(config.norm.size),
                        .keep_wide = true,
                        .dummy_gain = kDummyLogitDeviation};
  return {scope, config.size, {spec, scope, "gemm head"}};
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

Vocabulary::Vocabulary(const Scopes& scopes, const VocabularyConfig& config)
    : embedding_(load_embedding(scopes, config)),
      norm_(load_final_norm(scopes.norm, config)),
      head_(load_head(scopes, config, embedding_)),
      embedding_scale_(config.embedding_scale),
      logit_scale_(config.logit_scale) {}

Residual Vocabulary::embed(Step& step) const {
  const Residual x{.sum = embedding_(step)};
  scale_in_place(step, x.sum, embedding_scale_);
  return x;
}

void Vocabulary::head(Step& step, Residual x, const std::int32_t* rows,
                      const Matrix& logits) const {
  const Step::Frame frame(step);
  head_(step, norm_(x).gathered_for(head_.linear(), step, x.narrowed ? nullptr : rows, logits.rows),
        logits, rows);
  scale_in_place(step, logits, logit_scale_);
}

}  // namespace tokenmill
