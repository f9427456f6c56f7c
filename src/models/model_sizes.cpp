#include "models/model_sizes.h"

#include <algorithm>

#include "models/registry.h"
#include "models/spec.h"
#include "models/spec_file/spec_file.h"

namespace tokenmill {

ModelSizes read_model_sizes(const EngineConfig& config) {
  ModelConfig model(config.model, config.config_overrides, /*max_seq_len=*/0);
  const ModelSpec spec = config.model_spec.empty() ? find_family(model).describe(model)
                                                   : SpecFile(config.model_spec, model).describe();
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
