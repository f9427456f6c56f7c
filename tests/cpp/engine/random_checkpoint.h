#pragma once

#include "support/safetensors_writer.h"
#include "support/tiny_model.h"
#include "tokenmill/weights.h"

namespace tokenmill {

// A `TinyModel` with a random value for each tensor that an engine of a dummy config would take.
class RandomCheckpoint : public TinyModel {
 public:
  RandomCheckpoint(EngineConfig dummy, int seed);

  // The same config, loading this checkpoint.
  const EngineConfig& config() const { return config_; }
  // They point into this.
  std::vector<WeightTensor> tensors(const std::string& prefix = "") const;

 private:
  EngineConfig config_;
  TestTensors tensors_;
};

}  // namespace tokenmill
