#pragma once

#include "checkpoint/requantised.h"
#include "checkpoint/weight_loader.h"

namespace tokenmill {

// New tensors on their way into the memory that a recipe describes.
class WeightUpdate {
 public:
  // The tensors have the recipe's names and shapes, and outlive it. It throws for whatever else is
  // wrong with them, and changes nothing.
  WeightUpdate(WeightRecipe& recipe, TensorIndex tensors, Device& device);

  // Whether graphs have frozen values that `write` changes.
  bool outdates_graphs() const { return derived_.changes_derived(); }
  // The stream is idle afterwards.
  void write(Stream& stream);

 private:
  void derive_again();

  WeightRecipe& recipe_;
  WeightLoader given_;
  Requantised requantised_;
  WeightLoader derived_;      // over the tensors that derivations read, old and new
  TensorIndex derived_from_;  // copies of the new ones among those
};

}  // namespace tokenmill
