#pragma once

#include "models/description.h"
#include "models/model.h"
#include "models/towers/spec.h"

namespace tokenmill {

// The tower to load beside a model, for which it sets `tower` or `tower_obstacle` in `info`. One
// whose config or tensors cannot be used is left out, so that the text model still runs, and
// `fault` then says why. Call it before the loader's dry run, once `info` has its sizes and type.
struct TowerChoice {
  TowerChoice(const EngineConfig& config, const ModelDescription& model, WeightLoader& weights,
              ModelInfo& info);

  std::optional<TowerSpec> spec;
  std::string fault;  // it may name files, so it is not for clients
};

}  // namespace tokenmill
