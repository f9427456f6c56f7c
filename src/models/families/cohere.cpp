// Cohere's Command models: one LayerNorm for attention and the MLP side by side, and RoPE in pairs.

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

DecoderConfig cohere_config(const ModelConfig& config, double theta) {
  DecoderConfig c(config, {.heads = 64,
                           .vocab = 256000,
                           .max_positions = 8192,
                           .epsilon = 1e-5,
                           .tied = true,
                           .rope = {.theta = theta, .interleaved = true},
                           .epsilon_key = "layer_norm_eps"});
  c.norm.layer_norm = true;
  c.read_attention_bias(config);
  return c;
}

ModelSpec cohere_model(const ModelConfig& config, const DecoderConfig& c, bool full_layers_rotate) {
  ModelSpec spec = c.model([&](int layer) -> LayerSpec {
    AttentionSpec attention = c.attention_of(layer);
    if (c.windows[layer] == 0 && !full_layers_rotate) attention.rope = {};
    return {{c.norm.named("input_layernorm"), attention}, {.op = c.mlp, .parallel = true}};
  });
  spec.vocabulary.logit_scale = static_cast<float>(config["logit_scale"].positive_or(0.0625));
  return spec;
}

}  // namespace

ModelSpec cohere(const ModelConfig& config) {
  DecoderConfig c = cohere_config(config, 5e5);
  c.read_windows(config, false);
  if (config["use_qk_norm"].flag_or(false)) {
    c.attention.head_norms = c.norm;
    c.attention.head_norm_kind = HeadNormKind::kStacked;
  }
  return cohere_model(config, c, /*full_layers_rotate=*/true);
}

ModelSpec cohere2(const ModelConfig& config) {
  DecoderConfig c = cohere_config(config, 1e4);
  refuse_if_set(config["use_qk_norm"]);
  const int period = config["sliding_window_pattern"].integer_or(4, 1, kMaxPositions);
  if (config.overrides("sliding_window_pattern")) {
    refuse_if_set(config["layer_types"], "it decides, so override that and not the pattern");
  }
  c.read_windows(config, true, [&](int layer) { return (layer + 1) % period != 0; });
  return cohere_model(config, c, /*full_layers_rotate=*/false);
}

}  // namespace tokenmill::families
