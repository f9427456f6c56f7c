// GLM-4.5: DeepSeek-V3's experts, and GQA that rotates part of each head.

#include "models/families/moe_config.h"

namespace tokenmill::families {

ModelSpec glm4_moe(const ModelConfig& config) {
  DecoderConfig c(
      config,
      {.kv_heads = 8, .max_positions = 131072, .epsilon = 1e-5, .rope = {.rotated_share = 0.5}});
  c.read_windows(config, false);
  c.attention.qkv_bias = config["attention_bias"].flag_or(false);
  if (config["use_qk_norm"].flag_or(false)) c.attention.head_norms = c.norm;
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/1, /*shared=*/1, /*scale=*/1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  ModelSpec spec = experts.model(c);
  experts.read_deepseek_mtp(spec, config, c);
  return spec;
}

}  // namespace tokenmill::families
