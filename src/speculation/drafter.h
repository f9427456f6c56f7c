#pragma once

#include <utility>
#include <vector>

#include "kernels/step/step.h"
#include "layers/step.h"

namespace tokenmill {

struct DrafterTraits {
  int max_drafts = 0;  // at most `kMaxDrafts`
  double cost = 0;     // of one draft, roughly, as a share of the target's step
  // It reads the target's residual stream as that enters these layers, or leaves the last.
  std::vector<int> aux_layers{};
  bool has_state = false;  // which it writes ahead of the sequence, up to `Span::draft_end`
  bool has_pool = false;   // it wants `StepTotals::pool`
  std::int64_t weight_bytes = 0;
  RelaxedRule relaxed{};  // under which its drafts are checked, if that is on
};

struct DraftInputs {
  StepMemory memory{};
  Matrix features{};  // [rows, aux_layers * hidden]
  Matrix logits{};    // [spans or more, vocab] FP32, free to overwrite
  int drafts = 0;     // the most to propose; with none, it only keeps its state up to date
};

// Guesses each sequence's next tokens. The next step checks a guess against what the target samples
// there, so a drafter can change speed and nothing else, unless acceptance is relaxed. Like a
// layer, it declares any state of its own in the `StateLayout` when it is built.
class Drafter {
 public:
  explicit Drafter(DrafterTraits traits) : traits_(std::move(traits)) {}
  virtual ~Drafter() = default;

  const DrafterTraits& traits() const { return traits_; }

  // Runs after tokens have been accepted, on the device and inside the step's graph. For each span
  // that goes on, it may set the slot's `drafts`, to ids in the vocabulary, and its `draft_count`.
  virtual void propose(Step& step, const DraftInputs& in) const = 0;

 private:
  DrafterTraits traits_;
};

}  // namespace tokenmill
