// Granite's dense models, and HyperCLOVA X: Llama with multipliers.

#include "models/families/granite_config.h"

namespace tokenmill {

void read_granite_attention(DecoderConfig& c, const ModelConfig& config) {
  c.read_attention_bias(config);
  const Json scale = config["attention_multiplier"];
  c.attention.softmax_scale = static_cast<float>(scale.positive_or(scale.stated() ? 0 : 1));
}

DecoderConfig granite_swa_config(const ModelConfig& config, DecoderDefaults defaults) {
  defaults.window = 128;
  DecoderConfig c(config, defaults);
  c.read_windows(config, true, [](int layer) { return layer % 4 != 0; });
  read_granite_attention(c, config);
  c.attention.sinks = true;
  return c;
}

AttentionSpec granite_swa_attention(const ModelConfig& config, const DecoderConfig& c, int layer) {
  AttentionSpec attention = c.attention_of(layer);
  const Json list = config["layer_rope_theta"];
  if (!list.present()) return attention;
  if (config.overrides("rope_theta"))
    list.refuse("it decides, so override that and not rope_theta");
  const Json base = read_layer_list(list, c.layers)[layer];
  const int positions =
      config["max_position_embeddings"].integer_or(c.max_positions, 1, kMaxPositions);
  attention.rope =
      !base.present() || base.bound() == 0
          ? RopeSpec{}
          : read_rope(config, base, config["rope_scaling"], attention.shape.head_dim, positions, {})
                .rope;
  return attention;
}

ModelSpec with_granite_multipliers(ModelSpec spec, const ModelConfig& config) {
  const auto multiplier = [&](const char* key) {
    return static_cast<float>(config[key].positive_or(1));
  };
  spec.residual_multiplier = multiplier("residual_multiplier");
  spec.vocabulary.embedding_scale = multiplier("embedding_multiplier");
  spec.vocabulary.segment_scale = spec.vocabulary.embedding_scale;
  spec.vocabulary.logit_scale = 1 / multiplier("logits_scaling");
  return spec;
}

namespace families {

ModelSpec granite(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048, .usual = {4096, 11008, 32, 32, 32000}});
  read_granite_attention(c, config);
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  return with_granite_multipliers(c.model(), config);
}

ModelSpec granite_swa(const ModelConfig& config) {
  DecoderConfig c = granite_swa_config(
      config, {.kv_heads = 4, .max_positions = 8192, .epsilon = 1e-5, .tied = true});
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  const auto layer = [&](int i) { return c.layer(granite_swa_attention(config, c, i), c.mlp); };
  return with_granite_multipliers(c.model(layer), config);
}

ModelSpec hyperclovax(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048});
  c.read_biases(config);
  c.attention.softmax_scale = static_cast<float>(config["attention_multiplier"].positive_or(0));
  if (config["use_post_norm"].flag_or(true)) {
    c.norm_names = {.after_mixer = "post_norm1", .after_mlp = "post_norm2"};
  }
  ModelSpec spec = with_granite_multipliers(c.model(), config);
  spec.vocabulary.logit_scale = static_cast<float>(config["logits_scaling"].positive_or(1));
  return spec;
}

}  // namespace families
}  // namespace tokenmill
