#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace tokenmill {

struct TestTensor {
  std::vector<std::int64_t> shape{};
  DType dtype = DType::kF32;
  std::vector<float> values{};  // rounded to `dtype` when written
};

using TestTensors = std::map<std::string, TestTensor>;

// The bytes of a safetensors file.
std::string safetensors_bytes(const TestTensors& tensors);
std::string safetensors_bytes(const std::string& header, const std::string& data);

}  // namespace tokenmill
