#include "checkpoint/linear_weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace tokenmill {
namespace {

// The scales of this rank's rectangle of one part, laid out as an `Operand`'s.
struct PartScales {
  Scaling scaling = Scaling::kNone;
  std::vector<float> weight{};
  float input = 0;  // if static
};

class LinearLoad {
 public:
  LinearLoad(const LinearSpec& spec, DType dtype, WeightLoader& loader)
      : spec_(spec),
        dtype_(dtype),
        loader_(loader),
        quantize_(loader.quantizes() && !spec.keep_wide),
        activations_(quantize_ ? Scaling::kRow : loader.scheme().activations),
        dummy_{.deviation = spec.dummy_gain / std::sqrt(static_cast<float>(spec.inputs.total))} {
    for (const LinearPart& part : spec.parts) {
      outputs_ += part.outputs.count;
      scales_.push_back(loader.dummy() ? dummy_scales(part) : stored_scales(part));
    }
  }

  LinearWeights load() {
    const bool quantised = quantize_ || std::ranges::any_of(scales_, [](const PartScales& part) {
                             return part.scaling != Scaling::kNone;
                           });
    const bool fp8 = quantised && runs_in_fp8();
    if (quantised && !spec_.always_widen) loader_.count_fp8_layer(!fp8);
    LinearWeights layer;
    layer.weight.values =
        loader_.allocate(outputs_, spec_.inputs.count, fp8 ? DType::kFp8 : dtype_);
    if (fp8) place_scales(layer);
    if (spec_.bias) layer.bias = loader_.allocate(1, outputs_, dtype_);
    std::int64_t row = 0;
    for (std::size_t i = 0; i < spec_.parts.size(); ++i) {
      fill_part(spec_.parts[i], scales_[i], layer, row);
      row += spec_.parts[i].outputs.count;
    }
    if (spec_.inputs.first != 0) layer.bias = {};
    return layer;
  }

 private:
  void require_whole_blocks(const LinearPart& part) const {
    require(part.outputs.first % kScaleBlock == 0 && spec_.inputs.first % kScaleBlock == 0,
            "this many ranks would split the 128x128 blocks of {}", part.module);
  }

  PartScales dummy_scales(const LinearPart& part) const {
    Scaling scaling = quantize_ ? Scaling::kRow : Scaling::kNone;
    if (!spec_.keep_wide && loader_.scheme().covers(part.module)) {
      scaling = loader_.scheme().weights;
    }
    if (scaling == Scaling::kBlock) require_whole_blocks(part);
    const float scale = dummy_.deviation * std::numbers::sqrt3_v<float> / kFp8Max;
    return {scaling,
            std::vector<float>(scale_count(scaling, part.outputs.count, spec_.inputs.count), scale),
            kDummyActivationScale};
  }

  PartScales stored_scales(const LinearPart& part) const {
    const StoredTensor& weight = loader_.get(part.module + part.suffix);
    if (weight.dtype() != DType::kFp8) return {};
    require<CheckpointError>(part.stacked == 0,
                             "{}: {} holds FP8 experts in one tensor, which is not supported; use "
                             "the unquantised model",
                             weight.file->path(), weight.name);
    weight.require_shape({part.outputs.total, spec_.inputs.total});
    require<CheckpointError>(loader_.scheme().weights != Scaling::kNone,
                             "{}: {} is FP8, and neither config.json nor hf_quant_config.json says "
                             "how it was quantised; download the whole model",
                             weight.file->path(), weight.name);
    // Despite its name, weight_scale_inv multiplies too.
    const StoredTensor* stored = loader_.find(part.module + ".weight_scale_inv");
    if (stored == nullptr) stored = &loader_.get(part.module + ".weight_scale");
    PartScales scales = loader_.scheme().weights == Scaling::kBlock ? block_scales(part, *stored)
                                                                    : row_scales(part, *stored);
    for (const float scale : scales.weight) {
      require<CheckpointError>(std::isfinite(scale) && scale >= 0,
                               "{}: {} holds the scale {}; quantise the model again",
                               stored->file->path(), stored->name, scale);
    }
    if (activations_ == Scaling::kTensor) {
      const std::string name = part.module + ".input_scale";
      scales.input = loader_.read_scale({name, part.module + ".activation_scale"});
      if (scales.input == 0) loader_.get(name);  // throws
    }
    return scales;
  }

  static PartScales row_scales(const LinearPart& part, const StoredTensor& stored) {
    if (stored.bytes == size_of(stored.dtype())) return {Scaling::kTensor, stored.read_floats()};
    if (stored.shape != Shape{part.outputs.total}) stored.require_shape({part.outputs.total, 1});
    const std::vector<float> all = stored.read_floats();
    const auto first = all.begin() + part.outputs.first;
    return {Scaling::kRow, {first, first + part.outputs.count}};
  }

