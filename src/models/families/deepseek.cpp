// DeepSeek-V2 and V3: MLA, leading dense layers and shared experts.

#include "models/families/mla_config.h"
#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

DecoderConfig deepseek_config(const ModelConfig& config, int max_positions) {
  DecoderConfig c(
      config, {.head_dim = 64, .max_positions = max_positions, .head_dim_key = "qk_rope_head_dim"});
  c.read_windows(config, false);
  return c;
}

ModelSpec deepseek_model(const ModelConfig& config, const DecoderConfig& c,
                         const MoeConfig& experts, bool interleaved) {
  const MlaSpec mla = read_mla(config, c, interleaved);
  return c.model([&](int layer) { return c.layer(mla, experts.feed_forward(c, layer)); });
}

}  // namespace

ModelSpec deepseek_v2(const ModelConfig& config) {
  // transformers and the authors' code disagree about both.
  refuse_if_set(config["norm_topk_prob"]);
  refuse_if_set(config["mlp_bias"]);
  if (config["scoring_func"].string_or("softmax") != "softmax") {
    config["scoring_func"].refuse("this family has only softmax");
  }
  const DecoderConfig c = deepseek_config(config, 2048);
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/0, /*shared=*/2, /*scale=*/1);
  const std::string method = config["topk_method"].string_or("greedy");
  if (method == "group_limited_greedy") {
    experts.read_groups(config, /*groups=*/1, /*kept_groups=*/1);
  } else if (method != "greedy") {
    config["topk_method"].refuse("this family has only greedy and group_limited_greedy");
  }
  return deepseek_model(config, c, experts, /*interleaved=*/true);
}

ModelSpec deepseek_v3(const ModelConfig& config) {
  const DecoderConfig c = deepseek_config(config, 4096);
  MoeConfig experts(config, c, "moe_intermediate_size");
  experts.read_deepseek_keys(config, /*dense_layers=*/3, /*shared=*/1, /*scale=*/2.5);
  experts.read_biased_router(config, /*groups=*/8, /*kept_groups=*/4);
  const Json interleaved = config["rope_interleave"];
  ModelSpec spec = deepseek_model(config, c, experts, interleaved.flag_or(!interleaved.stated()));
  experts.read_deepseek_mtp(spec, config, c);
  return spec;
}

// Kimi K2.5's text model.
ModelSpec kimi_k25(const ModelConfig& config) {
  ModelSpec spec = deepseek_v3(config);
  spec.root = "language_model.model|model.language_model";  // as published, and in transformers 5
  spec.vocabulary.head = "language_model.lm_head|lm_head";
  spec.layers_name = "layers|blocks";  // transformers 5 saves them under its tower's name
  return spec;
}

}  // namespace tokenmill::families
