// EXAONE 3, which is Llama under other names, and EXAONE 4.

#include "models/families/decoder_config.h"

namespace tokenmill::families {

// The second name of each pair is Llama's, under which transformers can save it too.
ModelSpec exaone(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 8,
                           .max_positions = 4096,
                           .epsilon = 1e-5,
                           .rope = {.theta = 5e5},
                           .epsilon_key = "layer_norm_epsilon|rms_norm_eps",
                           .activation_key = "activation_function|hidden_act",
                           .layers_key = "num_layers|num_hidden_layers"});
  c.read_biases(config);
  c.norm_names = {"ln_1|input_layernorm", "ln_2|post_attention_layernorm"};
  c.attention.name = "attn.attention|self_attn";
  c.attention.names.output = "out_proj|o_proj";
  c.mlp.names = {"c_fc_0|gate_proj", "c_fc_1|up_proj", "c_proj|down_proj"};
  ModelSpec spec = c.model();
  spec.root = "transformer|model";
  spec.layers_name = "h|layers";
  spec.vocabulary.embedding = "wte|embed_tokens";
  spec.vocabulary.norm.name = "ln_f|norm";
  return spec;
}

ModelSpec exaone4(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 32, .max_positions = 2048, .epsilon = 1e-5});
  c.read_periodic_windows(config, "sliding_window_pattern", 4);
  if (!is_null(config["sliding_window"])) c.rotate_only_in_windows();
  c.attention.head_norms = c.norm;
  c.norm_names = {"", "", "post_attention_layernorm", "post_feedforward_layernorm"};
  return c.model();
}

}  // namespace tokenmill::families