  PartScales block_scales(const LinearPart& part, const StoredTensor& stored) const {
    const Slice& rows = part.outputs;
    const Slice& cols = spec_.inputs;
    const std::int64_t stored_cols = ceil_div(cols.total, kScaleBlock);
    stored.require_shape({ceil_div(rows.total, kScaleBlock), stored_cols});
    require_whole_blocks(part);
    const std::vector<float> all = stored.read_floats();
    std::vector<float> own(scale_count(Scaling::kBlock, rows.count, cols.count));
    const Operand layout{{nullptr, DType::kFp8, rows.count, cols.count}, Scaling::kBlock};
    for (std::int64_t row = 0; row < rows.count; row += kScaleBlock) {
      for (std::int64_t col = 0; col < cols.count; col += kScaleBlock) {
        own[scale_index(layout, row, col)] =
            all[(rows.first + row) / kScaleBlock * stored_cols + (cols.first + col) / kScaleBlock];
      }
    }
    return {Scaling::kBlock, std::move(own)};
  }

  bool runs_in_fp8() const {
    if (!loader_.device_has_fp8() || activations_ == Scaling::kNone) return false;
    if (spec_.always_widen || spec_.inputs.count % 16 != 0) return false;
    for (std::size_t i = 0; i < scales_.size(); ++i) {
      if (scales_[i].scaling == Scaling::kNone && !quantize_) return false;
      const bool ends_inside_block = spec_.parts[i].outputs.count % kScaleBlock != 0;
      const bool must_fill = spec_.whole_blocks || i + 1 < scales_.size();
      if (scales_[i].scaling == Scaling::kBlock && ends_inside_block && must_fill) return false;
    }
    return true;
  }

  // Parts keep their own scales, so no stored value is rounded a second time.
  void place_scales(LinearWeights& layer) const {
    layer.input_scaling = activations_;
    if (activations_ == Scaling::kTensor) {
      layer.input_scale = loader_.upload({std::ranges::max(scales_, {}, &PartScales::input).input});
    }
    const PartScales& first = scales_.front();
    if (first.scaling == Scaling::kNone) {  // the conversion will write them
      layer.weight.scaling = Scaling::kRow;
      layer.weight.scales = loader_.allocate(1, outputs_, DType::kF32).at<float>(0);
      return;
    }
    const bool one_scale = std::ranges::all_of(scales_, [&](const PartScales& part) {
      return part.scaling == Scaling::kTensor && part.weight == first.weight;
    });
    if (one_scale) {
      layer.weight.scaling = Scaling::kTensor;
      layer.weight.scales = loader_.upload(first.weight);
      return;
    }
    std::vector<float> stacked;
    for (std::size_t i = 0; i < scales_.size(); ++i) {
      const std::vector<float>& part = scales_[i].weight;
      if (scales_[i].scaling == Scaling::kTensor) {
        stacked.insert(stacked.end(), spec_.parts[i].outputs.count, part[0]);
      } else {
        stacked.insert(stacked.end(), part.begin(), part.end());
      }
    }
    layer.weight.scaling = first.scaling == Scaling::kBlock ? Scaling::kBlock : Scaling::kRow;
    layer.weight.scales = loader_.upload(std::move(stacked));
  }

  void fill_part(const LinearPart& part, const PartScales& scales, const LinearWeights& layer,
                 std::int64_t row) const {
    const std::int64_t rows = part.outputs.count;
    Transfer transfer{.rows = part.outputs, .cols = spec_.inputs, .out = layer.weight};
    transfer.out.values = layer.weight.values.row_range(row, rows);
    transfer.out.scales += scale_index(layer.weight, row, 0);
    if (layer.weight.scaling == Scaling::kNone) {
      transfer.round_to_fp8 = quantize_;
      transfer.scaling = scales.scaling;
      if (scales.scaling != Scaling::kNone) transfer.scales = loader_.upload(scales.weight);
    }
    Shape shape{part.outputs.total, spec_.inputs.total};
    if (part.stacked > 0) shape = {part.stacked, shape[0] / part.stacked, shape[1]};
    loader_.fill(part.module + part.suffix, shape, transfer, dummy_);
    if (spec_.bias) {
      loader_.fill_vector(part.module + ".bias", part.outputs, layer.bias.col_range(row, rows),
                          {.deviation = 0.1F});
    }
  }

  const LinearSpec& spec_;
  DType dtype_;
  WeightLoader& loader_;
  bool quantize_;
  Scaling activations_;
  DummyValues dummy_;
  std::int64_t outputs_ = 0;
  std::vector<PartScales> scales_;  // per part
};

}  // namespace

LinearWeights load_linear_weights(const LinearSpec& spec, DType dtype, WeightLoader& loader) {
  return LinearLoad(spec, dtype, loader).load();
}

}  // namespace tokenmill
