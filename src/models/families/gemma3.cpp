// Gemma 3's text model: a norm on both sides of each branch, and a RoPE for each type of layer.

#include <cmath>

#include "models/families/decoder_config.h"

namespace tokenmill::families {

ModelSpec gemma3(const ModelConfig& config) {
  DecoderConfig c(config, {.heads = 8,
                           .kv_heads = 4,
                           .head_dim = 256,
                           .vocab = 262208,
                           .max_positions = 131072,
                           .tied = true,
                           .activation_key = "hidden_activation",
                           .activation = "gelu_pytorch_tanh",
                           .rotary = false});
  refuse_if_set(config["attn_logit_softcapping"]);
  refuse_if_set(config["use_bidirectional_attention"]);
  c.norm.one_plus = true;
  c.attention.head_norms = c.norm;
  c.attention.qkv_bias = c.attention.output_bias = config["attention_bias"].flag_or(false);
  c.attention.softmax_scale =
      static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].positive_or(256)));
  const int period = config["sliding_window_pattern"].integer_or(6, 1, kMaxPositions);
  if (config.overrides("sliding_window_pattern")) {
    refuse_if_set(config["layer_types"], "it decides, so override that and not the pattern");
  }
  c.read_windows(config, true, [&](int layer) { return (layer + 1) % period != 0; });

  const auto rope = [&](const LayerRopeKeys& keys, double theta) {
    return read_layer_rope(config, keys, c.attention.shape.head_dim, c.max_positions, {theta});
  };
  const RopeSpec full = rope({}, 1e6);
  const RopeSpec sliding = rope({"sliding_attention", "rope_local_base_freq", false}, 1e4);

  ModelSpec spec = c.model([&](int layer) -> LayerSpec {
    AttentionSpec attention = c.attention_of(layer);
    attention.rope = c.windows[layer] > 0 ? sliding : full;
    return {{c.norm.named("input_layernorm"), attention, c.norm.named("post_attention_layernorm")},
            {c.norm.named("pre_feedforward_layernorm"), c.mlp,
             c.norm.named("post_feedforward_layernorm")}};
  });
  spec.root = "model|language_model.model|model.language_model";  // beside a vision tower
  spec.vocabulary.head = "lm_head|language_model.lm_head";
  spec.vocabulary.embedding_scale = std::sqrt(static_cast<float>(c.hidden));
  spec.vocabulary.rounds_embedding_scale = true;
  spec.vocabulary.logit_softcap =
      static_cast<float>(config["final_logit_softcapping"].positive_or(0));
  return spec;
}

}  // namespace tokenmill::families
