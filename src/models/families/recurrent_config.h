#pragma once

#include "models/families/moe_config.h"

// What the families with recurrent layers share.

namespace tokenmill {

// A recurrent layer's settings, under a family's keys.
struct RecurrentKeys {
  const char* module;
  Json heads;
  Json groups;
  Json value_dim;
  Json key_dim;
  Json taps;
  Json activation;
  Json step_limits;
};

// Sizes that are missing or "auto" are those of `defaults`.
RecurrentSpec read_recurrent(const ModelConfig& config, const RecurrentKeys& keys, float epsilon,
                             const ScanShape& defaults);

// Per layer, whether `layer_types` makes it recurrent. Without that list every `interval`th layer
// has attention, or none for 0.
std::vector<bool> read_recurrent_layers(const ModelConfig& config, int layers, int interval);

}  // namespace tokenmill
