#pragma once

#include "tokenmill/config.h"

namespace tokenmill {

// What a workload has to know before the model loads. A config may leave any of it to its family's
// defaults, or to a spec file.
struct ModelSizes {
  int vocab_size = 0;
  int experts = 0;  // the most that a layer has
  int experts_per_token = 0;
};

// Reads what `ModelDescription` does.
ModelSizes read_model_sizes(const EngineConfig& config);

}  // namespace tokenmill
