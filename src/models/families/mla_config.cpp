#include "models/families/mla_config.h"

#include <cmath>

namespace tokenmill {
namespace {

// Under RoPE scaling, `mscale_all_dim` sharpens all of a score, not only its rotated part.
double yarn_sharpening(const Json& scaling) {
  const Json type = scaling[scaling["rope_type"].present() ? "rope_type" : "type"];
  const double weight = scaling["mscale_all_dim"].positive_or(0);
  if (type.string_or("default") == "default" || weight == 0) return 1;
  return std::pow(1 + 0.1 * weight * std::log(std::max(scaling["factor"].positive(), 1.0)), 2);
}

}  // namespace

MlaSpec read_mla(const ModelConfig& config, const DecoderConfig& c, bool interleaved, int value_dim,
                 bool compresses_queries) {
  if (c.attention.shape.kv_heads != c.attention.shape.heads) {
    config["num_key_value_heads"].refuse("MLA needs it to equal num_attention_heads");
  }
  const Json query_rank = config["q_lora_rank"];  // null: queries are not compressed
  const bool compressed = query_rank.present() || (compresses_queries && !query_rank.stated());
  const bool usual_values = !config["v_head_dim"].present() && value_dim > 0 &&
                            value_dim % 8 == 0 && value_dim <= kMaxPlainHeadDim;
  MlaSpec mla{.rope = c.attention.rope,
              .shape = {.heads = c.attention.shape.heads,
                        .rank = read_gemm_width(config, "kv_lora_rank", kMaxLatentRank),
                        .rope_dim = c.attention.shape.head_dim},
              .query_rank = compressed ? read_gemm_width(config, "q_lora_rank") : 0,
              .key_dim = read_gemm_width(config, "qk_nope_head_dim", kMaxPlainHeadDim),
              .value_dim = usual_values ? value_dim
                                        : read_gemm_width(config, "v_head_dim", kMaxPlainHeadDim),
              .bias = config["attention_bias"].flag_or(false)};
  if (mla.shape.rope_dim > kMaxLatentRopeDim || mla.shape.rope_dim % 8 != 0) {
    config["qk_rope_head_dim"].refuse(
        text("it must be a multiple of 8, and at most {} is supported", kMaxLatentRopeDim));
  }
  mla.rope.interleaved = interleaved;
  mla.softmax_scale = static_cast<float>(yarn_sharpening(config["rope_scaling"]) /
                                         std::sqrt(mla.key_dim + mla.shape.rope_dim));
  return mla;
}

}  // namespace tokenmill
