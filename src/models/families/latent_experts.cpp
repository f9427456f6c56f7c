// DeepSeek-V3's layers with small changes: GLM-4.7-Flash, Sarvam-105B and A.X K1.

#include "models/families/mla_config.h"
#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

// `defaults` takes a head's rotated part for the head.
struct LatentDecoder {
  LatentDecoder(const ModelConfig& config, const DecoderDefaults& defaults, bool compresses = true)
      : c(config, defaults), experts(config, c, "moe_intermediate_size") {
    c.read_windows(config, false);
    const Json interleaved = config["rope_interleave"];
    mla = read_mla(config, c, interleaved.flag_or(!interleaved.stated()), /*value_dim=*/0,
                   compresses);
  }

  ModelSpec model() const {
    return c.model([&](int layer) { return c.layer(mla, experts.feed_forward(c, layer)); });
  }

  DecoderConfig c;
  MoeConfig experts;
  MlaSpec mla;
};

}  // namespace

ModelSpec glm4_moe_lite(const ModelConfig& config) {
  LatentDecoder decoder(config, {.head_dim = 64,
                                 .max_positions = 202752,
                                 .epsilon = 1e-5,
                                 .head_dim_key = "head_dim|qk_rope_head_dim"});
  MoeConfig& experts = decoder.experts;
  experts.read_deepseek_keys(config, /*dense_layers=*/1, /*shared=*/1, /*scale=*/1.8);
  experts.read_layer_kinds(config, /*dense_layers=*/1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  ModelSpec spec = decoder.model();
  experts.read_deepseek_mtp(spec, config, decoder.c);
  return spec;
}

ModelSpec sarvam_mla(const ModelConfig& config) {
  allow_only(config,
             {{"score_function", R"("sigmoid")"}, {"moe_router_enable_expert_bias", "true"}});
  LatentDecoder decoder(config,
                        {.head_dim = 64, .max_positions = 4096, .head_dim_key = "qk_rope_head_dim"},
                        /*compresses=*/false);
  MoeConfig& experts = decoder.experts;
  experts.read_deepseek_keys(config, /*dense_layers=*/1, /*shared=*/0, /*scale=*/2.5);
  experts.read_shared_experts(config, "num_shared_experts|n_shared_experts", 1);
  experts.read_biased_router(config, /*groups=*/1, /*kept_groups=*/1);
  ModelSpec spec = decoder.model();
  experts.read_deepseek_mtp(spec, config, decoder.c, /*by_default=*/0);
  return spec;
}

ModelSpec axk1(const ModelConfig& config) {
  LatentDecoder decoder(
      config, {.head_dim = 64, .max_positions = 32768, .head_dim_key = "qk_rope_head_dim"});
  MoeConfig& experts = decoder.experts;
  experts.read_layer_kinds(config, /*dense_layers=*/1);
  const int period = read_layer_rule(config, "moe_layer_freq", 1, 1, "mlp_layer_types");
  for (int layer = 0; layer < decoder.c.layers; ++layer) {
    if (layer % period != 0) experts.has_experts[layer] = false;
  }
  experts.read_shared_experts(config, "n_shared_experts", 1);
  experts.read_scale(config, "routed_scaling_factor", 2.5);
  experts.read_sigmoid_router(config, /*groups=*/8, /*kept_groups=*/4);
  // The published weights have no bias, and their config says "none".
  const std::string method = config["topk_method"].string_or("noaux_tc");
  if (method != "noaux_tc" && method != "none") {
    config["topk_method"].refuse("this family has only noaux_tc and none");
  }
  experts.moe.router_bias = method == "noaux_tc";

  ModelSpec spec = decoder.model();
  const NormSpec after = decoder.c.norm.named("post_mlp_layernorm|mlp.post_mlp_layernorm");
  for (int layer = 0; layer < decoder.c.layers; ++layer) {
    if (experts.has_experts[layer]) spec.layers[layer].back().after = after;
  }
  spec.unused = {"post_mlp_layernorm.weight"};  // dense layers store it too
  return spec;
}

}  // namespace tokenmill::families
