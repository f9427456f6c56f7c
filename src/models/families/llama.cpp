// Llama, and the families that differ from it only in biases, norms and windows.

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

DecoderConfig qwen_config(const ModelConfig& config, int head_dim) {
  DecoderConfig c(config, {.kv_heads = 32, .head_dim = head_dim, .max_positions = 32768});
  const int first = config["max_window_layers"].integer_or(28, 0, kMaxPositions);
  c.read_windows(config, config["use_sliding_window"].flag_or(false),
                 [&](int layer) { return layer >= first; });
  return c;
}

}  // namespace

ModelSpec llama(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048});
  c.read_windows(config, false);
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  return c.model();
}

ModelSpec mistral(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 8, .max_positions = 131072});
  c.read_windows(config, true);
  return c.model();
}

ModelSpec qwen2(const ModelConfig& config) {
  DecoderConfig c = qwen_config(config, 0);
  c.attention.qkv_bias = true;
  return c.model();
}

ModelSpec qwen3(const ModelConfig& config) {
  DecoderConfig c = qwen_config(config, 128);
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  c.attention.head_norms = c.norm;
  return c.model();
}

ModelSpec stablelm(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 32,
                           .max_positions = 4096,
                           .epsilon = 1e-5,
                           .rope = {.rotated_share = 0.25},
                           .epsilon_key = "layer_norm_eps"});
  c.norm.layer_norm = true;
  if (config["qk_layernorm"].flag_or(false)) {
    c.attention.head_norms = c.norm;
    c.attention.head_norm_kind = HeadNormKind::kListed;
    c.attention.names.query_norm = "q_layernorm";
    c.attention.names.key_norm = "k_layernorm";
  }
  c.norm.bias = true;
  c.attention.qkv_bias = config["use_qkv_bias"].flag_or(false);
  LayerSpec layer = c.layer(c.attention, c.mlp);
  if (config["use_parallel_residual"].flag_or(false)) layer[1] = {.op = c.mlp, .parallel = true};
  return c.model([&](int) { return layer; });
}

}  // namespace tokenmill::families
