// Qwen3-Next and the text model of Qwen3.5: GDN layers, with gated attention among them.

#include "models/families/recurrent_config.h"

namespace tokenmill::families {
namespace {

DecoderConfig qwen_hybrid_config(const ModelConfig& config, int kv_heads, const char* mlp_key) {
  DecoderConfig c(config,
                  {.kv_heads = kv_heads,
                   .head_dim = 256,
                   .max_positions = 32768,
                   .rope = {.rotated_share = 0.25, .sections = RopeSections{{11, 11, 10}, true}},
                   .mlp_key = mlp_key});
  if (!config["attn_output_gate"].flag_or(true)) {
    config["attn_output_gate"].refuse("this family's attention is gated, so use another model");
  }
  c.read_attention_bias(config);
  c.norm.one_plus = true;
  c.attention.gate.emplace();
  c.attention.head_norms = c.norm;
  return c;
}

// `experts` is null for a dense model.
ModelSpec qwen_hybrid_model(const ModelConfig& config, const DecoderConfig& c,
                            const MoeConfig* experts, bool interleaved) {
  RecurrentSpec gdn = read_recurrent(
      config,
      {"linear_attn", config["linear_num_value_heads"], config["linear_num_key_heads"],
       config["linear_value_head_dim"], config["linear_key_head_dim"],
       config["linear_conv_kernel_dim"], config["hidden_act"], config["time_step_limit"]},
      c.norm.epsilon, {.heads = 32, .groups = 16, .value_dim = 128, .key_dim = 128, .delta = true});
  gdn.interleaved = interleaved;
  const std::vector<bool> recurrent = read_recurrent_layers(
      config, c.layers, config["full_attention_interval"].integer_or(4, 1, kMaxPositions));

  ModelSpec spec = c.model([&](int layer) {
    return c.layer(recurrent[layer] ? OpSpec(gdn) : c.attention,
                   experts != nullptr ? experts->feed_forward(c, layer) : c.mlp);
  });
  spec.root = "model|model.language_model";  // beside a vision tower
  read_mtp(spec, config, "mtp_num_hidden_layers", 1, [&] {
    refuse_if_set(config["mtp_use_dedicated_embeddings"],
                  "MTP is supported only with the model's embeddings, so use another draft method");
    return MtpSpec{.token_norm = c.norm.named("mtp.pre_fc_norm_embedding"),
                   .state_norm = c.norm.named("mtp.pre_fc_norm_hidden"),
                   .projection = "mtp.fc",
                   .layer_name = "mtp.layers.0",
                   .layer = c.layer(c.attention, experts != nullptr ? OpSpec(experts->moe) : c.mlp),
                   .output_norm = c.norm.named("mtp.norm")};
  });
  return spec;
}

}  // namespace

ModelSpec qwen3_next(const ModelConfig& config) {
  const DecoderConfig c = qwen_hybrid_config(config, 2, "intermediate_size");
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_qwen_layers(config);
  experts.read_gated_shared_expert(config);
  experts.moe.router.normalise = config["norm_topk_prob"].flag_or(true);
  return qwen_hybrid_model(config, c, &experts, /*interleaved=*/true);
}

ModelSpec qwen3_5(const ModelConfig& config) {
  const DecoderConfig c = qwen_hybrid_config(config, 4, "intermediate_size");
  return qwen_hybrid_model(config, c, nullptr, /*interleaved=*/false);
}

ModelSpec qwen3_5_moe(const ModelConfig& config) {
  const DecoderConfig c = qwen_hybrid_config(config, 2, "shared_expert_intermediate_size");
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_gated_shared_expert(config);
  experts.moe.router.normalise = true;
  return qwen_hybrid_model(config, c, &experts, /*interleaved=*/false);
}

}  // namespace tokenmill::families
