#include "lora/peft_files.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/error.h"
#include "checkpoint/torch_file.h"
#include "kernels/common/cpu/rows.h"

namespace tokenmill {
namespace {

constexpr std::int64_t kMaxPeftConfigBytes = 1 << 20;

std::string peft_config_path(const std::string& folder) { return folder + "/adapter_config.json"; }

std::string peft_weights_path(const std::string& folder) {
  const std::string safe = folder + "/adapter_model.safetensors";
  const std::string pickled = folder + "/adapter_model.bin";
  return path_exists(safe) || !path_exists(pickled) ? safe : pickled;
}

}  // namespace

std::vector<float> PeftTensor::read(std::int64_t first, std::int64_t count) const {
  if (values != nullptr) return {values + first, values + first + count};
  return stored.read_floats(first, count);
}

bool PeftTensor::is_copy(std::span<const float> saved, std::span<const float> model,
                         DType dtype) const {
  const auto rounds_to = [](std::span<const float> wide, DType type, std::span<const float> other) {
    std::vector<float> rounded(wide.begin(), wide.end());
    round_values(rounded.data(), std::ssize(rounded), type);
    return std::ranges::equal(rounded, other);
  };
  return std::ranges::equal(saved, model) || rounds_to(saved, dtype, model) ||
         (values == nullptr && rounds_to(model, stored.dtype(), saved));
}

void PeftFiles::require_shape(const PeftTensor* tensor, const Shape& shape) const {
  if (tensor == nullptr || tensor->stored.shape == shape) return;
  fail<CheckpointError>(
      "{}: {} is [{}], and the model and the adapter's config call for [{}]; use the model that "
      "it was trained on",
      origin, tensor->stored.name, comma_list(tensor->stored.shape), comma_list(shape));
}

PeftFiles PeftFiles::open(const std::string& folder) {
  require<CheckpointError>(is_folder(folder), "there is no adapter folder {}", folder);
  const File file(peft_config_path(folder));
  require<CheckpointError>(file.size() <= kMaxPeftConfigBytes, "{} is larger than {}", file.path(),
                           byte_size(kMaxPeftConfigBytes));
  PeftFiles files{peft_weights_path(folder), PeftConfig(file.read(0, file.size()), file.path())};
  const TensorIndex index = files.origin.ends_with(".bin") ? read_torch_file(files.origin)
                                                           : read_safetensors(files.origin);
  for (const auto& [name, tensor] : index) {
    require<CheckpointError>(tensor.dtype() != DType::kFp8,
                             "{}: {} is FP8; save the adapter in 16 or 32 bits", files.origin,
                             name);
    files.tensors.push_back({tensor});
  }
  return files;
}

PeftFiles PeftFiles::open(const AdapterWeights& weights, AdapterId id) {
  const std::string origin = text("adapter {}", id);
  PeftFiles files{origin, PeftConfig(weights.config, text("the config of {}", origin))};
  for (const auto& [name, tensor] : weights.tensors) {
    double count = 1;
    for (const std::int64_t size : tensor.shape) count *= static_cast<double>(size);
    require<CheckpointError>(count > 0 && count == static_cast<double>(tensor.values.size()),
                             "{}: {} has {} values, and its shape holds {}", origin, name,
                             tensor.values.size(), count);
    files.tensors.push_back({{.name = name, .shape = tensor.shape}, tensor.values.data()});
  }
  return files;
}

std::string peft_stamp(const std::string& folder) {
  std::string stamp;
  for (const std::string& path : {peft_config_path(folder), peft_weights_path(folder)}) {
    struct stat about {};
    if (stat(path.c_str(), &about) != 0) return "";
    stamp += text("{} {} {}.{} ", about.st_ino, about.st_size, about.st_mtim.tv_sec,
                  about.st_mtim.tv_nsec);
  }
  return stamp;
}

}  // namespace tokenmill
