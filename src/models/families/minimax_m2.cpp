// MiniMax-M2: Mixtral's experts with a biased sigmoid router, and norms over all heads together.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

// The authors' configs state these, and transformers' class has only the published values.
void require_published_m2(const ModelConfig& config) {
  const char* advice = "this family has only the value that MiniMax-M2 was published with";
  for (const char* key : {"use_qk_norm", "use_routing_bias"}) {
    if (!config[key].flag_or(true)) config[key].refuse(advice);
  }
  for (const auto& [key, only] :
       {std::pair{"qk_norm_type", "per_layer"}, {"scoring_func", "sigmoid"}}) {
    if (config[key].string_or(only) != only) config[key].refuse(advice);
  }
  if (config["shared_intermediate_size"].integer_or(0, 0, kMaxWidth) > 0)
    config["shared_intermediate_size"].refuse(advice);
  for (const Json& type : config["attn_type_list"].items()) {
    if (type.integer(0, 1) == 0) type.refuse("this family has no linear attention");
  }
  refuse_if_set(config["sliding_window"]);
}

}  // namespace

ModelSpec minimax_m2(const ModelConfig& config) {
  require_published_m2(config);
  const int head_dim = config["head_dim"].integer_or(128, 1, kMaxWidth);
  const double rotated = config["rotary_dim"].integer_or(head_dim, 1, head_dim);
  const double share = config["partial_rotary_factor"].positive_or(rotated / head_dim);
  DecoderConfig c(config, {.kv_heads = 8,
                           .head_dim = head_dim,
                           .max_positions = 196608,
                           .rope = {.theta = 5e6, .rotated_share = share}});
  c.attention.head_norms = c.norm;
  c.attention.head_norm_kind = HeadNormKind::kAllHeads;
  MoeConfig experts(config, c, "intermediate_size");
  MoeSpec& moe = experts.moe;
  moe.name = "block_sparse_moe|mlp";  // as published, and as transformers 5 saves it
  moe.experts.names = {
      .gate = "w1", .up = "w3", .down = "w2", .router_bias = "e_score_correction_bias"};
  moe.router.sigmoid = moe.router.normalise = moe.router_bias = true;
  return experts.model(c);
}

}  // namespace tokenmill::families
