// Mistral's families whose queries grow with their position, and the wrapper for a vision tower.

#include "models/families/mla_config.h"
#include "models/families/moe_config.h"

namespace tokenmill::families {

ModelSpec mistral(const ModelConfig& config);

ModelSpec ministral3(const ModelConfig& config) {
  DecoderConfig c(config, {.heads = 32,
                           .kv_heads = 8,
                           .head_dim = 128,
                           .vocab = 131072,
                           .max_positions = 262144,
                           .epsilon = 1e-5});
  refuse_if_set(config["layer_types"]);
  c.read_windows(config, config["sliding_window"].present());
  c.attention.temperature = read_query_temperature(config);
  return c.model();
}

// DeepSeek-V3's layers, with softmax scores.
ModelSpec mistral4(const ModelConfig& config) {
  DecoderConfig c(config, {.heads = 32,
                           .head_dim = 64,
                           .vocab = 131072,
                           .max_positions = 1 << 20,
                           .head_dim_key = "qk_rope_head_dim",
                           .rotary = false});
  c.read_windows(config, false);
  // Here `partial_rotary_factor` is a share of the whole key.
  const int rotated = c.attention.shape.head_dim;
  const int whole = rotated + read_gemm_width(config, "qk_nope_head_dim");
  const RopeConfig read = read_rope(config, config["rope_theta"], config["rope_scaling"], whole,
                                    c.max_positions, {.rotated_share = (rotated + 0.5) / whole});
  if (2 * std::ssize(read.rope.frequencies) != rotated) {
    config["partial_rotary_factor"].refuse("it must be the share of qk_rope_head_dim in a key");
  }
  c.attention.rope = read.rope;
  c.max_positions = read.max_positions;
  const Json interleaved = config["rope_interleave"];
  MlaSpec mla = read_mla(config, c, interleaved.flag_or(!interleaved.stated()));
  mla.temperature = read_query_temperature(config);

  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/0, /*shared=*/1, /*scale=*/1);
  experts.read_groups(config, /*groups=*/1, /*kept_groups=*/1);
  const Json normalise = config["norm_topk_prob"];
  experts.moe.router.normalise = normalise.flag_or(!normalise.stated());
  experts.moe.router.group_top = 2;
  return c.model([&](int layer) { return c.layer(mla, experts.feed_forward(c, layer)); });
}

ModelSpec mistral3(const ModelConfig& config) {
  const Json type = config["text_config"]["model_type"];
  const std::string name = type.string_or("mistral");
  if (name != "mistral" && name != "ministral3" && name != "mistral4") {
    type.refuse("the text model must be mistral, ministral3 or mistral4");
  }
  ModelSpec spec = name == "mistral"    ? mistral(config)
                   : name == "mistral4" ? mistral4(config)
                                        : ministral3(config);
  spec.root = "language_model.model|model.language_model";
  spec.vocabulary.head = "language_model.lm_head|lm_head";
  spec.vocabulary.tied = config["tie_word_embeddings"].flag_or(true);
  return spec;
}

}  // namespace tokenmill::families
