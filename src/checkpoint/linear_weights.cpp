#include "checkpoint/linear_weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "checkpoint/formats/fp8_scales.h"
#include "checkpoint/fp8_update.h"
#include "checkpoint/q4_weights.h"

namespace tokenmill {
namespace {

std::vector<PackedModule> find_packed_modules(const LinearSpec& spec, WeightLoader& loader) {
  std::vector<PackedModule> modules;
  for (std::size_t i = 0; i < spec.parts.size(); ++i) {
    const bool again = i > 0 && spec.parts[i].module == spec.parts[i - 1].module;
    modules.push_back(again ? modules.back() : find_packed_module(spec, spec.parts[i], loader));
  }
  return modules;
}

class LinearLoad {
 public:
  LinearLoad(const LinearSpec& spec, DType dtype, WeightLoader& loader)
      : spec_(spec),
        dtype_(dtype),
        loader_(loader),
        packed_(find_packed_modules(spec, loader)),
        has_q4_(std::ranges::any_of(packed_, &PackedModule::present)),
        quantize_(loader.quantizes() && !spec.keep_wide && !has_q4_),
        dummy_{.deviation = spec.dummy_gain / std::sqrt(static_cast<float>(spec.inputs.total))},
        weight_{.format = {dtype},
                .outputs = spec.outputs(),
                .inputs = spec.inputs.count + spec.padding},
        scales_(spec.parts.size()) {
    for (std::size_t i = 0; i < scales_.size(); ++i) {
      if (packed_[i].present()) continue;
      scales_[i] = loader.dummy() ? dummy_scales(spec.parts[i])
                                  : read_part_scales(spec.parts[i], spec.inputs, loader);
    }
  }

  LinearWeights load() {
    const bool stays_packed =
        has_q4_ && !spec_.always_dequantise && fit_one_q4_weight(spec_, packed_);
    if (has_q4_ && !spec_.always_dequantise) loader_.count_q4_layer(!stays_packed);
    if (stays_packed) {
      weight_ = load_q4_weight(spec_, packed_, dtype_, dummy_.deviation, loader_);
    } else {
      place_values();
    }
    const Matrix bias = spec_.bias ? loader_.allocate(1, weight_.outputs, dtype_) : Matrix{};
    std::int64_t row = 0;
    for (std::size_t i = 0; i < spec_.parts.size(); ++i) {
      const LinearPart& part = spec_.parts[i];
      if (packed_[i].present()) loader_.note_fixed(part.module, "has 4-bit weights");
      if (!stays_packed) fill_part(i, row);
      if (spec_.bias) fill_bias(part, bias.col_range(row, part.outputs.count));
      row += part.outputs.count;
    }
    if (!fp8_parts_.empty()) note_fp8_update();
    return {weight_, spec_.inputs.first == 0 ? bias : Matrix{}};
  }

 private:
  void place_values() {
    const auto stored = [](const PartScales& part) { return part.format.quantised(); };
    const bool quantised = quantize_ || std::ranges::any_of(scales_, stored);
    const bool fp8 = quantised && runs_in_fp8();
    if (quantised && !spec_.always_dequantise) loader_.count_fp8_layer(!fp8);
    if (fp8) weight_.format = quantize_ ? kFp8Rows : scales_.front().format;
    weight_.data = loader_.allocate(weight_.outputs, weight_.inputs, weight_.format.element).data;
    if (fp8) place_scales();
  }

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

  void fill_part(std::size_t index, std::int64_t row) {
    const LinearPart& part = spec_.parts[index];
    const PartScales& scales = scales_[index];
    const std::int64_t rows = part.outputs.count;
    if (packed_[index].present() && !loader_.dummy()) {
      if (!loader_.places()) return;
      return loader_.add(dequantising_uploads(part, packed_[index], spec_.inputs,
                                              weight_.values().row_range(row, rows)));
    }
    Transfer transfer{.rows = part.outputs, .cols = spec_.inputs, .out = weight_.operand()};
    transfer.transposed = part.transposed;
    transfer.stacked = std::max(part.stacked, 1);
    transfer.row_step = part.step;
    if (!quantize_) transfer.stored_scaling = scales.format.scaling;
    transfer.out.scales += scale_index(transfer.out, row, 0);
    const Matrix padded = weight_.values().row_range(row, rows);
    transfer.out.values = padded.col_range(0, spec_.inputs.count);
    loader_.fill_padding(padded.col_range(spec_.inputs.count, spec_.padding));
    if (!weight_.format.quantised()) {
      transfer.round_to_fp8 = quantize_;
      transfer.scaling = scales.format.scaling;
      if (scales.format.quantised()) transfer.scales = loader_.upload(scales.weight);
    }
    loader_.fill(part.module + part.suffix,
                 part.stored_shape(part.stored_rows(), spec_.inputs.total), transfer, dummy_);
    if (quantize_ || !scales.format.quantised()) return;
    const LinearPart& first = weight_.format.scaling == Scaling::kTensor ? spec_.parts[0] : part;
    loader_.note_fp8(part.module + part.suffix, first.module + first.suffix);
    for (const std::string& name : input_scale_names(part)) loader_.note_tensor(name, std::nullopt);
    const Operand placed =
        weight_.format.quantised() ? transfer.out : Operand{{}, transfer.scaling, transfer.scales};
    const std::int64_t count = scale_count(placed.scaling, rows, weight_.inputs);
    fp8_parts_.push_back(
        {part, scales.format.scaling, placed.scaling, {placed.scales, DType::kF32, 1, count}});
  }

  void note_fp8_update() {
    auto inputs = std::make_shared<std::vector<float>>();
    for (const PartScales& part : scales_) inputs->push_back(part.input);
    std::vector<std::string> modules;
    modules.reserve(fp8_parts_.size());
    for (const Fp8Part& one : fp8_parts_) modules.push_back(one.part.module);
    loader_.note_rule({std::move(modules), Fp8Update{std::move(fp8_parts_), spec_.inputs,
                                                     weight_.input_scale, std::move(inputs)}});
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
  std::vector<PackedModule> packed_;  // per part
  bool has_q4_;
  bool quantize_;
  DummyValues dummy_;
  Weight weight_;
  std::vector<PartScales> scales_;  // per part
  std::vector<Fp8Part> fp8_parts_;
};

}  // namespace

LinearWeights load_linear_weights(const LinearSpec& spec, DType dtype, WeightLoader& loader) {
  return LinearLoad(spec, dtype, loader).load();
}

std::vector<LinearSpec> split_by_format(const LinearSpec& spec, WeightLoader& loader) {
  if (spec.always_dequantise || spec.parts.size() == 1) return {spec};
  const std::vector<PackedModule> modules = find_packed_modules(spec, loader);
  std::vector<LinearSpec> runs;
  for (std::size_t i = 0; i < modules.size(); ++i) {
    // Each run writes its columns of the result, which must start at a multiple of 16 bytes.
    if (i == 0 ||
        (runs.back().outputs() % 8 == 0 && (modules[i].format != modules[i - 1].format ||
                                            modules[i].groups != modules[i - 1].groups))) {
      runs.emplace_back(spec).parts.clear();
    }
    runs.back().parts.push_back(spec.parts[i]);
  }
  return runs;
}

}  // namespace tokenmill
