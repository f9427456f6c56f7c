#include "models/towers/choice.h"

#include "base/error.h"
#include "models/towers/vision_tower.h"

namespace tokenmill {
namespace {

// Checks its tensors, and counts no memory for them.
void try_tower(const TowerSpec& spec, const TowerInfo& tower, WeightLoader& weights, DType dtype) {
  const SingleRank alone;
  StateLayout state(KvCacheConfig{}.tokens_per_block);
  BuildContext context{.weights = weights, .state = state, .ranks = alone, .dtype = dtype};
  const StagePart elsewhere(Scope(context), /*held=*/false);
  const VisionTower tried(context, spec, tower);
}

// Null if nothing does.
const char* what_excludes_tower(const EngineConfig& config, const ModelDescription& model) {
  if (config.language_model_only) return "language_model_only leaves it out";
  if (model.file) return "a spec file describes only a text model";
  return model.spec.encoder ? "it is not loaded for embeddings and scores" : nullptr;
}

}  // namespace

TowerChoice::TowerChoice(const EngineConfig& config, const ModelDescription& model,
                         WeightLoader& weights, ModelInfo& info) {
  if (const char* reason = what_excludes_tower(config, model)) {
    info.tower_obstacle = reason;
    return;
  }
  try {
    std::optional<TowerSpec> described = describe_tower(model.config);
    if (!described) {
      info.tower_obstacle = text("tokenmill runs {} only on text", info.architecture);
    } else if (!weights.dummy() && !weights.stores(stored_path(weights, "", described->root))) {
      info.tower_obstacle = "the checkpoint does not hold its tensors";
    } else {
      const int longest = config.max_seq_len.value_or(info.max_positions);
      const TowerInfo tower =
          tower_info(*described, info.hidden, std::min(config.max_image_tokens, longest));
      try_tower(*described, tower, weights, info.dtype);
      info.tower = tower;
      spec = std::move(described);
    }
  } catch (const Error& error) {
    fault = error.what();
    info.tower_obstacle = "its config or its tensors cannot be used, as the log says";
  }
}

}  // namespace tokenmill
