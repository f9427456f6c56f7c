#pragma once

#include <string>
#include <vector>

#include "checkpoint/model_config.h"
#include "kernels/common/operand.h"

namespace tokenmill {

// How a checkpoint says that it is quantised. Which of its layers are is told by the stored types;
// the name patterns serve dummy weights, which have none.
struct QuantizationScheme {
  Scaling weights = Scaling::kNone;
  // kTensor is static, with the stored `input_scale`; kNone leaves activations unquantised.
  Scaling activations = Scaling::kNone;
  bool fp8_kv = false;
  std::vector<Json> targets{};  // empty: every linear layer
  std::vector<Json> ignored{};

  bool covers(const std::string& module) const;
  // Makes it cover more, where `covers` would refuse a pattern.
  void drop_hard_patterns();
};

// From `quantization_config` or hf_quant_config.json. Anything but FP8 is refused by name.
QuantizationScheme read_quantization(const ModelConfig& config);

}  // namespace tokenmill
