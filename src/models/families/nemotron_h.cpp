// Nemotron-H and Nemotron-3. Each layer is one of Mamba-2, attention without positions, an MLP and
// MoE.

#include "models/families/recurrent_config.h"

namespace tokenmill::families {
namespace {

// A letter per layer, as in `hybrid_override_pattern`.
std::string read_nemotron_pattern(const ModelConfig& config) {
  static const std::map<std::string, char> letters{
      {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
      {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
  Json stated = config["layers_block_type"];
  std::string pattern;
  for (const Json& type : stated.items()) {
    const auto found = letters.find(type.string());
    pattern += found == letters.end() ? '?' : found->second;
  }
  if (!stated.present()) pattern = (stated = config["hybrid_override_pattern"]).string();
  if (pattern.empty() || pattern.size() > kMaxLayers ||
      pattern.find_first_not_of("M*-E") != std::string::npos) {
    stated.refuse(text("it must name 1 to {} Mamba, attention, MLP or MoE layers", kMaxLayers));
  }
  const auto layers = static_cast<int>(pattern.size());
  if (config["num_hidden_layers"].integer_or(layers, 1, kMaxLayers) != layers) {
    config["num_hidden_layers"].refuse(
        text("the pattern has {} layers, so make them agree", layers));
  }
  return pattern;
}

RecurrentSpec nemotron_mamba(const ModelConfig& config, float epsilon) {
  const auto either = [&](const char* older, const char* key) {
    return config[config[older].present() ? older : key];
  };
  RecurrentSpec mamba = read_recurrent(
      config,
      {"mixer", config["mamba_num_heads"], either("mamba_n_groups", "n_groups"),
       config["mamba_head_dim"], config["ssm_state_size"], either("mamba_d_conv", "conv_kernel"),
       config["mamba_hidden_act"], either("mamba_dt_limit", "time_step_limit")},
      epsilon, {.heads = 128, .groups = 8, .value_dim = 64, .key_dim = 128});
  mamba.projection_bias = config["use_bias"].flag_or(false);
  mamba.convolution_bias = either("mamba_conv_bias", "use_conv_bias").flag_or(true);
  return mamba;
}

MoeSpec nemotron_experts(const ModelConfig& config, const DecoderConfig& c) {
  if (c.mlp.bias) config["mlp_bias"].refuse("experts cannot have biases, so use another model");
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_biased_router(config, 1, 1);
  MoeSpec& moe = experts.moe;
  moe.router.scale = static_cast<float>(config["routed_scaling_factor"].positive_or(1));
  moe.name = "mixer";
  moe.experts.gated = false;
  moe.experts.names.stacked_gate_up = "experts.up_proj";
  moe.shared = c.mlp;
  moe.shared->name = "shared_experts";
  moe.shared->width = read_gemm_width(config, "moe_shared_expert_intermediate_size");
  if (config["moe_latent_size"].present()) moe.latent = read_gemm_width(config, "moe_latent_size");
  return moe;
}

MtpSpec nemotron_mtp(const ModelConfig& config, const DecoderConfig& c) {
  const char* const advice = "MTP is supported only as attention and then experts";
  const Json pattern = config["mtp_hybrid_override_pattern"];
  if (pattern.string_or("*E") != "*E") pattern.refuse(advice);
  if (const Json list = config["mtp_layers_block_type"]; list.present()) {
    const std::vector<Json> types = list.items();
    const bool attends = !types.empty() && (types[0].string() == "attention" ||
                                            types[0].string() == "full_attention");
    if (!attends || types.size() != 2 || types[1].string() != "moe") list.refuse(advice);
  }
  AttentionSpec attention = c.attention;
  MoeSpec moe = nemotron_experts(config, c);
  attention.name = "0.mixer";
  moe.name = "1.mixer";
  return {.token_norm = c.norm.named("mtp.layers.0.enorm"),
          .state_norm = c.norm.named("mtp.layers.0.hnorm"),
          .projection = "mtp.layers.0.eh_proj",
          .layer_name = "mtp.layers",
          .layer = {{c.norm.named("0.norm"), attention}, {c.norm.named("1.norm"), moe}},
          .output_norm = c.norm.named("mtp.layers.1.final_layernorm")};
}

}  // namespace

ModelSpec nemotron_h(const ModelConfig& config) {
  const std::string pattern = read_nemotron_pattern(config);
  DecoderConfig c(config,
                  {.kv_heads = 8,
                   .head_dim = 128,
                   .max_positions = 4096,
                   .epsilon = 1e-5,
                   .head_dim_key = config["head_dim"].present() ? "head_dim" : "attention_head_dim",
                   .epsilon_key = "layer_norm_epsilon",
                   .activation_key = "mlp_hidden_act",
                   .activation = "relu2",
                   .layers = static_cast<int>(pattern.size()),
                   .rotary = false});
  refuse_if_set(config["attention_bias"]);
  refuse_if_set(config["sliding_window"]);
  c.attention.name = c.mlp.name = "mixer";
  c.mlp.names.gate = "";
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  std::map<char, OpSpec> ops{
      {'M', nemotron_mamba(config, c.norm.epsilon)}, {'*', c.attention}, {'-', c.mlp}};
  if (pattern.find('E') != std::string::npos) ops['E'] = nemotron_experts(config, c);

  ModelSpec spec = c.model([&](int layer) {
    return LayerSpec{{c.norm.named("norm"), ops[pattern[layer]]}};
  });
  spec.root = "backbone|model";  // as published, and as transformers saves it
  spec.vocabulary.embedding = "embeddings";
  spec.vocabulary.norm.name = "norm_f";
  read_mtp(spec, config, "num_nextn_predict_layers", 0, [&] { return nemotron_mtp(config, c); });
  return spec;
}

}  // namespace tokenmill::families
