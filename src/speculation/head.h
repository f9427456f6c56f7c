#pragma once

#include "layers/vocabulary.h"
#include "speculation/drafter.h"

namespace tokenmill {

// A drafter that pairs the target's features at a position with the token after it, and predicts
// the token after that. Its first pass runs the step's rows from real features, which also replaces
// what earlier drafts left in its cache. Each later pass runs one row per sequence, from the head's
// own output and its last draft. Its state has a lookahead of one token.
class HeadDrafter : public Drafter {
 public:
  using Drafter::Drafter;

  void propose(Step& step, const DraftInputs& in) const final;

 protected:
  struct Output {
    const Norm& norm;
    const OutputHead& logits;
    int hidden = 0;
    bool feeds_norm_back = false;          // otherwise the stream before the norm
    const std::int32_t* tokens = nullptr;  // as in `PickDrafts`
  };

  virtual Output output() const = 0;
  // [rows, hidden], from the target's features.
  virtual Matrix first_state(Step& step, const Matrix& features) const = 0;
  // Embeds the batch's tokens beside `state`, which it may overwrite.
  virtual Residual run_layers(Step& step, const Matrix& state) const = 0;
  // As much of that as its cache needs.
  virtual void fill_cache(Step& step, const Matrix& state) const { run_layers(step, state); }
};

// Scratch with both norms side by side, the tokens' first.
Matrix join_norms(Step& step, const Norm& token_norm, const Matrix& tokens, const Norm& state_norm,
                  const Matrix& state);

}  // namespace tokenmill
