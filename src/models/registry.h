#pragma once

#include <span>

#include "checkpoint/model_config.h"

namespace tokenmill {

struct ModelSpec;
enum class ClassHead : std::uint8_t;

struct ModelFamily {
  const char* model_type;
  const char* architecture;
  ModelSpec (*describe)(const ModelConfig&);
  const char* models;
};

std::span<const ModelFamily> model_families();

// As in transformers, `model_type` decides. The refusal of an unknown one names the nearest family.
const ModelFamily& find_family(const ModelConfig& config);

// Of the class in `architectures`. A causal family refuses one that it does not know.
ClassHead head_of_class(const ModelConfig& config, const ModelFamily& family, bool bidirectional);

// Refuses the keys that make a model of any family something else.
void require_causal_model(const ModelConfig& config);

}  // namespace tokenmill
