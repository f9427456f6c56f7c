#include "checkpoint/requantised.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/fp8_update.h"

namespace tokenmill {
namespace {

// Rows of a tensor on their way to `RaiseToLargest`. The tensor outlives it.
Upload measuring_upload(const StoredTensor& wide, std::int64_t rows, const ScaleGrid& largest) {
  const Matrix values{nullptr, wide.dtype(), rows, wide.shape.back()};
  const std::int64_t offset = wide.offset + largest.first_row * values.cols * size_of(values.dtype);
  const std::int64_t bytes = values.bytes();
  const File& file = *wide.file;
  Upload upload{
      .bytes = bytes,
      .read = [=, &file](std::byte* host) { file.read(host, offset, bytes); },
      .convert =
          [=](std::byte* scratch, Stream& stream) {
            run(RaiseToLargest{{scratch, values.dtype, rows, values.cols}, largest}, stream);
          }};
  if (const std::byte* resident = file.resident()) {
    upload.fetch = [=](std::byte* to, Stream& stream) {
      stream.copy(to, resident + offset, bytes);
    };
  }
  return upload;
}

}  // namespace

// The last dimension is the columns, and all others make the rows.
Requantised::Tensor::Tensor(const StoredTensor& given, Scaling scaling)
    : wide(given), scale_shape(given.shape) {
  const std::int64_t cols = wide.shape.back();
  const std::int64_t rows = wide.values() / cols;
  if (scaling == Scaling::kBlock) {
    for (std::int64_t& size : std::span(scale_shape).last(2)) size = ceil_div(size, kScaleBlock);
    grid = {.block_rows = kScaleBlock, .block_cols = kScaleBlock, .across = scale_shape.back()};
  } else {
    if (scaling == Scaling::kTensor) scale_shape = {1};
    scale_shape.back() = 1;
    grid = {.block_rows = scaling == Scaling::kTensor ? rows : 1, .block_cols = cols};
  }
  scales = std::make_shared<std::vector<float>>(grid.index(rows - 1, cols - 1) + 1);
  grid.values = scales->data();
}

Requantised::Requantised(const WeightRecipe& recipe, WeightLoader& update, Device& device) {
  for (const auto& [name, tensor] : update.tensors()) {
    const auto found = recipe.transfers.find(name);
    if (found == recipe.transfers.end()) continue;
    const Transfer& transfer = found->second.front();
    if (transfer.stored_scaling == Scaling::kNone || tensor.dtype() == DType::kFp8 ||
        update.tensors().contains(name + kUpdatedScaleSuffix)) {  // which `Fp8Update` refuses
      continue;
    }
    require(!transfer.transposed,
            "{} is stored transposed and in FP8, and cannot be quantised here; give it in FP8, "
            "with its scales",
            name);
    tensors_.try_emplace(name, tensor, transfer.stored_scaling);
  }
  if (tensors_.empty()) return;
  measure(device);
  std::map<std::string, float> largest;  // by scale group; only tensors of one scale share a group
  for (const auto& [name, tensor] : tensors_) {
    float& most = largest[recipe.tensors.at(name).scale_group];
    most = std::max(most, tensor.scales->front());
  }
  for (const auto& [name, tensor] : tensors_) {
    tensor.scales->front() = largest.at(recipe.tensors.at(name).scale_group);
    put_quantised(tensor, update);
  }
}

void Requantised::measure(Device& device) {
  std::int64_t count = 0;
  for (const auto& [name, tensor] : tensors_) count += std::ssize(*tensor.scales);
  const Buffer memory = device.allocate(4 * count, "measuring weights");
  const std::unique_ptr<Stream> stream = device.make_stream();
  stream->fill(memory.data(), 0, memory.bytes());
  std::vector<Upload> uploads;
  auto* next = memory.data<float>();
  for (const auto& [name, tensor] : tensors_) {
    const std::int64_t rows = tensor.wide.values() / tensor.wide.shape.back();
    const std::int64_t band = std::max<std::int64_t>(1, kUploadBytes / (tensor.wide.bytes / rows));
    ScaleGrid largest = tensor.grid;
    largest.values = next;
    for (; largest.first_row < rows; largest.first_row += band) {
      uploads.push_back(
          measuring_upload(tensor.wide, std::min(band, rows - largest.first_row), largest));
    }
    next += tensor.scales->size();
  }
  run_uploads(uploads, device, *stream);
  std::vector<float> largest(count);
  stream->copy(largest.data(), memory.data(), memory.bytes());
  stream->synchronize();
  auto magnitude = largest.begin();
  for (const auto& [name, tensor] : tensors_) {
    for (float& scale : *tensor.scales) scale = *magnitude++ / kFp8Max;
  }
}

void Requantised::put_quantised(const Tensor& tensor, WeightLoader& update) {
  const auto read = [tensor](void* destination, std::int64_t first, std::int64_t count) {
    const std::int64_t cols = tensor.wide.shape.back();
    std::vector<float> values = tensor.wide.read_floats(first, count);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t at = first + i;
      const float scale = tensor.grid.values[tensor.grid.index(at / cols, at % cols)];
      values[i] = scale > 0 ? values[i] / scale : 0;
    }
    narrow(values.data(), destination, DType::kFp8, count);
  };
  const StoredTensor& wide = tensor.wide;
  const std::string origin = wide.file->path();
  const std::string bytes(reinterpret_cast<const char*>(tensor.scales->data()),
                          tensor.scales->size() * sizeof(float));
  update.put({wide.name + kUpdatedScaleSuffix, "F32", tensor.scale_shape,
              File::holding(origin, bytes), 0, std::ssize(bytes)});
  update.put({wide.name, "F8_E4M3", wide.shape, std::make_shared<File>(origin, wide.values(), read),
              0, wide.values()});
}

void Requantised::redirect(Transfer& transfer) const {
  const auto found = tensors_.find(transfer.tensor->name);
  if (found == tensors_.end()) return;
  transfer.tensor = &found->second.wide;
  transfer.divisors = &found->second.grid;
}

}  // namespace tokenmill
