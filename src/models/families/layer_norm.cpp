// The families that have RoPE, as Llama does, with LayerNorm.

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

void read_head_layer_norms(DecoderConfig& c, const ModelConfig& config, bool by_default) {
  if (!config["qk_layernorm"].flag_or(by_default)) return;
  c.attention.head_norms = c.norm;
  c.attention.names.query_norm = "q_layernorm";
  c.attention.names.key_norm = "k_layernorm";
}

}  // namespace

ModelSpec stablelm(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 32,
                           .max_positions = 4096,
                           .epsilon = 1e-5,
                           .rope = {.rotated_share = 0.25},
                           .epsilon_key = "layer_norm_eps"});
  c.norm.layer_norm = true;
  read_head_layer_norms(c, config, /*by_default=*/false);  // which have no bias
  if (c.attention.head_norms) c.attention.head_norm_kind = HeadNormKind::kListed;
  c.norm.bias = true;
  c.attention.qkv_bias = config["use_qkv_bias"].flag_or(false);
  c.parallel = config["use_parallel_residual"].flag_or(false);
  if (c.parallel) c.norm_names.before_mlp = "";
  return c.model();
}

ModelSpec jais2(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 8192,
                           .epsilon = 1e-5,
                           .epsilon_key = "layer_norm_eps",
                           .activation = "relu2"});
  c.use_layer_norm();
  c.read_biases(config, /*by_default=*/true);
  c.mlp.names.gate = "";
  return c.model();
}

ModelSpec nemotron(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 4096,
                           .epsilon = 1e-5,
                           .rope = {.rotated_share = 0.5},
                           .epsilon_key = "norm_eps",
                           .activation = "relu2"});
  c.use_layer_norm();
  c.norm.one_plus = true;
  c.read_biases(config);
  c.mlp.names.gate = "";
  return c.model();
}

ModelSpec starcoder2(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 2,
                           .max_positions = 4096,
                           .epsilon = 1e-5,
                           .tied = true,
                           .epsilon_key = "norm_epsilon",
                           .activation = "gelu_pytorch_tanh",
                           .window = 0});
  c.use_layer_norm();
  c.read_windows(config, true);
  c.set_biases(config["use_bias"].flag_or(true));
  c.mlp.names = {.gate = "", .up = "c_fc", .down = "c_proj"};
  return c.model();
}

ModelSpec olmo(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048, .epsilon = 1e-5, .epsilon_key = ""});
  c.norm.layer_norm = c.norm.weightless = true;
  c.read_attention_bias(config);
  c.attention.clip = static_cast<float>(config["clip_qkv"].positive_or(0));
  return c.model();
}

ModelSpec persimmon(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 16384,
                           .epsilon = 1e-5,
                           .rope = {.rotated_share = 0.5},
                           .head_dim_key = "",
                           .epsilon_key = "layer_norm_eps",
                           .activation = "relu2",
                           .kv_heads_key = ""});
  c.use_layer_norm();
  c.set_biases(true);
  c.attention.names = {"query_key_value", "query_key_value", "query_key_value", "dense"};
  c.attention.qkv_groups = c.attention.shape.heads;
  read_head_layer_norms(c, config, /*by_default=*/true);
  c.mlp.names = {.gate = "", .up = "dense_h_to_4h", .down = "dense_4h_to_h"};
  ModelSpec spec = c.model();
  spec.vocabulary.norm.name = "final_layernorm";
  return spec;
}

ModelSpec phi(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048,
                           .epsilon = 1e-5,
                           .rope = {.rotated_share = 0.5},
                           .epsilon_key = "layer_norm_eps",
                           .activation = "gelu_new"});
  c.use_layer_norm();
  c.set_biases(true);
  c.parallel = true;
  c.norm_names.before_mlp = "";
  c.attention.names.output = "dense";
  read_head_layer_norms(c, config, /*by_default=*/false);
  c.mlp.names = {.gate = "", .up = "fc1", .down = "fc2"};
  ModelSpec spec = c.model();
  spec.vocabulary.norm.name = "final_layernorm";
  spec.vocabulary.head_bias = true;
  return spec;
}

}  // namespace tokenmill::families
