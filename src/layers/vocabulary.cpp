#include "layers/vocabulary.h"

#include <cmath>

#include "kernels/embed.h"
#include "kernels/pointwise.h"

namespace tokenmill {
namespace {

constexpr float kDummyLogitDeviation = 2;

bool shares_one_matrix(const Vocabulary::Scopes& scopes) {
  WeightLoader& weights = scopes.head.context().weights;
  const std::string table = scopes.embedding.path() + ".weight";
  const std::string head = scopes.head.path() + ".weight";
  return weights.find(table) == nullptr || weights.find(head) == nullptr ||
         weights.duplicates(table, head);
}

Matrix load_embedding_table(const Vocabulary::Scopes& scopes, const VocabularyConfig& config) {
  const BuildContext& context = scopes.embedding.context();
  WeightLoader& weights = context.weights;
  std::string name = scopes.embedding.path() + ".weight";
  if (const std::string head = scopes.head.path() + ".weight";
      config.tied && weights.find(name) == nullptr && weights.find(head) != nullptr) {
    name = head;
  }
  const Matrix table = weights.allocate(config.size, config.norm.size, context.dtype);
  weights.fill(name,
               {.rows = Slice::whole(table.rows), .cols = Slice::whole(table.cols), .out = {table}},
               {.deviation = 1});
  return table;
}

// Signs at random keep a tied dummy head from always predicting the token that it was given.
DummyValues dummy_final_norm(const VocabularyConfig& config) {
  if (!config.tied) return RmsNorm::kDummyWeight;
  return {.deviation = kDummyLogitDeviation / std::sqrt(static_cast<float>(config.norm.size))};
}

Linear load_head(const Scope& scope, const VocabularyConfig& config) {
  return {{.parts = {{scope.path(), Slice::whole(config.size)}},
           .inputs = Slice::whole(config.norm.size),
           .keep_wide = true,
           .dummy_gain = kDummyLogitDeviation},
          scope,
          "gemm head"};
}

void scale_in_place(Step& step, const Matrix& values, float factor) {
  if (factor != 1) step.run(Pointwise{.in = values, .factor = factor, .out = values});
}

}  // namespace

Vocabulary::Vocabulary(const Scopes& scopes, const VocabularyConfig& config)
    : table_(load_embedding_table(scopes, config)),
      table_adapters_(table_, scopes.embedding),
      norm_(scopes.norm, config.norm, dummy_final_norm(config)),
      head_(config.tied && shares_one_matrix(scopes) ? Linear(table_, scopes.head, "gemm head")
                                                     : load_head(scopes.head, config)),
      embedding_scale_(config.embedding_scale),
      logit_scale_(config.logit_scale) {}

Residual Vocabulary::embed(Step& step) const {
  const Residual x{.sum = step.keep(step.batch().rows, table_.cols, table_.dtype)};
  step.run(Embed{.table = table_, .ids = step.batch().token_ids, .out = x.sum});
  if (table_adapters_.active(step)) table_adapters_.add_to_embeddings(step, x.sum);
  scale_in_place(step, x.sum, embedding_scale_);
  return x;
}

void Vocabulary::head(Step& step, Residual x, const std::int32_t* rows,
                      const Matrix& logits) const {
  const Step::Frame frame(step);
  head_(step, norm_(x).gathered_for(head_, step, x.narrowed ? nullptr : rows, logits.rows), logits,
        rows);
  scale_in_place(step, logits, logit_scale_);
}

}  // namespace tokenmill
