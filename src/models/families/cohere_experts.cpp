// Cohere's models with experts: one norm for attention and the experts side by side.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

// Whether the value is the second of the two that it may be.
bool is_second(const Json& value, const char* first, const char* second) {
  const std::string stated = value.string_or(first);
  if (stated != first && stated != second) value.refuse(text("give {} or {}", first, second));
  return stated == second;
}

MoeConfig cohere_experts(const ModelConfig& config, const DecoderConfig& c) {
  MoeConfig experts(config, c, "intermediate_size");
  MoeSpec& moe = experts.moe;
  experts.read_layer_kinds(config, /*dense_layers=*/0);
  moe.router.sigmoid = is_second(config["expert_selection_fn"], "softmax", "sigmoid");
  moe.router.normalise = config["norm_topk_prob"].flag_or(true) || !moe.router.sigmoid;
  experts.read_shared_experts(config, "num_shared_experts", 0);
  if (!is_second(config["shared_expert_combination_strategy"], "average", "sum") && moe.shared) {
    moe.router.scale = moe.shared_scale = 0.5F;
  }
  return experts;
}

}  // namespace

ModelSpec cohere2_moe(const ModelConfig& config) {
  allow_only(
      config,
      {{"use_qk_norm", "false"}, {"use_parallel_block", "true"}, {"use_gated_activation", "true"}});
  const bool rms = config["rms_norm_eps"].present();
  DecoderConfig c(config, {.head_dim = 128,
                           .max_positions = 8192,
                           .epsilon = 1e-5,
                           .tied = true,
                           .rope = {.interleaved = true},
                           .epsilon_key = rms ? "rms_norm_eps" : "layer_norm_eps",
                           .usual = {8192, 22528, 40, 64, 256000}});
  c.norm.layer_norm = !rms;
  c.norm_names.before_mlp = "";
  c.parallel = true;
  c.read_attention_bias(config);
  const MoeConfig experts = cohere_experts(config, c);
  if (const char* key = "prefix_dense_intermediate_size"; config[key].present()) {
    c.mlp.width = read_gemm_width(config, key);
  }

  // The leading dense layers have a pattern of windows of their own.
  const int dense = config["first_k_dense_replace"].integer_or(0, 0, kMaxPositions);
  const int early = config["prefix_dense_sliding_window_pattern"].integer_or(1, 1, kMaxPositions);
  const int late = read_layer_rule(config, "sliding_window_pattern", 4, 1, "layer_types");
  c.read_windows(config, true, [&](int layer) {
    return (layer < dense ? (layer + 1) % early : (layer - dense + 1) % late) != 0;
  });
  ModelSpec spec = c.model([&](int layer) {
    AttentionSpec attention = c.attention_of(layer);
    if (c.windows[layer] == 0 && (experts.has_experts[layer] || early != 1)) attention.rope = {};
    return c.layer(attention, experts.feed_forward(c, layer));
  });
  spec.vocabulary.logit_scale = static_cast<float>(config["logit_scale"].positive_or(0.0625));
  return spec;
}

}  // namespace tokenmill::families
