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

  bool active(const Step& step) const { return step.lora_rank_groups() > 0 && targets_.count > 0; }
  const TargetRange& targets() const { return targets_; }

  // The op for the first half of the update, which it leaves in scratch. `gather` is as in
  // `PlanAdapters`.
  Shrink shrink(Step& step, const Matrix& x, const std::int32_t* gather) const;
  // Adds the update of these rows of the table to the batch's embeddings; -1 adds nothing.
  void add_to_embeddings(Step& step, const std::int32_t* rows, const Matrix& out) const;

 private:
  LowRank prepare(Step& step, const Matrix& rows, const std::int32_t* gather) const;

  TargetRange targets_;
};

}  // namespace tokenmill
