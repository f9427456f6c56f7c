#pragma once

#include "checkpoint/linear_weights.h"
#include "layers/scope.h"
#include "layers/step.h"

namespace tokenmill {

// Where adapters change a layer's result. Making one enters the layer in the model's targets.
class AdapterSite {
 public:
  AdapterSite() = default;  // adapters leave the layer alone
  AdapterSite(const LinearSpec& spec, const Weight& weight, const Scope& scope);
  // Of the embedding at `scope`, which has these tokens' rows.
  AdapterSite(const Matrix& table, const Slice& tokens, const Scope& scope);
  // Of the head at `scope`, likewise. `bias` is all tokens', if it has one.
  AdapterSite(const Weight& weight, const Slice& tokens, const Matrix& bias, bool tied,
              const Scope& scope);

  bool active(const Step& step) const { return step.lora_rank_groups() > 0 && targets_.count > 0; }
  // That follow this rank's tokens in this step.
  int added_tokens(const Step& step) const { return active(step) ? added_tokens_ : 0; }
  const TargetRange& targets() const { return targets_; }

  // The op for the first half of the update, which it leaves in scratch. `gather` is as in
  // `PlanAdapters`.
  Shrink shrink(Step& step, const Matrix& x, const std::int32_t* gather) const;
  // These two put in the adapters' own rows, and add their updates. `out` has the model's
  // embeddings for these rows of the table, of which -1 is none.
  void adapt_embeddings(Step& step, const std::int32_t* rows, const Matrix& out) const;
  // `out` has the model's logits of this rank's tokens, and room for the added ones.
  void adapt_logits(Step& step, const Matrix& x, const std::int32_t* gather,
                    const Matrix& out) const;
  // Bans the tokens that a row's adapter lacks, in all ranks' logits. The model has `vocab`.
  void ban_absent_tokens(Step& step, const std::int32_t* gather, int vocab,
                         const Matrix& logits) const;

 private:
  LowRank prepare(Step& step, const Matrix& rows, const std::int32_t* gather) const;

  TargetRange targets_;
  int added_tokens_ = 0;
};

}  // namespace tokenmill
