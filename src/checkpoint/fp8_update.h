#pragma once

#include "checkpoint/linear_weights.h"

namespace tokenmill {

// An update's scales are filed under their weight's name and this, which readers look for first.
constexpr const char* kUpdatedScaleSuffix = "_scale_inv";

// A part of a layer that the checkpoint stores in FP8, and its scales on the device.
struct Fp8Part {
  LinearPart part{};
  Scaling stored = Scaling::kNone;
  Scaling placed = Scaling::kNone;
  Matrix scales{};  // one row. Parts that had one scale for all of them have the same
};

// A `WeightRecipe::Rule` for such a layer. It checks that the tensors have their scales, and places
// those.
struct Fp8Update {
  void operator()(WeightLoader& update) const;

  std::vector<Fp8Part> parts{};
  Slice inputs{};
  float* input_scale = nullptr;  // on the device, if it is static: the largest of the next
  std::shared_ptr<std::vector<float>> part_input_scales{};
};

}  // namespace tokenmill
