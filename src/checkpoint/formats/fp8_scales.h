#pragma once

#include "checkpoint/linear_weights.h"

namespace tokenmill {

// The format and scales of this rank's rectangle of one part, laid out as an `Operand`'s.
struct PartScales {
  WeightFormat format{};
  std::vector<float> weight{};
  float input = 0;  // if static
};

// As the checkpoint stores them, under any quantiser's names. None unless the weight is FP8.
PartScales read_part_scales(const LinearPart& part, const Slice& inputs, WeightLoader& loader);
// The same without that of the input.
PartScales read_weight_scales(const LinearPart& part, const Slice& inputs, WeightLoader& loader);
std::vector<std::string> input_scale_names(const LinearPart& part);

// A tensor of one positive number, or the largest in one that has a number for each of `stacked`.
float read_scale(const StoredTensor& stored, int stacked = 0);

// Throws `InvalidArgument` if the rectangle starts inside a block of scales.
void require_whole_blocks(const LinearPart& part, const Slice& inputs);

}  // namespace tokenmill
