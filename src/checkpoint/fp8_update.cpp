#include "checkpoint/fp8_update.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/formats/fp8_scales.h"

namespace tokenmill {
namespace {

std::string weight_name(const Fp8Part& one) { return one.part.module + one.part.suffix; }

}  // namespace

void Fp8Update::operator()(WeightLoader& update) const {
  const bool one_scale = parts.size() > 1 && parts[0].scales.data == parts[1].scales.data;
  std::vector<const Fp8Part*> given;
  for (const Fp8Part& one : parts) {
    const std::string name = weight_name(one);
    const StoredTensor* weight = update.find(name);
    require((weight != nullptr && weight->dtype() == DType::kFp8) ==
                (update.find(name + kUpdatedScaleSuffix) != nullptr),
            "{} must come in FP8 and with its scales in one update, or else unquantised and "
            "without them",
            name);
    if (weight != nullptr) given.push_back(&one);
  }
  const auto require_one_scale = [&](bool holds) {
    require(holds || !one_scale,
            "{} has one scale with the tensors up to {}; give them in one update, and in FP8 with "
            "equal scales or else all unquantised",
            weight_name(parts.front()), weight_name(parts.back()));
  };
  require_one_scale(given.empty() || given.size() == parts.size());
  std::vector<float> first;
  for (const Fp8Part* one : given) {
    PartScales scales = read_weight_scales(one->part, inputs, update);
    if (scales.format.scaling == Scaling::kTensor && one->placed == Scaling::kRow) {
      scales.weight = std::vector<float>(one->scales.cols, scales.weight.front());
    }
    require(std::ssize(scales.weight) == one->scales.cols,
            "{} has a scale for each row, and the checkpoint has one for the whole tensor",
            weight_name(*one));
    if (first.empty()) first = scales.weight;
    require_one_scale(scales.weight == first);
    update.upload(std::move(scales.weight), one->scales);
  }

  if (input_scale == nullptr) return;
  std::vector<float> scales = *part_input_scales;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const StoredTensor* stored = update.find_first(input_scale_names(parts[i].part));
    if (stored != nullptr) scales[i] = read_scale(*stored, parts[i].part.stacked);
  }
  update.upload({std::ranges::max(scales)}, {input_scale, DType::kF32, 1, 1});
  update.on_finish([kept = part_input_scales, scales] { *kept = scales; });
}

}  // namespace tokenmill
