#pragma once

#include "kernels/recurrent/convolve.h"
#include "layers/scope.h"
#include "layers/step.h"

// What all layers with fixed state share.

namespace tokenmill {

// Declares the position of a sequence's checkpoint, once for all such layers.
class Recurrence {
 public:
  explicit Recurrence(const Scope& scope);

  // The first layer to ask in a step makes it.
  RecurrentPlan plan(Step& step) const;

 private:
  StateRef position_;
};

// The slices of a stored vector, one after another.
Matrix load_slices(const Scope& tensor, const std::vector<Slice>& slices, DType dtype,
                   const DummyValues& dummy);

// The op, less what belongs to a step, for these channels of the depthwise convolution at `scope`.
// It declares its window.
Convolve load_convolution(const Scope& scope, const std::vector<Slice>& channels, int taps,
                          bool bias);

}  // namespace tokenmill
