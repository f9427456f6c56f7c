#include "models/towers/spec.h"

namespace tokenmill {

namespace towers {
#define TOWER(type, function, name) TowerSpec function(const ModelConfig&);
#include "models/towers/registry.inc"  // NOLINT(readability-redundant-declaration)
#undef TOWER
}  // namespace towers

std::optional<TowerSpec> describe_tower(const ModelConfig& config) {
  using Describe = TowerSpec (*)(const ModelConfig&);
  static const std::map<std::string, Describe> known{
#define TOWER(type, function, name) {type, towers::function},
#include "models/towers/registry.inc"
#undef TOWER
  };
  const auto found = known.find(config["model_type"].string_or(""));
  if (found == known.end() || !config["vision_config"].present()) return std::nullopt;
  return found->second(config);
}

}  // namespace tokenmill
