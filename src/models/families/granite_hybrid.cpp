// Granite 4. A layer has Mamba-2 or attention, and then a shared MLP with or without experts.

#include "models/families/granite_config.h"
#include "models/families/recurrent_config.h"

namespace tokenmill::families {
namespace {

RecurrentSpec granite_mamba(const ModelConfig& config, const DecoderConfig& c) {
  const int heads = config["mamba_n_heads"].integer_or(128, 1, kMaxWidth);
  const int width = config["mamba_expand"].integer_or(2, 1, 64) * c.hidden;
  RecurrentSpec mamba = read_recurrent(
      config,
      {"mamba", config["mamba_n_heads"], config["mamba_n_groups"], config["mamba_d_head"],
       config["mamba_d_state"], config["mamba_d_conv"], config["hidden_act"],
       config["time_step_limit"]},
      c.norm.epsilon, {.heads = heads, .groups = 1, .value_dim = width / heads, .key_dim = 256});
  mamba.projection_bias = config["mamba_proj_bias"].flag_or(false);
  mamba.convolution_bias = config["mamba_conv_bias"].flag_or(true);
  return mamba;
}

}  // namespace

ModelSpec granite_hybrid(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048,
                           .mlp_key = "shared_intermediate_size",
                           .rotary = config["position_embedding_type"].string_or("") == "rope"});
  read_granite_attention(c, config);
  c.mlp.name = "shared_mlp";
  c.mlp.names = {"input_linear", "input_linear", "output_linear"};
  const RecurrentSpec mamba = granite_mamba(config, c);
  const std::vector<bool> recurrent = read_recurrent_layers(config, c.layers, 0);
  const bool has_experts = config["num_local_experts"].integer_or(1, 0, kMaxExperts) > 0;
  const OpSpec feed_forward = has_experts ? OpSpec(read_granite_experts(config, c)) : c.mlp;
  ModelSpec spec = c.model([&](int layer) {
    return c.layer(recurrent[layer] ? OpSpec(mamba) : c.attention, feed_forward);
  });
  return with_granite_multipliers(std::move(spec), config);
}

}  // namespace tokenmill::families
