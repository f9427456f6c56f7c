#include "checkpoint/linear_weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "checkpoint/formats/fp8_scales.h"

namespace tokenmill {
namespace {

class LinearLoad {
 public:
  LinearLoad(const LinearSpec& spec, DType dtype, WeightLoader& loader)
      : spec_(spec),
        dtype_(dtype),
        loader_(loader),
        quantize_(loader.quantizes() && !spec.keep_wide),
        dummy_{.deviation = spec.dummy_gain / std::sqrt(static_cast<float>(spec.inputs.total))},
        weight_{.format = {dtype}, .inputs = spec.inputs.count} {
    for (const LinearPart& part : spec.parts) {
      weight_.outputs += part.outputs.count;
      scales_.push_back(loader.dummy() ? dummy_scales(part)
                                       : read_part_scales(part, spec.inputs, loader));
    }
  }

  LinearWeights load() {
    const auto stored = [](const PartScales& part) { return part.format.quantised(); };
    const bool quantised = quantize_ || std::ranges::any_of(scales_, stored);
    const bool fp8 = quantised && runs_in_fp8();
    if (quantised && !spec_.always_dequantise) loader_.count_fp8_layer(!fp8);
    if (fp8) weight_.format = quantize_ ? kFp8Rows : scales_.front().format;
    weight_.data = loader_.allocate(weight_.outputs, weight_.inputs, weight_.format.element).data;
    if (fp8) place_scales();
    const Matrix bias = spec_.bias ? loader_.allocate(1, weight_.outputs, dtype_) : Matrix{};
    std::int64_t row = 0;
    for (std::size_t i = 0; i < spec_.parts.size(); ++i) {
      fill_part(spec_.parts[i], scales_[i], bias, row);
      row += spec_.parts[i].outputs.count;
    }
    return {weight_, spec_.inputs.first == 0 ? bias : Matrix{}};
  }

 private:
  PartScales dummy_scales(const LinearPart& part) const {
    if (spec_.keep_wide) return {};
    const WeightFormat format =
        quantize_ ? kFp8Rows : loader_.scheme().declared_format(part.module);
    if (format.scaling == Scaling::kBlock) require_whole_blocks(part, spec_.inputs);
    const float scale = dummy_.deviation * std::numbers::sqrt3_v<float> / kFp8Max;
    const std::int64_t count = scale_count(format.scaling, part.outputs.count, weight_.inputs);
    return {format, std::vector<float>(count, scale), kDummyActivationScale};
  }

  // All parts read one input, so they must agree on how it is quantised.
  bool runs_in_fp8() const {
    const DeviceProfile& device = loader_.device().profile();
    if (!device.fp8 || spec_.always_dequantise || weight_.inputs % 16 != 0) return false;
    if (quantize_) return true;
    const Scaling activations = scales_.front().format.activations;
    const auto differs = [&](const PartScales& part) {
      return part.format.activations != activations;
    };
    if (activations == Scaling::kNone || std::ranges::any_of(scales_, differs)) return false;
    if (activations != Scaling::kGroup) return true;
    if (spec_.expert_outputs > 0) return spec_.expert_outputs % kScaleBlock == 0;
    const auto fills = [](const LinearPart& part) { return part.outputs.count % kScaleBlock == 0; };
    return device.block_fp8 && std::all_of(spec_.parts.begin(), spec_.parts.end() - 1, fills);
  }

  // Parts keep their own scales, so no stored value is rounded a second time.
  void place_scales() {
    if (weight_.format.activations == Scaling::kTensor) {
      weight_.input_scale =
          loader_.upload({std::ranges::max(scales_, {}, &PartScales::input).input});
    }
    const PartScales& first = scales_.front();
    if (!first.format.quantised()) {  // the conversion will write them
      weight_.scales = loader_.allocate(1, weight_.outputs, DType::kF32).at<float>(0);
      return;
    }
    const bool one_scale = std::ranges::all_of(scales_, [&](const PartScales& part) {
      return part.format.scaling == Scaling::kTensor && part.weight == first.weight;
    });
    std::vector<float> stacked;
    for (std::size_t i = 0; i < scales_.size() && !one_scale; ++i) {
      const std::vector<float>& part = scales_[i].weight;
      if (scales_[i].format.scaling == Scaling::kTensor) {
        stacked.insert(stacked.end(), spec_.parts[i].outputs.count, part[0]);
        weight_.format.scaling = Scaling::kRow;
      } else {
        stacked.insert(stacked.end(), part.begin(), part.end());
      }
    }
    weight_.scales = loader_.upload(one_scale ? first.weight : stacked);
  }

  void fill_part(const LinearPart& part, const PartScales& scales, const Matrix& bias,
                 std::int64_t row) const {
    const std::int64_t rows = part.outputs.count;
    Transfer transfer{.rows = part.outputs, .cols = spec_.inputs, .out = weight_.operand()};
    transfer.transposed = part.transposed;
    transfer.stacked = std::max(part.stacked, 1);
    transfer.row_step = part.step;
    transfer.out.scales += scale_index(transfer.out, row, 0);
    transfer.out.values = weight_.values().row_range(row, rows);
    if (!weight_.format.quantised()) {
      transfer.round_to_fp8 = quantize_;
      transfer.scaling = scales.format.scaling;
      if (scales.format.quantised()) transfer.scales = loader_.upload(scales.weight);
    }
    loader_.fill(part.module + part.suffix,
                 part.stored_shape(part.stored_rows(), spec_.inputs.total), transfer, dummy_);
    if (spec_.bias) fill_bias(part, bias.col_range(row, rows));
  }

  void fill_bias(const LinearPart& part, const Matrix& bias) const {
    constexpr DummyValues kDummy{.deviation = 0.1F};
    if (part.stacked == 0)
      return loader_.fill_vector(part.module + ".bias", part.outputs, bias, kDummy);
    // As a column, so that it can have a step.
    const Matrix column{bias.data, bias.dtype, bias.cols, 1};
    loader_.fill(
        part.module + "_bias", {part.stacked, part.stored_rows()},
        {.rows = part.outputs, .cols = Slice::whole(1), .out = {column}, .row_step = part.step},
        kDummy);
  }

  const LinearSpec& spec_;
  DType dtype_;
  WeightLoader& loader_;
  bool quantize_;
  DummyValues dummy_;
  Weight weight_;
  std::vector<PartScales> scales_;  // per part
};

}  // namespace

LinearWeights load_linear_weights(const LinearSpec& spec, DType dtype, WeightLoader& loader) {
  return LinearLoad(spec, dtype, loader).load();
}

}  // namespace tokenmill
