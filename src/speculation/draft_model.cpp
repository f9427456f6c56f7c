// A smaller model as the drafter. It first runs the step's rows, so that its cache holds what the
// target's does, and then one row per sequence for each draft.

#include "base/error.h"
#include "speculation/chain.h"
#include "speculation/drafters.h"

namespace tokenmill {
namespace {

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(DrafterTraits traits, std::unique_ptr<Model> model)
      : Drafter(std::move(traits)), model_(std::move(model)) {}

  void propose(Step& step, const DraftInputs& in) const override {
    {
      const Step::Pass pass(step, step.batch());
      model_->run_whole(step);
    }
    if (in.drafts == 0) return;
    const DraftRows rows = keep_draft_rows(step, model_->info().max_positions);
    const Matrix logits = in.logits.row_range(0, rows.count);
    step.run(BeginDrafts{in.memory, step.batch(), rows});
    for (int depth = 0; depth < in.drafts; ++depth) {
      const Step::Pass pass(step, batch_of_draft_rows(step.batch(), rows));
      // Each row is its own span.
      model_->head(step, model_->run_whole(step), rows.row_spans, logits);
      step.run(PickDrafts{in.memory, rows, logits});
    }
  }

 private:
  std::unique_ptr<Model> model_;
};

std::int64_t fixed_state_bytes(const StateLayout& state) {
  std::int64_t bytes = 0;
  for (const StateKind& kind : state.kinds()) bytes += kind.paged ? 0 : kind.page_bytes;
  return bytes;
}

}  // namespace

EngineConfig draft_model_config(const EngineConfig& config) {
  return {.model = config.speculation.model,
          .dtype = config.dtype,
          .load_format = config.load_format,
          .quantization = config.quantization,
          .kv_cache = config.kv_cache,
          .encoder = {.enabled = false},
          .language_model_only = true};
}

std::unique_ptr<Drafter> load_draft_model(const EngineConfig& config, const Model& model,
                                          const ModelTarget& target) {
  const std::int64_t fixed_before = fixed_state_bytes(target.state);
  ModelTarget whole = target;  // all its layers are on this stage
  whole.placement = {.expert_groups = target.placement.expert_groups};
  std::unique_ptr<Model> draft = load_model(draft_model_config(config), whole);
  const ModelInfo& about = draft->info();
  require<CheckpointError>(about.vocab_size == model.info().vocab_size,
                           "the draft model in {} has a vocab_size of {}, and the model it drafts "
                           "for {}; use one with the same vocabulary",
                           config.speculation.model, about.vocab_size, model.info().vocab_size);
  require<CheckpointError>(fixed_state_bytes(target.state) == fixed_before,
                           "the draft model in {} has recurrent layers, which cannot draft; use "
                           "one with attention alone",
                           config.speculation.model);
  DrafterTraits traits{.max_drafts = config.speculation.max_drafts,
                       .cost = static_cast<double>(about.weight_bytes) /
                               static_cast<double>(model.info().weight_bytes),
                       .has_state = true,
                       .weight_bytes = about.weight_bytes};
  return std::make_unique<ModelDrafter>(std::move(traits), std::move(draft));
}

}  // namespace tokenmill
