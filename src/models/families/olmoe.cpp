// OLMoE, and FlexOlmo, which has OLMo 2's norms. Both norm queries and keys over all heads.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

ModelSpec olmoe_model(const ModelConfig& config, DecoderConfig c) {
  c.read_windows(config, false);
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.attention.head_norm_kind = HeadNormKind::kAllHeads;
  MoeConfig experts(config, c, "intermediate_size");
  experts.moe.router.normalise = config["norm_topk_prob"].flag_or(false);
  return experts.model(c);
}

}  // namespace

ModelSpec olmoe(const ModelConfig& config) {
  refuse_if_set(config["sliding_window"]);  // only some of transformers' kernels apply it
  DecoderConfig c(config, {.max_positions = 4096, .epsilon = 1e-5});
  c.attention.clip = static_cast<float>(config["clip_qkv"].positive_or(0));
  return olmoe_model(config, c);
}

ModelSpec flex_olmo(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 4096, .rope = {.theta = 5e5}});
  c.norm_names = {"", "", "post_attention_layernorm", "post_feedforward_layernorm"};
  return olmoe_model(config, c);
}

}  // namespace tokenmill::families
