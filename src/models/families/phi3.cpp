// Phi-3 and Phi-4: Llama with fused projections, and RoPE over part of a head.

#include "models/families/decoder_config.h"

namespace tokenmill::families {

ModelSpec phi3(const ModelConfig& config) {
  DecoderConfig c(config, {.heads = 32,
                           .vocab = 32064,
                           .max_positions = 4096,
                           .epsilon = 1e-5,
                           .rope = {.partial = true}});
  c.read_windows(config, config["sliding_window"].present());
  for (const char* key : {"attention_bias", "mlp_bias", "lm_head_bias"}) refuse_if_set(config[key]);
  c.attention.names = {"qkv_proj", "qkv_proj", "qkv_proj"};
  c.mlp.names = {"gate_up_proj", "gate_up_proj"};
  return c.model();
}

}  // namespace tokenmill::families
