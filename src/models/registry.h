#pragma once

#include "checkpoint/model_config.h"
#include "models/spec.h"

namespace tokenmill {

struct ModelFamily {
  const char* model_type;
  const char* architecture;
  ModelSpec (*describe)(const ModelConfig&);
  const char* models;
};

// As in transformers, `model_type` decides; `architectures` must be a model that generates text.
const ModelFamily& find_family(const ModelConfig& config);

}  // namespace tokenmill
