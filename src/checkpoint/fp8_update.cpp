#include "checkpoint/fp8_update.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/formats/fp8_scales.h"
#include "device/thread_pool.h"

namespace tokenmill {
namespace {

// The scales of a whole tensor, laid out as a checkpoint's. Its last dimension is the columns.
struct TensorScales {
  TensorScales(const StoredTensor& wide, Scaling scaling)
      : scaling(scaling), cols(wide.shape.back()), shape(wide.shape) {
    if (scaling == Scaling::kTensor) shape = {1};
    if (scaling == Scaling::kRow) shape.back() = 1;
    if (scaling != Scaling::kBlock) return;
    for (std::int64_t& size : std::span(shape).last(2)) size = ceil_div(size, kScaleBlock);
  }

  std::int64_t index(std::int64_t row, std::int64_t col) const {
    if (scaling != Scaling::kBlock) return scaling == Scaling::kRow ? row : 0;
    return row / kScaleBlock * shape.back() + col / kScaleBlock;
  }

  Scaling scaling;
  std::int64_t cols;
  Shape shape;
  std::vector<float> values;
};

TensorScales measure_scales(const StoredTensor& wide, Scaling scaling, ThreadPool& pool) {
  TensorScales scales(wide, scaling);
  const std::int64_t cols = scales.cols;
  const std::int64_t rows = wide.values() / cols;
  const std::int64_t across = ceil_div(cols, kScaleBlock);
  std::vector<float> largest(rows * across);
  const std::int64_t band = std::max<std::int64_t>(1, kUploadBytes / cols);
  for (std::int64_t first = 0; first < rows; first += band) {
    const std::int64_t count = std::min(band, rows - first);
    const std::vector<float> values = wide.read_floats(first * cols, count * cols);
    pool.for_each(count, [&](std::int64_t row, int /*thread*/) {
      for (std::int64_t col = 0; col < cols; ++col) {
        float& most = largest[(first + row) * across + col / kScaleBlock];
        most = std::max(most, std::abs(values[row * cols + col]));
      }
    });
  }
  scales.values.resize(scales.index(rows - 1, cols - 1) + 1);
  for (std::int64_t i = 0; i < std::ssize(largest); ++i) {
    float& scale = scales.values[scales.index(i / across, i % across * kScaleBlock)];
    scale = std::max(scale, largest[i] / kFp8Max);
  }
  return scales;
}

// Values are rounded as they are read, so no copy of the tensor is made.
void put_quantised(const StoredTensor& wide, const TensorScales& scales, WeightLoader& update) {
  const auto read = [wide, scales](void* destination, std::int64_t first, std::int64_t count) {
    std::vector<float> values = wide.read_floats(first, count);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t at = first + i;
      const float scale = scales.values[scales.index(at / scales.cols, at % scales.cols)];
      values[i] = scale > 0 ? values[i] / scale : 0;
    }
    narrow(values.data(), destination, DType::kFp8, count);
  };
  const std::string origin = wide.file->path();
  const std::string bytes(reinterpret_cast<const char*>(scales.values.data()),
                          scales.values.size() * sizeof(float));
  update.put({wide.name + kUpdatedScaleSuffix, "F32", scales.shape, File::holding(origin, bytes), 0,
              std::ssize(bytes)});
  update.put({wide.name, "F8_E4M3", wide.shape, std::make_shared<File>(origin, wide.values(), read),
              0, wide.values()});
}

std::string weight_name(const Fp8Part& one) { return one.part.module + one.part.suffix; }

// Leaves each of the parts' tensors in FP8.
void quantise_wide(const std::vector<const Fp8Part*>& parts, bool one_scale, WeightLoader& update) {
  std::map<std::string, TensorScales> measured;
  std::optional<ThreadPool> pool;
  float largest = 0;
  for (const Fp8Part* one : parts) {
    const StoredTensor& tensor = update.get(weight_name(*one));
    if (tensor.dtype() == DType::kFp8 || measured.contains(tensor.name)) continue;
    require(!one->part.transposed,
            "{} is stored transposed and in FP8, and cannot be quantised here; give it in FP8, "
            "with its scales",
            tensor.name);
    if (!pool) pool.emplace(ThreadPool::available_cores());
    const auto added = measured.emplace(tensor.name, measure_scales(tensor, one->stored, *pool));
    largest = std::max(largest, added.first->second.values.front());
  }
  for (auto& [name, scales] : measured) {
    if (one_scale) scales.values = {largest};
    put_quantised(StoredTensor(update.get(name)), scales, update);
  }
}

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
  quantise_wide(given, one_scale, update);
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
