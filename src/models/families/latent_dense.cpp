// MLA without experts: Youtu-LLM and MiniCPM3.

#include <cmath>

#include "models/families/mla_config.h"

namespace tokenmill::families {

ModelSpec youtu(const ModelConfig& config) {
  const DecoderConfig c(config, {.kv_heads = 16,
                                 .head_dim = 64,
                                 .max_positions = 131072,
                                 .tied = true,
                                 .head_dim_key = "qk_rope_head_dim"});
  const Json interleaved = config["rope_interleave"];
  const MlaSpec mla = read_mla(config, c, interleaved.flag_or(!interleaved.stated()));
  return c.model([&](int) { return c.layer(mla, c.mlp); });
}

ModelSpec minicpm3(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 40,
                           .head_dim = 32,
                           .max_positions = 32768,
                           .epsilon = 1e-5,
                           .tied = true,
                           .head_dim_key = "qk_rope_head_dim"});
  c.mlp.bias = config["mlp_bias"].flag_or(false);
  const MlaSpec mla =
      read_mla(config, c, /*interleaved=*/false, c.hidden / c.attention.shape.heads);
  ModelSpec spec = c.model([&](int) { return c.layer(mla, c.mlp); });
  // A null turns its scale off.
  const auto over = [&](const char* key, double usual, double divisor) {
    return static_cast<float>(config[key].positive_or(config[key].stated() ? divisor : usual) /
                              divisor);
  };
  spec.residual_multiplier = over("scale_depth", 1.4, std::sqrt(c.layers));
  spec.vocabulary.logit_scale = over("dim_model_base", 256, c.hidden);
  spec.vocabulary.embedding_scale = over("scale_emb", 12, 1);
  return spec;
}

}  // namespace tokenmill::families
