#include "models/families/moe_config.h"

#include <algorithm>

namespace tokenmill {
namespace {

Json expert_count(const ModelConfig& config) {
  Json count = config["num_experts"];
  for (const char* key : {"num_local_experts", "n_routed_experts"}) {
    if (!config[key].present()) continue;
    const int stated = config.size(key, kMaxExperts);
    if (const int other = count.integer_or(stated, 1, kMaxExperts); other != stated) {
      config[key].refuse(text("another key gives {} experts, so make them agree", other));
    }
    count = config[key];
  }
  return count;
}

}  // namespace

MoeConfig::MoeConfig(const ModelConfig& config, const DecoderConfig& decoder, const char* width_key)
    : MoeConfig(decoder, {config[width_key], expert_count(config), config["num_experts_per_tok"]}) {
}

MoeConfig::MoeConfig(const DecoderConfig& decoder, const ExpertSizes& sizes)
    : moe{.experts = {.width = static_cast<int>(sizes.width.integer(1, kMaxWidth)),
                      .activation = decoder.mlp.activation}},
      has_experts(decoder.layers, true) {
  if (moe.experts.width % 8 != 0) sizes.width.refuse("it must be a multiple of 8");
  RouterRule& router = moe.router;
  router.experts = static_cast<int>(sizes.count.integer(1, kMaxExperts));
  router.choices =
      static_cast<int>(sizes.choices.integer(1, std::min(router.experts, kMaxExpertChoices)));
}

void MoeConfig::set_dense_layers(int leading) {
  std::fill_n(has_experts.begin(), std::min<std::size_t>(leading, has_experts.size()), false);
}

void MoeConfig::read_layer_kinds(const ModelConfig& config, int dense_layers) {
  set_dense_layers(
      read_layer_rule(config, "first_k_dense_replace", dense_layers, 0, "mlp_layer_types"));
  const std::vector<Json> kinds =
      read_layer_list(config["mlp_layer_types"], static_cast<int>(has_experts.size()));
  for (std::size_t layer = 0; layer < kinds.size(); ++layer) {
    const std::string kind = kinds[layer].string();
    if (kind != "sparse" && kind != "dense") kinds[layer].refuse("give sparse or dense");
    has_experts[layer] = kind == "sparse";
  }
}

void MoeConfig::read_shared_experts(const ModelConfig& config, const char* spellings,
                                    int by_default, const char* name) {
  const int count = config[spelling_of(config, spellings)].integer_or(by_default, 0, 64);
  moe.shared.reset();
  if (count > 0) moe.shared = {name, count * moe.experts.width, moe.experts.activation};
}

void MoeConfig::read_shared_expert(const ModelConfig& config, const char* name) {
  moe.shared = {name, read_gemm_width(config, "shared_expert_intermediate_size"),
                moe.experts.activation};
}

void MoeConfig::read_scale(const ModelConfig& config, const char* key, double by_default) {
  moe.router.scale = static_cast<float>(config[key].positive_or(by_default));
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
  set_dense_layers(config["first_k_dense_replace"].integer_or(dense_layers, 0, kMaxPositions));
  read_shared_experts(config, "n_shared_experts", shared);
  read_scale(config, "routed_scaling_factor", scale);
}

void MoeConfig::read_biased_router(const ModelConfig& config, int groups, int kept_groups) {
  allow_only(config, {{"topk_method", R"("noaux_tc")"}});
  read_sigmoid_router(config, groups, kept_groups);
  moe.router_bias = true;
}

void MoeConfig::read_sigmoid_router(const ModelConfig& config, int groups, int kept_groups) {
  // dots.llm1 gives the rule's name there.
  if (config["scoring_func"].string_or("") != "noaux_tc") {
    allow_only(config, {{"scoring_func", R"("sigmoid")"}});
  }
  read_groups(config, groups, kept_groups);
  const Json normalise = config["norm_topk_prob"];
  moe.router.normalise = normalise.flag_or(!normalise.stated());
  moe.router.sigmoid = true;
  moe.router.group_top = 2;
}

void MoeConfig::use_biased_sigmoids(const char* bias) {
  moe.router.sigmoid = moe.router.normalise = moe.router_bias = true;
  moe.experts.names.router_bias = bias;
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
  read_shared_expert(config, "shared_expert");
  moe.shared_gate = true;
}

OpSpec MoeConfig::feed_forward(const DecoderConfig& c, int layer) const {
  return has_experts[layer] ? OpSpec(moe) : c.mlp;
}

ModelSpec MoeConfig::model(const DecoderConfig& c) const {
  return c.model([&](int layer) { return c.layer(c.attention_of(layer), feed_forward(c, layer)); });
}

void MoeConfig::read_deepseek_mtp(ModelSpec& spec, const ModelConfig& config,
                                  const DecoderConfig& c, int by_default) const {
  const std::string layer = text("model.layers.{}", c.layers);
  read_mtp(spec, config, "num_nextn_predict_layers", by_default, [&] {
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
