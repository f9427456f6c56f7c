// Mistral with experts in every layer.

#include "models/families/moe_config.h"

namespace tokenmill::families {

ModelSpec mixtral(const ModelConfig& config) {
  DecoderConfig c(
      config, {.kv_heads = 8, .max_positions = 131072, .epsilon = 1e-5, .rope = {.theta = 1e6}});
  c.read_windows(config, config["sliding_window"].present());
  MoeConfig experts(config, c, "intermediate_size");
  experts.moe.name = "block_sparse_moe|mlp";  // as published, and as transformers 5 saves it
  experts.moe.experts.names = {.gate = "w1", .up = "w3", .down = "w2"};
  experts.moe.router.normalise = true;
  return experts.model(c);
}

}  // namespace tokenmill::families
