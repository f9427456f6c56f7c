#include "checkpoint/formats/fp8_scales.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace tokenmill {
namespace {

// Quantisers differ in where they put dimensions of size 1.
void require_scale_shape(const StoredTensor& stored, const Shape& expected) {
  const auto squeezed = [](Shape shape) {
    std::erase(shape, 1);
    return shape;
  };
  if (squeezed(stored.shape) != squeezed(expected)) stored.require_shape(expected);
}

std::vector<float> read_row_scales(const LinearPart& part, const StoredTensor& stored) {
  const Slice& rows = part.outputs;
  if (part.stacked == 0 || stored.values() != part.stacked) {
    require_scale_shape(stored, part.stacked > 0 && !part.flat
                                    ? Shape{part.stacked, part.stored_rows(), 1}
                                    : Shape{rows.total, 1});
    std::vector<float> own = stored.read_floats(rows.first, (rows.count - 1) * part.step + 1);
    for (std::int64_t i = 0; i < rows.count; ++i) own[i] = own[i * part.step];
    own.resize(rows.count);
    return own;
  }
  const std::vector<float> experts = stored.read_floats();  // one for each
  std::vector<float> own(rows.count);
  for (std::int64_t i = 0; i < rows.count; ++i)
    own[i] = experts[(rows.first + i) / part.stored_rows()];
  return own;
}

std::vector<float> read_block_scales(const LinearPart& part, const Slice& cols,
                                     const StoredTensor& stored) {
  const Slice& rows = part.outputs;
  require<CheckpointError>(!part.transposed && part.step == 1,
                           "{}: {} has block scales for experts that are stored transposed or "
                           "interleaved; use a checkpoint that stores its experts one by one",
                           stored.file->path(), stored.name);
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
  return own;
}

}  // namespace

float read_scale(const StoredTensor& stored, int stacked) {
  if (stored.values() != std::max(stacked, 1)) require_scale_shape(stored, {1});
  const float scale = std::ranges::max(stored.read_floats());
  require<CheckpointError>(std::isnormal(scale) && scale > 0,
                           "{}: {} is {}, and a scale must be positive; quantise the model again",
                           stored.file->path(), stored.name, scale);
  return scale;
}

void require_whole_blocks(const LinearPart& part, const Slice& inputs) {
  require(part.outputs.first % kScaleBlock == 0 && inputs.first % kScaleBlock == 0,
          "this many ranks would split the 128x128 blocks of {}", part.module);
}

PartScales read_weight_scales(const LinearPart& part, const Slice& inputs, WeightLoader& loader) {
  const StoredTensor& weight = loader.get(part.module + part.suffix);
  if (weight.dtype() != DType::kFp8) return {};
  require<CheckpointError>(!part.transposed || part.stacked > 0,
                           "{}: {} is FP8 and stored transposed, which is not supported; use the "
                           "unquantised model with quantization \"fp8\"",
                           weight.file->path(), weight.name);
  weight.require_shape(part.stored_shape(part.stored_rows(), inputs.total));
  const bool is_module = weight.name.ends_with(".weight");
  const std::string module =
      is_module ? weight.name.substr(0, weight.name.rfind('.')) : weight.name;
  const WeightFormat* format = loader.scheme().stored_format(module);
  require<CheckpointError>(format != nullptr,
                           "{}: {} is FP8, and neither config.json nor hf_quant_config.json says "
                           "how it was quantised; download the whole model",
                           weight.file->path(), weight.name);
  // Despite its name, the inverse scale multiplies too.
  const StoredTensor& stored = loader.get_first(
      {weight.name + "_scale_inv", weight.name + "_weight_scale", weight.name + "_scale"});
  PartScales scales{*format};
  if (format->scaling == Scaling::kBlock) {
    scales.weight = read_block_scales(part, inputs, stored);
  } else {
    const bool one = stored.values() == 1;
    scales.format.scaling = one ? Scaling::kTensor : Scaling::kRow;
    scales.weight = one ? stored.read_floats() : read_row_scales(part, stored);
  }
  for (const float scale : scales.weight) {
    require<CheckpointError>(std::isfinite(scale) && scale >= 0,
                             "{}: {} holds the scale {}; quantise the model again",
                             stored.file->path(), stored.name, scale);
  }
  return scales;
}

std::vector<std::string> input_scale_names(const LinearPart& part) {
  const std::string weight = part.module + part.suffix;
  const std::string stem =
      weight.ends_with(".weight") ? weight.substr(0, weight.rfind('.') + 1) : weight + "_";
  return {stem + "activation_scale", stem + "input_scale"};
}

PartScales read_part_scales(const LinearPart& part, const Slice& inputs, WeightLoader& loader) {
  PartScales scales = read_weight_scales(part, inputs, loader);
  if (scales.format.activations ==
      Scaling::kTensor) {  // stacked experts share the largest of theirs
    scales.input = read_scale(loader.get_first(input_scale_names(part)), part.stacked);
  }
  return scales;
}

}  // namespace tokenmill
