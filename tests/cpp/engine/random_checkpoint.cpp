#include "random_checkpoint.h"

#include <cmath>
#include <numeric>

#include "checkpoint/weight_loader.h"
#include "ranks/local_rank.h"
#include "support/device_test.h"

namespace tokenmill {

RandomCheckpoint::RandomCheckpoint(EngineConfig dummy, int seed) : config_(dummy) {
  dummy.parallel = {};
  for (const auto& [name, tensor] : LocalRank(dummy, {}).load().weights.tensors) {
    const Shape shape = tensor.shape.value_or(Shape{1});
    const std::int64_t count = std::reduce(shape.begin(), shape.end(), 1L, std::multiplies());
    const bool is_gain = shape.size() == 1 && !name.ends_with("bias");
    const float deviation =
        shape.size() > 1 ? 1.5F / std::sqrt(static_cast<float>(shape.back())) : 0.1F;
    std::vector<float> values = random_values(count, dummy_seed(name, {seed}, {}), deviation);
    for (float& value : values) value += is_gain ? 1 : 0;
    tensors_[name] = {shape, DType::kF32, std::move(values)};
  }
  write("model.safetensors", safetensors_bytes(tensors_));
  config_.model = path();
  config_.load_format = EngineConfig().load_format;
}

std::vector<WeightTensor> RandomCheckpoint::tensors(const std::string& prefix) const {
  std::vector<WeightTensor> all;
  all.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) {
    all.push_back({prefix + name, "F32", tensor.shape, tensor.values.data()});
  }
  return all;
}

}  // namespace tokenmill
