// Mistral with experts in every layer.

#include "models/families/moe_decoder.h"

namespace tokenmill {

Network build_mixtral(const ModelConfig& config, const Scope& root) {
  DecoderConfig c(
      config, {.kv_heads = 8, .max_positions = 131072, .epsilon = 1e-5, .rope = {.theta = 1e6}});
  c.read_windows(config, config["sliding_window"].present());
  MoeDecoderConfig experts(config, c, "intermediate_size");
  // transformers 5 renames the published module.
  const bool renamed = root.context().weights.find("model.layers.0.mlp.gate.weight") != nullptr;
  if (!renamed) experts.module = "block_sparse_moe";
  experts.moe.names = {.gate = "w1", .up = "w3", .down = "w2"};
  experts.moe.router.normalise = true;
  return moe_network(c, experts, root);
}

}  // namespace tokenmill
