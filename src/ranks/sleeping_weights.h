#pragma once

#include "checkpoint/weight_recipe.h"

namespace tokenmill {

// What the host keeps of a checkpoint's memory while the device is without it.
class SleepingWeights {
 public:
  // Copies all of it, or with `discard` only what a trainer's update does not write: constants,
  // scales, torch buffers, 4-bit weights and MTP's modules.
  SleepingWeights(const WeightRecipe& recipe, bool discard, Device& device, Stream& stream);

  void release();
  // It may be repeated.
  void restore(Stream& stream);

 private:
  Device* device_;
  std::span<std::byte> memory_;             // empty if it stays where it is
  std::vector<std::span<std::byte>> kept_;  // of that
  Buffer copy_;                             // of those, one after the other
};

}  // namespace tokenmill
