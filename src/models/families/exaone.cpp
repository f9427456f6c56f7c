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
  const Json window = config["sliding_window"];
  const bool slides = window.present() || !window.stated();
  // A period, or a letter for each of its layers, of which the sliding ones are L.
  const Json pattern = config["sliding_window_pattern"];
  std::string kinds = pattern.is_string() ? pattern.string() : "G";
  if (slides && !pattern.is_string())
    kinds.insert(0, pattern.integer_or(4, 1, kMaxLayers) - 1, 'L');
  if (kinds.empty() || kinds.find_first_not_of("LG") != std::string::npos) {
    pattern.refuse("it must be a number, or the letters L and G");
  }
  if (config.overrides("sliding_window_pattern")) {
    refuse_if_set(config["layer_types"], "it decides, so override that and not the pattern");
  }
  c.read_windows(config, slides, [&](int layer) { return kinds[layer % kinds.size()] == 'L'; });
  c.attention.head_norms = c.norm;
  c.norm_names = {"", "", "post_attention_layernorm", "post_feedforward_layernorm"};
  return c.model([&](int layer) {
    AttentionSpec attention = c.attention_of(layer);
    if (slides && c.windows[layer] == 0) attention.rope = {};
    return c.layer(attention, c.mlp);
  });
}

}  // namespace tokenmill::families
