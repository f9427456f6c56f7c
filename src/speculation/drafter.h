#pragma once

#include "kernels/step.h"
#include "layers/residual.h"
#include "layers/step.h"

namespace tokenmill {

// Guesses each sequence's next tokens. The next step checks a guess against what the target samples
// there, so a drafter can change speed and nothing else. Like a layer, it declares any state of its
// own in the `StateLayout` when it is built.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // At most `kMaxDrafts`.
  virtual int max_drafts() const = 0;

  // Runs after tokens have been accepted, on the device and inside the step's graph. For each span
  // whose record accepted any and whose slot is not done, it may set the slot's `drafts`, to ids in
  // the vocabulary, and its `draft_count`. `x` is the target's last residual.
  virtual void propose(Step& step, const StepMemory& memory, const Residual& x) const = 0;
};

}  // namespace tokenmill
