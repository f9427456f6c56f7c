// Experts behind sliding and full layers that rotate differently: Mellum, Kolibri, Flint and MiMo.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

// The first entry of a list of types for MTP's layers.
bool mtp_layer_is(const Json& list, const std::string& usual, const std::string& other) {
  const std::vector<Json> types = read_layer_list(list, 1);
  const std::string type = types.empty() ? usual : types[0].string();
  if (type != usual && type != other) types[0].refuse(text("give {} or {}", usual, other));
  return type == usual;
}

// The authors' lists of 0 and 1, which transformers' own lists overrule.
std::vector<bool> read_mimo_flags(const ModelConfig& config, const char* key, int layers) {
  std::vector<bool> flags;
  for (const Json& item : read_layer_list(config[key], layers)) {
    flags.push_back(item.integer(0, 1) == 1);
  }
  return flags;
}

void read_mimo_windows(DecoderConfig& c, const ModelConfig& config) {
  const std::vector<bool> slides = read_mimo_flags(config, "hybrid_layer_pattern", c.layers);
  c.read_windows(config, true, [&](int layer) {
    return slides.empty() ? layer != 0 && (layer + 1) % 6 != 0 : slides[layer];
  });
  const Json earlier = config["sliding_window_size"];  // tokens, without the query's own
  if (!earlier.present() || config.overrides("sliding_window")) return;
  for (int& window : c.windows) {
    if (window > 0) window = static_cast<int>(earlier.integer(0, kMaxPositions - 1)) + 1;
  }
}

}  // namespace

ModelSpec mellum(const ModelConfig& config) {
  constexpr int kWindow = 1024;
  DecoderConfig c(config, {.kv_heads = 4,
                           .head_dim = 128,
                           .max_positions = 131072,
                           .rotary = false,
                           .window = kWindow});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.read_windows(config, true, [](int) { return false; });
  c.read_layer_ropes(config, {.theta = 5e5}, {});
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_layer_kinds(config, /*dense_layers=*/0);
  experts.moe.router.normalise = config["norm_topk_prob"].flag_or(true);
  ModelSpec spec = experts.model(c);
  read_mtp(spec, config, "num_nextn_predict_layers", 0, [&] {
    const bool slides =
        mtp_layer_is(config["mtp_layer_types"], "sliding_attention", "full_attention");
    const int window = slides ? config["sliding_window"].integer_or(kWindow, 1, kMaxPositions) : 0;
    const bool sparse = mtp_layer_is(config["mtp_mlp_layer_types"], "sparse", "dense");
    return MtpSpec{
        .token_norm = c.norm.named("mtp.pre_fc_norm_embedding"),
        .state_norm = c.norm.named("mtp.pre_fc_norm_hidden"),
        .projection = "mtp.fc",
        .layer_name = "mtp.layers.0",
        .layer = c.layer(c.attention_within(window), sparse ? OpSpec(experts.moe) : c.mlp),
        .output_norm = c.norm.named("mtp.norm")};
  });
  return spec;
}

// Of two names, the second is transformers' own.
ModelSpec kolibri1(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 4,
                           .head_dim = 128,
                           .max_positions = 262144,
                           .mlp_key = "moe_intermediate_size",
                           .window = 513});
  c.attention.head_norms = c.norm;
  c.read_windows(config, true, [](int layer) { return (layer + 1) % 5 != 0; });
  if (!is_null(config["sliding_window"])) c.rotate_only_in_windows();
  c.norm_names.after_mixer = "post_attn_norm|post_self_attn_layernorm";
  c.norm_names.after_mlp = "post_ffn_norm|post_mlp_layernorm";
  MoeConfig experts(config, c, "moe_intermediate_size");
  MoeSpec& moe = experts.moe;
  moe.name = "";  // the published bias lies outside "mlp"
  moe.experts.names = {.router = "mlp.gate",
                       .experts = "mlp.experts",
                       .stacked_gate_up = "mlp.experts.gate_up_proj",
                       .stacked_down = "mlp.experts.down_proj"};
  experts.read_shared_expert(config, "mlp.shared_experts");
  experts.use_biased_sigmoids("moe.router.expert_bias|mlp.gate.e_score_correction_bias");
  moe.router.bias = RouterBias::kLogitChoice;
  moe.router.normalise = config["norm_topk_prob"].flag_or(false);
  return experts.model(c);
}

ModelSpec flint(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 4, .head_dim = 128, .max_positions = 262144, .window = 513});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.attention.sinks = true;
  c.attention.names.sinks = "softmax_offset|sinks";
  c.read_windows(config, true,
                 [&](int layer) { return layer >= 2 && layer % 4 != 1 && layer != c.layers - 1; });
  c.rotate_only_in_windows();
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_qwen_layers(config);
  if (!config["mlp_only_layers"].present()) experts.set_dense_layers(2);
  experts.read_shared_expert(config, "shared_expert");
  experts.moe.router.sigmoid = true;
  experts.moe.router.normalise = config["norm_topk_prob"].flag_or(true);
  return experts.model(c);
}

ModelSpec mimo_v2_flash(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 4,
                           .head_dim = 192,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .epsilon_key = "rms_norm_eps|layernorm_epsilon",
                           .rotary = false,
                           .window = 129});
  AttentionSpec& full = c.attention;
  full.qkv_bias = config["attention_bias"].flag_or(false);
  const Json value_dim = config["v_head_dim"];
  full.value_dim = checked_head_dim(value_dim.integer_or(128, 1, kMaxWidth), value_dim);
  const Json value_scale = config["attention_value_scale"];
  full.value_scale = static_cast<float>(value_scale.positive_or(is_null(value_scale) ? 1 : 0.707));
  full.names.sinks = "attention_sink_bias|sinks";
  allow_only(config, {{"add_swa_attention_sink_bias", "true"},
                      {"add_full_attention_sink_bias", "false"},
                      {"n_shared_experts", "0"},
                      {"swa_num_attention_heads", std::to_string(full.shape.heads)},
                      {"swa_num_key_value_heads", std::to_string(2 * full.shape.kv_heads)},
                      {"swa_head_dim", std::to_string(full.shape.head_dim)},
                      {"swa_v_head_dim", std::to_string(full.value_dim)}});
  read_mimo_windows(c, config);
  c.read_layer_ropes(config, {.theta = 5e6, .rotated_share = 0.334}, {.rotated_share = 0.334},
                     "swa_rope_theta");

  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_layer_kinds(config, /*dense_layers=*/1);
  if (config["moe_layer_freq"].present() && !config["mlp_layer_types"].present()) {
    experts.has_experts = read_mimo_flags(config, "moe_layer_freq", c.layers);
  }
  experts.read_scale(config, "routed_scaling_factor", 1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  return c.model([&](int layer) {
    AttentionSpec attention = c.attention_of(layer);
    attention.sinks = c.windows[layer] > 0;
    if (attention.sinks) attention.shape.kv_heads *= 2;
    if (attention.shape.heads % attention.shape.kv_heads != 0) {
      config["num_key_value_heads"].refuse("twice as many must divide the attention heads");
    }
    return c.layer(attention, experts.feed_forward(c, layer));
  });
}

}  // namespace tokenmill::families
