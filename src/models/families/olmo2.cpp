// OLMo 2 and 3: norms after each branch and none before, and over all heads of queries and keys.

#include "models/families/decoder_config.h"

namespace tokenmill::families {
namespace {

DecoderConfig olmo2_config(const ModelConfig& config, bool one_rope) {
  DecoderConfig c(
      config,
      {.heads = 32, .vocab = 50304, .max_positions = 2048, .epsilon = 1e-5, .rotary = one_rope});
  c.read_attention_bias(config);
  c.attention.head_norms = c.norm;
  c.attention.head_norm_kind = HeadNormKind::kAllHeads;
  return c;
}

LayerSpec olmo2_layer(const DecoderConfig& c, const AttentionSpec& attention) {
  return {{.op = attention, .after = c.norm.named("post_attention_layernorm")},
          {.op = c.mlp, .after = c.norm.named("post_feedforward_layernorm")}};
}

}  // namespace

ModelSpec olmo2(const ModelConfig& config) {
  DecoderConfig c = olmo2_config(config, /*one_rope=*/true);
  c.read_windows(config, false);
  return c.model([&](int) { return olmo2_layer(c, c.attention); });
}

ModelSpec olmo3(const ModelConfig& config) {
  DecoderConfig c = olmo2_config(config, /*one_rope=*/false);
  c.read_windows(config, true, [](int layer) { return (layer + 1) % 4 != 0; });
  const auto rope = [&](const LayerRopeKeys& keys) {
    return read_layer_rope(config, keys, c.attention.shape.head_dim, c.max_positions, {5e5});
  };
  const RopeSpec full = rope({});
  const RopeSpec sliding = rope({.type = "sliding_attention", .scaled = false});
  return c.model([&](int layer) {
    AttentionSpec attention = c.attention_of(layer);
    attention.rope = c.windows[layer] > 0 ? sliding : full;
    return olmo2_layer(c, attention);
  });
}

}  // namespace tokenmill::families
