// Qwen2-MoE, which has a gated shared expert, and Qwen3-MoE, which has none.

#include "models/families/moe_decoder.h"

namespace tokenmill {
namespace {

MoeDecoderConfig qwen_experts(const ModelConfig& config, const DecoderConfig& c) {
  MoeDecoderConfig experts(config, c, "moe_intermediate_size");
  experts.moe.router.normalise = config["norm_topk_prob"].flag_or(false);
  experts.read_qwen_layers(config);
  return experts;
}

}  // namespace

Network build_qwen2_moe(const ModelConfig& config, const Scope& root) {
  DecoderConfig c(config, {.kv_heads = 16, .max_positions = 32768});
  c.attention.qkv_bias = config["qkv_bias"].flag_or(true);
  c.read_windows(config, config["use_sliding_window"].flag_or(false));
  if (!config["layer_types"].present()) {
    // Unlike in Qwen2, the even layers below this number slide.
    const int end = config["max_window_layers"].integer_or(28, 0, kMaxPositions);
    for (int layer = 0; layer < c.layers; ++layer) {
      if (layer % 2 == 1 || layer >= end) c.windows[layer] = 0;
    }
  }
  MoeDecoderConfig experts = qwen_experts(config, c);
  experts.read_gated_shared_expert(config);
  return moe_network(c, experts, root);
}

Network build_qwen3_moe(const ModelConfig& config, const Scope& root) {
  DecoderConfig c(config, {.kv_heads = 4, .max_positions = 32768});
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  c.attention.head_norms = true;
  c.read_windows(config, config["use_sliding_window"].flag_or(false));
  return moe_network(c, qwen_experts(config, c), root);
}

}  // namespace tokenmill
