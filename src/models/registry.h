#pragma once

#include <span>

#include "checkpoint/model_config.h"

namespace tokenmill {

struct ModelSpec;

struct ModelFamily {
  const char* model_type;
  const char* architecture;
  ModelSpec (*describe)(const ModelConfig&);
  const char* models;
};

std::span<const ModelFamily> model_families();

// As in transformers, `model_type` decides; `architectures` must be a model that generates text.
// The refusal of an unknown one names the nearest family.
const ModelFamily& find_family(const ModelConfig& config);

// Refuses the keys that make a model of any family something else.
void require_causal_model(const ModelConfig& config);

}  // namespace tokenmill
