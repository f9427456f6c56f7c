// DeepSeek-V2 and V3: MLA, leading dense layers and shared experts.

#include <cmath>

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

DecoderConfig deepseek_config(const ModelConfig& config, int max_positions) {
  DecoderConfig c(
      config, {.head_dim = 64, .max_positions = max_positions, .head_dim_key = "qk_rope_head_dim"});
  c.read_windows(config, false);
  if (c.attention.shape.kv_heads != c.attention.shape.heads) {
    config["num_key_value_heads"].refuse("MLA needs it to equal num_attention_heads");
  }
  return c;
}

// Under RoPE scaling, `mscale_all_dim` sharpens all of a score, not only its rotated part.
double yarn_sharpening(const Json& scaling) {
  const Json type = scaling[scaling["rope_type"].present() ? "rope_type" : "type"];
  const double weight = scaling["mscale_all_dim"].positive_or(0);
  if (type.string_or("default") == "default" || weight == 0) return 1;
  return std::pow(1 + 0.1 * weight * std::log(std::max(scaling["factor"].positive(), 1.0)), 2);
}

ModelSpec deepseek_model(const ModelConfig& config, const DecoderConfig& c,
                         const MoeConfig& experts, bool interleaved) {
  const Json query_rank = config["q_lora_rank"];  // null: queries are not compressed
  const bool compressed = query_rank.present() || !query_rank.stated();
  MlaSpec mla{.rope = c.attention.rope,
              .shape = {.heads = c.attention.shape.heads,
                        .rank = read_gemm_width(config, "kv_lora_rank", kMaxLatentRank),
                        .rope_dim = c.attention.shape.head_dim},
              .query_rank = compressed ? read_gemm_width(config, "q_lora_rank") : 0,
              .key_dim = read_gemm_width(config, "qk_nope_head_dim", kMaxHeadDim),
              .value_dim = read_gemm_width(config, "v_head_dim", kMaxHeadDim),
              .bias = config["attention_bias"].flag_or(false),
              .interleaved = interleaved};
  if (mla.shape.rope_dim > kMaxLatentRopeDim) {
    config["qk_rope_head_dim"].refuse(text("at most {} is supported", kMaxLatentRopeDim));
  }
  mla.softmax_scale = static_cast<float>(yarn_sharpening(config["rope_scaling"]) /
                                         std::sqrt(mla.key_dim + mla.shape.rope_dim));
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

}  // namespace tokenmill::families
