#include "checkpoint/stored_scales.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace tokenmill {
namespace {

// The first that is stored. The last names the tensor in the error if none is.
const StoredTensor& first_stored(const std::vector<std::string>& names, WeightLoader& loader) {
  for (const std::string& name : names) {
    if (const StoredTensor* tensor = loader.find(name)) return *tensor;
  }
  return loader.get(names.back());
}

// Quantisers differ in where they put dimensions of size 1.
void require_scale_shape(const StoredTensor& stored, const Shape& expected) {
  const auto squeezed = [](Shape shape) {
    std::erase(shape, 1);
    return shape;
  };
  if (squeezed(stored.shape) != squeezed(expected)) stored.require_shape(expected);
}

PartScales read_row_scales(const LinearPart& part, const StoredTensor& stored) {
  if (stored.values() == 1) return {Scaling::kTensor, stored.read_floats()};
  const Slice& rows = part.outputs;
  if (part.stacked > 0 && stored.values() == part.stacked) {  // one for each expert
    const std::vector<float> experts = stored.read_floats();
    PartScales scales{Scaling::kRow};
    for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      scales.weight.push_back(experts[row / part.stored_rows()]);
    }
    return scales;
  }
  require_scale_shape(stored, part.stored_shape(part.stored_rows(), 1));
  return {Scaling::kRow, stored.read_floats(rows.first, rows.count)};
}

PartScales read_block_scales(const LinearPart& part, const Slice& cols,
                             const StoredTensor& stored) {
  const Slice& rows = part.outputs;
  const std::int64_t stored_cols = ceil_div(cols.total, kScaleBlock);
  require_scale_shape(stored,
                      part.stored_shape(ceil_div(part.stored_rows(), kScaleBlock), stored_cols));
  require<CheckpointError>(part.stacked == 0 || part.stored_rows() % kScaleBlock == 0,
                           "{}: {} is for stacked experts of {} rows, which blocks of {} do not "
                           "divide; use a checkpoint that stores its experts one by one",
                           stored.file->path(), stored.name, part.stored_rows(), kScaleBlock);
  require_whole_blocks(part, cols);
  const std::vector<float> read = stored.read_floats(
      rows.first / kScaleBlock * stored_cols, ceil_div(rows.count, kScaleBlock) * stored_cols);
  std::vector<float> own(scale_count(Scaling::kBlock, rows.count, cols.count));
  const Operand layout{{nullptr, DType::kFp8, rows.count, cols.count}, Scaling::kBlock};
  for (std::int64_t row = 0; row < rows.count; row += kScaleBlock) {
    for (std::int64_t col = 0; col < cols.count; col += kScaleBlock) {
      own[scale_index(layout, row, col)] =
          read[row / kScaleBlock * stored_cols + (cols.first + col) / kScaleBlock];
    }
  }
  return {Scaling::kBlock, std::move(own)};
}

// Stacked experts may have one each, and share the largest.
float read_input_scale(const std::string& weight, int stacked, WeightLoader& loader) {
  const bool is_module = weight.ends_with(".weight");
  const std::string stem = is_module ? weight.substr(0, weight.rfind('.') + 1) : weight + "_";
  const StoredTensor& stored =
      first_stored({stem + "activation_scale", stem + "input_scale"}, loader);
  if (stored.values() != std::max(stacked, 1)) require_scale_shape(stored, {1});
  const float scale = std::ranges::max(stored.read_floats());
  require<CheckpointError>(std::isnormal(scale) && scale > 0,
                           "{}: {} is {}, and a scale must be positive; quantise the model again",
                           stored.file->path(), stored.name, scale);
  return scale;
}

}  // namespace

void require_whole_blocks(const LinearPart& part, const Slice& inputs) {
  require(part.outputs.first % kScaleBlock == 0 && inputs.first % kScaleBlock == 0,
          "this many ranks would split the 128x128 blocks of {}", part.module);
}

PartScales read_part_scales(const LinearPart& part, const Slice& inputs, WeightLoader& loader) {
  const StoredTensor& weight = loader.get(part.module + part.suffix);
  if (weight.dtype() != DType::kFp8) return {};
  require<CheckpointError>(!part.transposed,
                           "{}: {} is FP8 and stored transposed, which is not supported; use the "
                           "unquantised model with quantization \"fp8\"",
                           weight.file->path(), weight.name);
  weight.require_shape(part.stored_shape(part.stored_rows(), inputs.total));
  const QuantizationScheme& scheme = loader.scheme();
  require<CheckpointError>(scheme.weights != Scaling::kNone,
                           "{}: {} is FP8, and neither config.json nor hf_quant_config.json says "
                           "how it was quantised; download the whole model",
                           weight.file->path(), weight.name);
  // Despite its name, the inverse scale multiplies too.
  const StoredTensor& stored = first_stored(
      {weight.name + "_scale_inv", weight.name + "_weight_scale", weight.name + "_scale"}, loader);
  PartScales scales = scheme.weights == Scaling::kBlock ? read_block_scales(part, inputs, stored)
                                                        : read_row_scales(part, stored);
  for (const float scale : scales.weight) {
    require<CheckpointError>(std::isfinite(scale) && scale >= 0,
                             "{}: {} holds the scale {}; quantise the model again",
                             stored.file->path(), stored.name, scale);
  }
  if (scheme.activations == Scaling::kTensor) {
    scales.input = read_input_scale(weight.name, part.stacked, loader);
  }
  return scales;
}

}  // namespace tokenmill
