// Granite 4. A layer has Mamba-2 or attention, and then a shared MLP with or without experts.

#include "models/families/hybrid.h"

namespace tokenmill {
namespace {

RecurrentConfig granite_mamba(const ModelConfig& config, const NormConfig& norm) {
  const int heads = config["mamba_n_heads"].integer_or(128, 1, kMaxWidth);
  const int width = config["mamba_expand"].integer_or(2, 1, 64) * norm.size;
  RecurrentConfig mamba = read_recurrent(
      config,
      {config["mamba_n_heads"], config["mamba_n_groups"], config["mamba_d_head"],
       config["mamba_d_state"], config["mamba_d_conv"], config["hidden_act"],
       config["time_step_limit"]},
      norm, {.heads = heads, .groups = 1, .value_dim = width / heads, .key_dim = 256});
  mamba.projection_bias = config["mamba_proj_bias"].flag_or(false);
  mamba.convolution_bias = config["mamba_conv_bias"].flag_or(true);
  return mamba;
}

MoeConfig granite_experts(const ModelConfig& config, const DecoderConfig& c, const Scope& root) {
  MoeConfig moe = MoeDecoderConfig(config, c, "intermediate_size").moe;
  moe.router.normalise = true;
  moe.names = {.router = "block_sparse_moe.router.layer",
               .experts = "block_sparse_moe.experts",
               .stacked_gate_up = "block_sparse_moe.input_linear.weight",
               .stacked_down = "block_sparse_moe.output_linear.weight"};
  // transformers 5 renames the published tensors.
  if (root.context().weights.find("model.layers.0.block_sparse_moe.router.weight") != nullptr) {
    moe.names.router = "block_sparse_moe.router";
    moe.names.stacked_gate_up = "block_sparse_moe.experts.gate_up_proj";
    moe.names.stacked_down = "block_sparse_moe.experts.down_proj";
  }
  moe.stacked = moe.shared_fused = true;
  moe.shared_width = c.mlp.intermediate;
  moe.shared_name = "shared_mlp";
  return moe;
}

}  // namespace

Network build_granite_hybrid(const ModelConfig& config, const Scope& root) {
  DecoderConfig c(config, {.max_positions = 2048,
                           .mlp_key = "shared_intermediate_size",
                           .rotary = config["position_embedding_type"].string_or("") == "rope"});
  const auto multiplier = [&](const char* key) {
    return static_cast<float>(config[key].positive_or(1));
  };
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  c.attention.softmax_scale = multiplier("attention_multiplier");
  c.mlp.fused = true;
  const RecurrentConfig mamba = granite_mamba(config, c.norm);
  // The stream is kept divided by the factor of what layers add to it. Only norms read it, and they
  // give the same result with their epsilon divided by that factor's square.
  const float residual = multiplier("residual_multiplier");
  c.vocabulary.norm.epsilon = c.norm.epsilon /= residual * residual;
  c.vocabulary.embedding_scale = multiplier("embedding_multiplier") / residual;
  c.vocabulary.logit_scale = 1 / multiplier("logits_scaling");
  const std::vector<bool> recurrent = read_recurrent_layers(config, c.layers, 0);
  const bool sparse = config["num_local_experts"].integer_or(1, 0, kMaxExperts) > 0;
  const MoeConfig moe = sparse ? granite_experts(config, c, root) : MoeConfig{};

  const Scope s = root / "model";
  const Rotary rotary(s, c.rope);
  // A model with attention alone needs no snapshots.
  std::optional<RecurrentPosition> position;
  Network network{.vocabulary = {{s / "embed_tokens", s / "norm", root / "lm_head"}, c.vocabulary},
                  .max_positions = c.rope.max_positions,
                  .routes = declare_route_log(s, sparse ? c.layers : 0, moe)};
  for (int layer = 0; layer < c.layers; ++layer) {
    const Scope own = s / "layers" / layer;
    if (recurrent[layer] && !position) position.emplace(s);
    const StagePart part(s, layer, c.layers);
    using Layer = HybridBlock::Layer;
    HybridBlock& block = HybridBlock::append_to(network);
    block.add(own / "input_layernorm", c.norm,
              recurrent[layer] ? Layer(Recurrent(own / "mamba", mamba, *position))
                               : Attention(own / "self_attn", c.attention, rotary, layer));
    block.add(
        own / "post_attention_layernorm", c.norm,
        sparse ? Layer(Moe(own, moe, network.routes, layer)) : GatedMlp(own / "shared_mlp", c.mlp));
  }
  return network;
}

}  // namespace tokenmill
