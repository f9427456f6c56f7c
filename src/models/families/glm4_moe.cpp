// GLM-4.5: DeepSeek-V3's experts, and grouped-query attention that rotates part of each head.

#include "models/families/moe_decoder.h"

namespace tokenmill {

Network build_glm4_moe(const ModelConfig& config, const Scope& root) {
  DecoderConfig c(
      config,
      {.kv_heads = 8, .max_positions = 131072, .epsilon = 1e-5, .rope = {.rotated_share = 0.5}});
  c.read_windows(config, false);
  c.attention.qkv_bias = config["attention_bias"].flag_or(false);
  c.attention.head_norms = config["use_qk_norm"].flag_or(false);
  MoeDecoderConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/1, /*shared=*/1, /*scale=*/1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  experts.read_mtp(config);
  return moe_network(c, experts, root);
}

}  // namespace tokenmill
