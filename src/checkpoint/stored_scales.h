#pragma once

#include "checkpoint/linear_weights.h"

namespace tokenmill {

// The scales of this rank's rectangle of one part, laid out as an `Operand`'s.
struct PartScales {
  Scaling scaling = Scaling::kNone;
  std::vector<float> weight{};
  float input = 0;  // if static
};

// As the checkpoint stores them, under any quantiser's names. None unless the weight is FP8.
PartScales read_part_scales(const LinearPart& part, const Slice& inputs, WeightLoader& loader);

// Throws `InvalidArgument` if the rectangle starts inside a block of scales.
void require_whole_blocks(const LinearPart& part, const Slice& inputs);

}  // namespace tokenmill
