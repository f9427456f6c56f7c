// Qwen2-MoE, which has a gated shared expert, and Qwen3-MoE, which has none.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

MoeConfig qwen_experts(const ModelConfig& config, const DecoderConfig& c) {
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.moe.router.normalise = config["norm_topk_prob"].flag_or(false);
  experts.read_qwen_layers(config);
  return experts;
}

}  // namespace

ModelSpec qwen2_moe(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 16, .max_positions = 32768});
  c.attention.qkv_bias = config["qkv_bias"].flag_or(true);
  // Unlike in Qwen2, the even layers below this number slide.
  const int end = config["max_window_layers"].integer_or(28, 0, kMaxPositions);
  c.read_windows(config, config["use_sliding_window"].flag_or(false),
                 [&](int layer) { return layer % 2 == 0 && layer < end; });
  MoeConfig experts = qwen_experts(config, c);
  experts.read_gated_shared_expert(config);
  return experts.model(c);
}

ModelSpec qwen3_moe(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 4, .max_positions = 32768});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.read_windows(config, config["use_sliding_window"].flag_or(false));
  return qwen_experts(config, c).model(c);
}

}  // namespace tokenmill::families
