#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "lora/peft_config.h"
#include "tokenmill/lora.h"

namespace tokenmill {

// A tensor in a file, or in `AdapterWeights` that outlive it.
struct PeftTensor {
  StoredTensor stored{};  // without a file if it has `values`
  const float* values = nullptr;

  std::vector<float> read(std::int64_t first, std::int64_t count) const;
  // Whether values that were read from it are the model's, which runs in `dtype`. A copy that was
  // saved in a narrower type is still a copy.
  bool is_copy(std::span<const float> saved, std::span<const float> model, DType dtype) const;
};

// An adapter as PEFT saved it. Opening one reads no values; failures throw `CheckpointError`.
struct PeftFiles {
  static PeftFiles open(const std::string& folder);
  static PeftFiles open(const AdapterWeights& weights, AdapterId id);

  // Null passes.
  void require_shape(const PeftTensor* tensor, const Shape& shape) const;

  std::string origin;  // for errors
  PeftConfig config;
  std::vector<PeftTensor> tensors{};
};

// Changes whenever the folder's files do. Empty if they are not there.
std::string peft_stamp(const std::string& folder);

}  // namespace tokenmill
