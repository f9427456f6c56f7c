// Sigmoid routers behind attention with an output gate: Trinity, Laguna and MiniCPM5.

#include "models/families/moe_config.h"

#include <cmath>

namespace tokenmill::families {
namespace {

MoeConfig laguna_experts(const ModelConfig& config, const DecoderConfig& c) {
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_layer_kinds(config, /*dense_layers=*/1);
  experts.read_shared_expert(config, "shared_expert|shared_experts");
  experts.read_scale(config, "moe_routed_scaling_factor", 1);
  experts.use_biased_sigmoids("experts.e_score_correction_bias|gate.e_score_correction_bias");
  if (const Json cap = config["moe_router_logit_softcapping"]; cap.present() && cap.number() != 0) {
    experts.moe.router_softcap = static_cast<float>(cap.positive());
  }
  return experts;
}

}  // namespace

ModelSpec afmoe(const ModelConfig& config) {
  allow_only(config, {{"score_func", R"("sigmoid")"}, {"route_norm", "true"}, {"n_group", "1"}});
  DecoderConfig c(config,
                  {.head_dim = 128, .max_positions = 16384, .epsilon = 1e-5, .window = 1024});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.attention.gate = {.name = "gate_proj"};
  c.read_periodic_windows(config, "global_attn_every_n_layers", 4);
  c.rotate_only_in_windows();
  c.norm_names = {"input_layernorm", "pre_mlp_layernorm", "post_attention_layernorm",
                  "post_mlp_layernorm"};
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.set_dense_layers(config["num_dense_layers"].integer_or(1, 0, kMaxPositions));
  experts.read_shared_experts(config, "num_shared_experts", 2);
  experts.read_scale(config, "route_scale", 1);
  experts.use_biased_sigmoids("expert_bias");
  experts.moe.experts.names.router = "router.gate";
  ModelSpec spec = experts.model(c);
  if (config["mup_enabled"].flag_or(false)) {
    spec.vocabulary.embedding_scale = std::sqrt(static_cast<float>(c.hidden));
  }
  return spec;
}

ModelSpec laguna(const ModelConfig& config) {
  allow_only(config, {{"moe_apply_router_weight_on_input", "false"},
                      {"norm_topk_prob", "true"},
                      {"swa_attention_sink_enabled", "false"},
                      {"use_bidirectional_attention", "false"}});
  DecoderConfig c(
      config,
      {.kv_heads = 8, .head_dim = 128, .max_positions = 131072, .rotary = false, .window = 512});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  const Json gating = config["gating"];
  c.attention.gate = {
      .name = "g_proj",
      .per_head = gating.is_string() ? gating.string() == "per-head" : gating.flag_or(true),
      .softplus = true};
  c.read_windows(config, true, [](int) { return false; });
  const double share = config["rope_scaling"].present() ? 1 : 0.5;
  c.read_layer_ropes(config, {.theta = 5e5, .rotated_share = share, .partial = true},
                     {.partial = true});

  const MoeConfig experts = laguna_experts(config, c);
  const std::vector<Json> heads =
      read_layer_list(config["num_attention_heads_per_layer"], c.layers);
  return c.model([&](int layer) {
    AttentionSpec attention = c.attention_of(layer);
    AttentionShape& shape = attention.shape;
    if (!heads.empty()) shape.heads = static_cast<int>(heads[layer].integer(1, kMaxHeads));
    if (shape.heads % shape.kv_heads != 0) {
      heads[layer].refuse(text("it must be a multiple of the {} KV heads", shape.kv_heads));
    }
    return c.layer(attention, experts.feed_forward(c, layer));
  });
}

ModelSpec minicpm5_moe(const ModelConfig& config) {
  allow_only(config, {{"use_gated_attention", "true"}});
  DecoderConfig c(
      config, {.kv_heads = 2, .head_dim = 128, .max_positions = 524288, .rope = {.theta = 5e6}});
  c.read_windows(config, false);
  c.read_attention_bias(config);
  c.attention.gate.emplace();
  c.attention.names.queries = "q_proj|q_gate_proj";
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/1, /*shared=*/1, /*scale=*/3.66);
  experts.read_layer_kinds(config, /*dense_layers=*/1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  return experts.model(c);
}

}  // namespace tokenmill::families
