// Tencent's models with experts: Hunyuan-A13B and Hy3.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

// Hunyuan's configs may give a value for each layer.
Json same_in_all_layers(const Json& value) {
  if (!value.is_array()) return value;
  const std::vector<Json> items = value.items();
  if (items.empty()) value.refuse("give a number");
  for (const Json& item : items) {
    if (item.dump() != items[0].dump()) item.refuse("it must be the same in all layers");
  }
  return items[0];
}

}  // namespace

ModelSpec hunyuan_v1_moe(const ModelConfig& config) {
  allow_only(config, {{"use_cla", "false"},
                      {"use_mla", "false"},
                      {"use_qk_norm", "true"},
                      {"use_mixed_mlp_moe", "true"},
                      {"norm_topk_prob", "true"},
                      {"moe_layer_num_skipped", "0"},
                      {"moe_drop_tokens", "false"},
                      {"group_limited_greedy", "false"},
                      {"mlp_bias", "false"}});
  DecoderConfig c(
      config,
      {.max_positions = 2048, .epsilon = 1e-5, .head_dim_key = "head_dim|attention_head_dim"});
  c.read_windows(config, false);
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.attention.norms_follow_rope = true;
  c.attention.names.query_norm = "query_layernorm";
  c.attention.names.key_norm = "key_layernorm";
  const auto per_layer = [&](const char* spellings) {
    return same_in_all_layers(config[spelling_of(config, spellings)]);
  };
  MoeConfig experts(c, {.width = config["intermediate_size"],
                        .count = per_layer("num_local_experts|num_experts"),
                        .choices = per_layer("num_experts_per_tok|moe_topk")});
  experts.moe.router.normalise = true;
  experts.moe.experts.names.router = "gate.wg";
  experts.moe.shared = {"shared_mlp", c.mlp.width, c.mlp.activation};
  return experts.model(c);
}

ModelSpec hy_v3(const ModelConfig& config) {
  allow_only(config, {{"qk_norm", "true"},
                      {"route_norm", "true"},
                      {"moe_router_use_sigmoid", "true"},
                      {"moe_router_enable_expert_bias", "true"}});
  DecoderConfig c(config, {.kv_heads = 8,
                           .head_dim = 128,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .rope = {.theta = 11158840}});
  c.read_windows(config, false);
  c.read_biases(config);
  c.attention.head_norms = c.norm;
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_layer_kinds(config, /*dense_layers=*/1);
  experts.read_shared_experts(config, "num_shared_experts", 1, "shared_mlp|shared_experts");
  if (experts.moe.shared) experts.moe.shared->bias = c.mlp.bias;
  experts.read_scale(config, "router_scaling_factor", 2.826);
  experts.use_biased_sigmoids("expert_bias|e_score_correction_bias");
  experts.moe.experts.names.router = "router.gate|gate";
  ModelSpec spec = experts.model(c);
  experts.read_deepseek_mtp(spec, config, c, /*by_default=*/0);
  if (spec.mtp) spec.mtp->output_norm.name = spec.mtp->layer_name + ".final_layernorm";
  return spec;
}

}  // namespace tokenmill::families
