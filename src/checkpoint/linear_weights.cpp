#include "checkpoint/linear_weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "checkpoint/stored_scales.h"

namespace tokenmill {
namespace {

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
      scales_.push_back(loader.dummy() ? dummy_scales(part)
                                       : read_part_scales(part, spec.inputs, loader));
    }
  }

  LinearWeights load() {
    const bool quantised = quantize_ || std::ranges::any_of(scales_, [](const PartScales& part) {
                             return part.scaling != Scaling::kNone;
                           });
    const bool fp8 = quantised && runs_in_fp8();
    if (quantised && !spec_.always_dequantise) loader_.count_fp8_layer(!fp8);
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
  PartScales dummy_scales(const LinearPart& part) const {
    Scaling scaling = quantize_ ? Scaling::kRow : Scaling::kNone;
    if (!spec_.keep_wide && loader_.scheme().covers(part.module)) {
      scaling = loader_.scheme().weights;
    }
    if (scaling == Scaling::kBlock) require_whole_blocks(part, spec_.inputs);
    const float scale = dummy_.deviation * std::numbers::sqrt3_v<float> / kFp8Max;
    return {scaling,
            std::vector<float>(scale_count(scaling, part.outputs.count, spec_.inputs.count), scale),
            kDummyActivationScale};
  }

  bool runs_in_fp8() const {
    if (!loader_.device().profile().fp8 || activations_ == Scaling::kNone) return false;
    if (spec_.always_dequantise || spec_.inputs.count % 16 != 0) return false;
    for (std::size_t i = 0; i < scales_.size(); ++i) {
      if (scales_[i].scaling == Scaling::kNone && !quantize_) return false;
      if (scales_[i].scaling != Scaling::kBlock) continue;
      if (!spec_.experts && !loader_.device().profile().block_fp8) return false;
      const bool ends_inside_block = spec_.parts[i].outputs.count % kScaleBlock != 0;
      const bool must_fill = spec_.experts || i + 1 < scales_.size();
      if (ends_inside_block && must_fill) return false;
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
    transfer.transposed = part.transposed;
    transfer.out.values = layer.weight.values.row_range(row, rows);
    transfer.out.scales += scale_index(layer.weight, row, 0);
    if (layer.weight.scaling == Scaling::kNone) {
      transfer.round_to_fp8 = quantize_;
      transfer.scaling = scales.scaling;
      if (scales.scaling != Scaling::kNone) transfer.scales = loader_.upload(scales.weight);
    }
    loader_.fill(part.module + part.suffix,
                 part.stored_shape(part.stored_rows(), spec_.inputs.total), transfer, dummy_);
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
