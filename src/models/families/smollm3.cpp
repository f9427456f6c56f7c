// SmolLM3: Llama with some layers that have no positions.

#include "models/families/decoder_config.h"

namespace tokenmill::families {

ModelSpec smollm3(const ModelConfig& config) {
  DecoderConfig c(config, {.heads = 16,
                           .kv_heads = 4,
                           .vocab = 128256,
                           .max_positions = 32768,
                           .tied = true,
                           .rope = {2e6}});
  c.read_biases(config);
  const std::vector<bool> rotates = read_rope_layers(config, c.layers);
  const bool slides = config["use_sliding_window"].flag_or(false);
  c.read_windows(config, config["sliding_window"].present() && slides,
                 [&](int layer) { return !rotates[layer]; });
  return c.model([&](int layer) {
    AttentionSpec attention = c.attention_of(layer);
    if (!rotates[layer]) attention.rope = {};
    return c.layer(attention, c.mlp);
  });
}

}  // namespace tokenmill::families
