#include "models/model_sizes.h"

#include <algorithm>

#include "models/description.h"

namespace tokenmill {

ModelSizes read_model_sizes(const EngineConfig& config) {
  const ModelSpec spec = ModelDescription(config).spec;
  ModelSizes sizes{.vocab_size = spec.vocabulary.size};
  for (const LayerSpec& layer : spec.layers) {
    for (const BranchSpec& branch : layer) {
      if (const auto* moe = std::get_if<MoeSpec>(&branch.op)) {
        sizes.experts = std::max(sizes.experts, moe->router.experts);
        sizes.experts_per_token = std::max(sizes.experts_per_token, moe->router.choices);
      }
    }
  }
  return sizes;
}

}  // namespace tokenmill
