// DeepSeek-V3's experts behind GQA: dots.llm1, Solar Open, Sarvam, Param 2 and K-EXAONE.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

// GLM-4.5's layers under the names of Ling. Each second name is transformers' own.
ModelSpec ling_like_model(const ModelConfig& config, const DecoderDefaults& defaults, int shared) {
  allow_only(config, {{"score_function", R"("sigmoid")"},
                      {"moe_router_enable_expert_bias", "true"},
                      {"use_bias", "false"}});
  DecoderConfig c(config, defaults);
  c.read_windows(config, false);
  c.attention.qkv_bias = config[spelling_of(config, "use_qkv_bias|attention_bias")].flag_or(false);
  if (config["use_qk_norm"].flag_or(true)) c.attention.head_norms = c.norm;
  c.attention.name = "attention|self_attn";
  c.attention.names = {"query_key_value|q_proj", "query_key_value|k_proj", "query_key_value|v_proj",
                       "dense|o_proj",           "query_layernorm|q_norm", "key_layernorm|k_norm"};
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/1, /*shared=*/0, /*scale=*/2.5);
  experts.read_shared_experts(config, "num_shared_experts|n_shared_experts", shared);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  experts.moe.experts.names.router_bias = "gate.expert_bias|gate.e_score_correction_bias";
  ModelSpec spec = experts.model(c);
  spec.vocabulary.embedding = "word_embeddings|embed_tokens";
  experts.read_deepseek_mtp(spec, config, c, /*by_default=*/0);
  return spec;
}

// Its later versions have lists that transformers does not read.
void refuse_exaone_lists(const ModelConfig& config, const DecoderConfig& c) {
  for (const Json& limit : config["swiglu_limits"].items()) {
    if (limit.bound() != 0) limit.refuse("this family is supported only without limits");
  }
  const std::vector<Json> windows = config["sliding_windows"].items();
  for (int layer = 0; layer < std::min<int>(c.layers, std::ssize(windows)); ++layer) {
    if (windows[layer].integer_or(0, 0, kMaxPositions) != c.windows[layer]) {
      windows[layer].refuse("it must agree with layer_types and sliding_window");
    }
  }
}

}  // namespace

ModelSpec dots1(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 32, .max_positions = 2048});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  const int first = read_layer_rule(config, "max_window_layers", 62, 0, "layer_types");
  c.read_windows(config, true, [&](int layer) { return layer >= first; });
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/0, /*shared=*/0, /*scale=*/1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  experts.moe.router.normalise = config["norm_topk_prob"].flag_or(false);
  return experts.model(c);
}

ModelSpec solar_open(const ModelConfig& config) {
  allow_only(config, {{"first_k_dense_replace", "0"}, {"use_qk_norm", "false"}});
  DecoderConfig c(config, {.kv_heads = 8,
                           .head_dim = 128,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .rope = {.theta = 1e6},
                           .mlp_key = "moe_intermediate_size"});
  c.read_windows(config, false);
  c.attention.qkv_bias = config["attention_bias"].flag_or(false);
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/0, /*shared=*/1, /*scale=*/1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  return experts.model(c);
}

ModelSpec sarvam_moe(const ModelConfig& config) {
  return ling_like_model(config,
                         {.kv_heads = 4,
                          .head_dim = 64,
                          .max_positions = 131072,
                          .rope = {.theta = 8e6, .partial = true}},
                         /*shared=*/1);
}

ModelSpec param2moe(const ModelConfig& config) {
  return ling_like_model(config,
                         {.kv_heads = 8,
                          .head_dim = 64,
                          .max_positions = 32768,
                          .tied = true,
                          .rope = {.theta = 5e5, .partial = true}},
                         /*shared=*/2);
}

ModelSpec exaone_moe(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 32, .max_positions = 2048, .epsilon = 1e-5});
  c.attention.head_norms = c.norm;
  c.read_periodic_windows(config, "sliding_window_pattern", 4);
  refuse_exaone_lists(config, c);
  if (!is_null(config["sliding_window"])) c.rotate_only_in_windows();
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_layer_kinds(config, /*dense_layers=*/1);
  experts.read_shared_experts(config, "num_shared_experts", 1);
  experts.read_scale(config, "routed_scaling_factor", 2.5);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  experts.moe.experts.names.router_bias = "e_score_correction_bias|gate.e_score_correction_bias";
  return experts.model(c);
}

}  // namespace tokenmill::families
