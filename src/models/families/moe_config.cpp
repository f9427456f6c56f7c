#include "models/families/moe_config.h"

#include <algorithm>

namespace tokenmill {
namespace {

int read_expert_count(const ModelConfig& config) {
  int experts = 0;
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    const int stated = config[key].integer_or(experts, 1, kMaxExperts);
    if (experts > 0 && stated != experts) {
      config[key].refuse(text("another key gives {} experts, so make them agree", experts));
    }
    experts = stated;
  }
  return experts > 0 ? experts : config.size("num_experts", kMaxExperts);
}

}  // namespace

MoeConfig::MoeConfig(const ModelConfig& config, const DecoderConfig& decoder, const char* width_key)
    : moe{.experts = {.width = read_gemm_width(config, width_key),
                      .activation = decoder.mlp.activation}},
      has_experts(decoder.layers, true) {
  RouterRule& router = moe.router;
  router.experts = read_expert_count(config);
  router.choices = config.size("num_experts_per_tok", std::min(router.experts, kMaxExpertChoices));
}

void MoeConfig::read_groups(const ModelConfig& config, int groups, int kept_groups) {
  RouterRule& router = moe.router;
  router.groups = config["n_group"].integer_or(groups, 1, kMaxExpertGroups);
  if (router.experts % router.groups != 0) {
    config["n_group"].refuse(text("it must divide the {} experts", router.experts));
  }
  router.kept_groups = config["topk_group"].integer_or(kept_groups, 1, router.groups);
  if (router.kept_groups > router.groups ||
      router.kept_groups * (router.experts / router.groups) < router.choices) {
    config["topk_group"].refuse(
        text("it must be at most n_group, and hold the {} experts of a token", router.choices));
  }
  if (router.kept_groups < router.groups && router.experts > kUsualExperts) {
    config["n_group"].refuse(text("only up to {} experts can be in groups", kUsualExperts));
  }
}

void MoeConfig::read_deepseek_keys(const ModelConfig& config, int dense_layers, int shared,
                                   double scale) {
  if (config["moe_layer_freq"].integer_or(1, 1, kMaxPositions) != 1) {
    config["moe_layer_freq"].refuse("only leading layers can be dense, so use another model");
  }
  const int dense = config["first_k_dense_replace"].integer_or(dense_layers, 0, kMaxPositions);
  std::fill_n(has_experts.begin(), std::min<std::size_t>(dense, has_experts.size()), false);
  if (const int count = config["n_shared_experts"].integer_or(shared, 0, 64)) {
    moe.shared = {"shared_experts", count * moe.experts.width, moe.experts.activation};
  }
  moe.router.scale = static_cast<float>(config["routed_scaling_factor"].positive_or(scale));
}

void MoeConfig::read_biased_router(const ModelConfig& config, int groups, int kept_groups) {
  for (const auto& [key, only] :
       {std::pair{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}}) {
    if (config[key].string_or(only) != only)
      config[key].refuse(text("this family has only {}", only));
  }
  read_groups(config, groups, kept_groups);
  const Json normalise = config["norm_topk_prob"];
  moe.router.normalise = normalise.flag_or(!normalise.stated());
  moe.router.sigmoid = moe.router_bias = true;
  moe.router.group_top = 2;
}

void MoeConfig::read_qwen_layers(const ModelConfig& config) {
  const int step = config["decoder_sparse_step"].integer_or(1, 1, kMaxPositions);
  for (int layer = 0; layer < std::ssize(has_experts); ++layer)
    has_experts[layer] = (layer + 1) % step == 0;
  for (const Json& item : config["mlp_only_layers"].items()) {
    const std::int64_t layer = item.integer(0, kMaxPositions);
    if (layer < std::ssize(has_experts)) has_experts[layer] = false;
  }
}

void MoeConfig::read_gated_shared_expert(const ModelConfig& config) {
  moe.shared = {"shared_expert", read_gemm_width(config, "shared_expert_intermediate_size"),
                moe.experts.activation};
  moe.shared_gate = true;
}

OpSpec MoeConfig::feed_forward(const DecoderConfig& c, int layer) const {
  return has_experts[layer] ? OpSpec(moe) : c.mlp;
}

ModelSpec MoeConfig::model(const DecoderConfig& c) const {
  return c.model([&](int layer) { return c.layer(c.attention_of(layer), feed_forward(c, layer)); });
}

void MoeConfig::read_deepseek_mtp(ModelSpec& spec, const ModelConfig& config,
                                  const DecoderConfig& c) const {
  const std::string layer = text("model.layers.{}", c.layers);
  read_mtp(spec, config, "num_nextn_predict_layers", 1, [&] {
    return MtpSpec{.token_norm = c.norm.named(layer + ".enorm"),
                   .state_norm = c.norm.named(layer + ".hnorm"),
                   .projection = layer + ".eh_proj",
                   .layer_name = layer,
                   .layer = c.layer(spec.layers.back().front().op, moe),
                   .output_norm = c.norm.named(layer + ".shared_head.norm"),
                   // Copies of the model's own, which the module uses instead.
                   .unused = {layer + ".embed_tokens.weight", layer + ".shared_head.head.weight"}};
  });
}

}  // namespace tokenmill
