#pragma once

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
};

// An adapter as PEFT saved it. Opening one reads no values; failures throw `CheckpointError`.
struct PeftFiles {
  static PeftFiles open(const std::string& folder);
  static PeftFiles open(const AdapterWeights& weights, AdapterId id);

  std::string origin;  // for errors
  PeftConfig config;
  std::vector<PeftTensor> tensors{};
};

// Changes whenever the folder's files do. Empty if they are not there.
std::string peft_stamp(const std::string& folder);

}  // namespace tokenmill
