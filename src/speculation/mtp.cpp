// The checkpoint's own multi-token prediction module, run again on its output for each further
// draft.

#include <algorithm>

#include "base/error.h"
#include "models/network.h"
#include "speculation/drafters.h"
#include "speculation/head.h"

namespace tokenmill {
namespace {

class MtpDrafter final : public HeadDrafter {
 public:
  MtpDrafter(DrafterTraits traits, const Network& network)
      : HeadDrafter(std::move(traits)), vocabulary_(network.vocabulary), module_(*network.mtp) {}

 private:
  Output output() const override {
    return {module_.output_norm, vocabulary_.output(), vocabulary_.hidden(),
            /*feeds_norm_back=*/true};
  }

  Matrix first_state(Step& step, const Matrix& features) const override {
    const Matrix state = step.keep(features.rows, features.cols, features.dtype);
    vocabulary_.norm()(step, features, {state});
    return state;
  }

  Residual run_layers(Step& step, const Matrix& state) const override {
    const Matrix rows = vocabulary_.embed_tokens(step);
    module_.projection(
        step, {join_norms(step, module_.token_norm, rows, module_.state_norm, state)}, rows);
    Residual x(rows);
    module_.block(step, x);
    return x;
  }

  const Vocabulary& vocabulary_;
  const MtpModule& module_;
};

RelaxedRule relaxed_rule(const SpeculationConfig& config, int vocab) {
  if (!config.relaxed) return {};
  const auto& [top_k, delta, open, close] = *config.relaxed;
  require(top_k >= 1, "relaxed_topk is {}; it must be at least 1", top_k);
  require(delta >= 0 && delta <= 1, "relaxed_delta is {}; it is a probability, from 0 to 1", delta);
  require(open != close && std::min(open, close) >= 0 && std::max(open, close) < vocab,
          "relaxed acceptance has tokens {} and {} around thinking; give two ids from 0 to {}",
          open, close, vocab - 1);
  return {top_k, delta, open, close};
}

}  // namespace

std::unique_ptr<Drafter> make_mtp_drafter(const SpeculationConfig& config, const Model& model,
                                          StateLayout& state) {
  const ModelInfo& about = model.info();
  require<CheckpointError>(
      model.network().mtp.has_value(),
      "MTP needs a checkpoint with a multi-token prediction module that tokenmill can run, and "
      "this is a {} without one; use another draft method",
      about.architecture);
  state.declare_lookahead(1);
  // A draft takes a layer, and the vocabulary's head, which costs about as much again.
  return std::make_unique<MtpDrafter>(
      DrafterTraits{.max_drafts = config.max_drafts,
                    .cost = 2.0 / about.layers,
                    .aux_layers = {about.layers},
                    .has_state = true,
                    .relaxed = relaxed_rule(config, about.vocab_size)},
      model.network());
}

}  // namespace tokenmill
