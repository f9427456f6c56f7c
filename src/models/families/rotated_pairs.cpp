// Llama's relatives whose RoPE turns neighbouring pairs: GLM-4, ERNIE 4.5 and Helium.

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

DecoderConfig dense_glm_config(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 2,
                           .head_dim = 128,
                           .max_positions = 131072,
                           .epsilon = 1.5625e-7,
                           .rope = {.rotated_share = 0.5, .interleaved = true}});
  c.attention.qkv_bias = config["attention_bias"].flag_or(true);
  c.mlp.names = {.gate = "gate_up_proj", .up = "gate_up_proj"};
  return c;
}

}  // namespace

ModelSpec glm(const ModelConfig& config) { return dense_glm_config(config).model(); }

ModelSpec glm4(const ModelConfig& config) {
  DecoderConfig c = dense_glm_config(config);
  c.norm_names = {.after_mixer = "post_self_attn_layernorm", .after_mlp = "post_mlp_layernorm"};
  return c.model();
}

ModelSpec ernie4_5(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 2,
                           .head_dim = 128,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .tied = true,
                           .rope = {.theta = 5e5, .interleaved = true}});
  c.set_biases(config["use_bias"].flag_or(false));
  return c.model();
}

ModelSpec helium(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 20,
                           .head_dim = 128,
                           .max_positions = 4096,
                           .epsilon = 1e-8,
                           .rope = {.theta = 1e5, .interleaved = true}});
  c.read_biases(config);
  c.attention.output_bias = false;
  return c.model();
}

}  // namespace tokenmill::families
