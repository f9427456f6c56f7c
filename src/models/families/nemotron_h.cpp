// Nemotron-H and Nemotron-3. Each layer is one of Mamba-2, attention without positions, an MLP and
// an MoE layer of experts.

#include "base/error.h"
#include "layers/relu_mlp.h"
#include "models/families/hybrid.h"
#include "models/mtp.h"

namespace tokenmill {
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

RecurrentConfig nemotron_mamba(const ModelConfig& config, const NormConfig& norm) {
  const auto either = [&](const char* older, const char* key) {
    return config[config[older].present() ? older : key];
  };
  RecurrentConfig mamba = read_recurrent(
      config,
      {config["mamba_num_heads"], either("mamba_n_groups", "n_groups"), config["mamba_head_dim"],
       config["ssm_state_size"], either("mamba_d_conv", "conv_kernel"), config["mamba_hidden_act"],
       either("mamba_dt_limit", "time_step_limit")},
      norm, {.heads = 128, .groups = 8, .value_dim = 64, .key_dim = 128});
  mamba.projection_bias = config["use_bias"].flag_or(false);
  mamba.convolution_bias = either("mamba_conv_bias", "use_conv_bias").flag_or(true);
  return mamba;
}

MoeConfig nemotron_experts(const ModelConfig& config, const DecoderConfig& c) {
  if (c.mlp.bias) config["mlp_bias"].refuse("experts cannot have biases, so use another model");
  MoeDecoderConfig experts(config, c, "moe_intermediate_size");
  experts.read_biased_router(config, 1, 1);
  MoeConfig& moe = experts.moe;
  moe.router.scale = static_cast<float>(config["routed_scaling_factor"].positive_or(1));
  moe.squared_relu = true;
  moe.names.stacked_gate_up = "experts.up_proj";
  moe.shared_width = read_gemm_width(config, "moe_shared_expert_intermediate_size");
  if (config["moe_latent_size"].present()) moe.latent = read_gemm_width(config, "moe_latent_size");
  return moe;
}

std::unique_ptr<MtpModule> load_nemotron_mtp(const ModelConfig& config, const DecoderConfig& c,
                                             const Scope& s, const Rotary& rotary) {
  const char* const advice = "MTP is supported only as attention and then experts";
  const Json pattern = config["mtp_hybrid_override_pattern"];
  if (pattern.string_or("*E") != "*E") pattern.refuse(advice);
  if (const Json list = config["mtp_layers_block_type"]; list.present()) {
    const std::vector<Json> types = list.items();
    const bool attends = !types.empty() && (types[0].string() == "attention" ||
                                            types[0].string() == "full_attention");
    if (!attends || types.size() != 2 || types[1].string() != "moe") list.refuse(advice);
  }
  auto block = std::make_unique<HybridBlock>();
  block->add(s / "0.norm", c.norm, Attention(s / "0.mixer", c.attention, rotary, c.layers - 1));
  block->add(s / "1.norm", c.norm, Moe(s / "1.mixer", nemotron_experts(config, c), {}, 0));
  return load_mtp({s / "0.enorm", s / "0.hnorm", s / "0.eh_proj", s / "1.final_layernorm"}, c.norm,
                  std::move(block));
}

}  // namespace

Network build_nemotron_h(const ModelConfig& config, const Scope& root) {
  const std::string pattern = read_nemotron_pattern(config);
  DecoderConfig c(config,
                  {.kv_heads = 8,
                   .head_dim = 128,
                   .max_positions = 4096,
                   .epsilon = 1e-5,
                   .head_dim_key = config["head_dim"].present() ? "head_dim" : "attention_head_dim",
                   .epsilon_key = "layer_norm_epsilon",
                   .layers = static_cast<int>(pattern.size()),
                   .rotary = false});
  if (config["mlp_hidden_act"].string_or("relu2") != "relu2") {
    config["mlp_hidden_act"].refuse("this family has only relu2");
  }
  if (config["attention_bias"].flag_or(false))
    config["attention_bias"].refuse("this family has none");
  if (config["sliding_window"].present()) config["sliding_window"].refuse("this family has none");
  c.attention.input_norms = {"norm"};
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  const RecurrentConfig mamba = nemotron_mamba(config, c.norm);
  const auto moe_layers = static_cast<int>(std::ranges::count(pattern, 'E'));
  const MoeConfig moe = moe_layers > 0 ? nemotron_experts(config, c) : MoeConfig{};

  // transformers renames the published prefix.
  const bool renamed = root.context().weights.find("model.norm_f.weight") != nullptr;
  const Scope s = root / (renamed ? "model" : "backbone");
  const Rotary rotary(s, c.rope);
  const RecurrentPosition position(s);
  Network network{.vocabulary = {{s / "embeddings", s / "norm_f", root / "lm_head"}, c.vocabulary},
                  .max_positions = c.rope.max_positions,
                  .routes = declare_route_log(s, moe_layers, moe)};
  for (int layer = 0, log_layer = 0; layer < c.layers; ++layer) {
    const StagePart part(s, layer, c.layers);
    const Scope block = s / "layers" / layer;
    const Scope mixer = block / "mixer";
    HybridBlock::Layer chosen;
    if (pattern[layer] == 'M') chosen = Recurrent(mixer, mamba, position);
    if (pattern[layer] == '*') chosen = Attention(mixer, c.attention, rotary, layer);
    if (pattern[layer] == '-') chosen = ReluMlp(mixer, c.mlp);
    if (pattern[layer] == 'E') chosen = Moe(mixer, moe, network.routes, log_layer++);
    HybridBlock::append_to(network).add(block / "norm", c.norm, std::move(chosen));
  }
  if (root.context().wants_mtp && states_mtp(config, "num_nextn_predict_layers", 0)) {
    const StagePart part(s, s.context().placement.is_last());
    network.mtp = load_nemotron_mtp(config, c, root / "mtp.layers", rotary);
  }
  return network;
}

}  // namespace tokenmill
