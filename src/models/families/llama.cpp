// Llama, and the families that differ from it only in biases, norms and windows.

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

DecoderConfig qwen_config(const ModelConfig& config, int head_dim) {
  DecoderConfig c(config, {.kv_heads = 32,
                           .head_dim = head_dim,
                           .max_positions = 32768,
                           .usual = {4096, 22016, 32, 32, 151936}});
  const int first = config["max_window_layers"].integer_or(28, 0, kMaxPositions);
  c.read_windows(config, config["use_sliding_window"].flag_or(false),
                 [&](int layer) { return layer >= first; });
  return c;
}

}  // namespace

ModelSpec llama(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048, .usual = {4096, 11008, 32, 32, 32000}});
  c.read_windows(config, false);
  c.read_biases(config);
  return c.model();
}

ModelSpec mistral(const ModelConfig& config) {
  DecoderConfig c(config,
                  {.kv_heads = 8, .max_positions = 131072, .usual = {4096, 14336, 32, 32, 32000}});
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
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  return c.model();
}

ModelSpec arcee(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 4096, .epsilon = 1e-5, .activation = "relu2"});
  c.read_biases(config);
  c.mlp.names.gate = "";
  return c.model();
}

ModelSpec cwm(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 8,
                           .head_dim = 128,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .rope = {.theta = 1e6},
                           .window = 8192,
                           .rope_scaling = R"({"rope_type": "llama3", "factor": 16,
                               "low_freq_factor": 1, "high_freq_factor": 4,
                               "original_max_position_embeddings": 8192})"});
  c.read_windows(config, true, [](int layer) { return layer % 4 != 0; });
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  return c.model();
}

ModelSpec internlm3(const ModelConfig& config) {
  DecoderConfig c(config,
                  {.kv_heads = 2, .head_dim = 128, .max_positions = 32768, .epsilon = 1e-5});
  c.attention.qkv_bias = config[spelling_of(config, "qkv_bias|attention_bias")].flag_or(false);
  // As in the authors' code. transformers takes only configs in which the two agree.
  c.attention.output_bias = c.mlp.bias =
      config[spelling_of(config, "bias|mlp_bias")].flag_or(false);
  return c.model();
}

ModelSpec iquestcoder(const ModelConfig& config) {
  DecoderConfig c(config,
                  {.kv_heads = 8, .head_dim = 128, .max_positions = 131072, .epsilon = 1e-5});
  refuse_if_set(config["clip_qkv"]);
  refuse_if_set(config["use_sliding_window"]);
  c.read_biases(config);
  return c.model();
}

ModelSpec seed_oss(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 8, .head_dim = 128, .max_positions = 524288});
  c.attention.qkv_bias = config["attention_bias"].flag_or(true);
  c.attention.output_bias = config["attention_out_bias"].flag_or(false);
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  return c.model();
}

}  // namespace tokenmill::families
