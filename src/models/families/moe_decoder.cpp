#include "models/families/moe_decoder.h"

#include "base/error.h"
#include "models/mtp.h"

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

MoeDecoderConfig::MoeDecoderConfig(const ModelConfig& config, const DecoderConfig& decoder,
                                   const char* width_key)
    : moe{.hidden = decoder.norm.size, .width = read_gemm_width(config, width_key)},
      sparse(decoder.layers, true) {
  RouterRule& router = moe.router;
  router.experts = read_expert_count(config);
  router.choices = config.size("num_experts_per_tok", std::min(router.experts, kMaxExpertChoices));
}

void MoeDecoderConfig::read_groups(const ModelConfig& config, int groups, int kept_groups) {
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
}

void MoeDecoderConfig::read_deepseek_keys(const ModelConfig& config, int dense_layers, int shared,
                                          double scale) {
  if (config["moe_layer_freq"].integer_or(1, 1, kMaxPositions) != 1) {
    config["moe_layer_freq"].refuse("only leading layers can be dense, so use another model");
  }
  const int dense = config["first_k_dense_replace"].integer_or(dense_layers, 0, kMaxPositions);
  std::fill_n(sparse.begin(), std::min<std::size_t>(dense, sparse.size()), false);
  moe.shared_width = moe.width * config["n_shared_experts"].integer_or(shared, 0, 64);
  moe.router.scale = static_cast<float>(config["routed_scaling_factor"].positive_or(scale));
}

void MoeDecoderConfig::read_biased_router(const ModelConfig& config, int groups, int kept_groups) {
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

void MoeDecoderConfig::read_qwen_layers(const ModelConfig& config) {
  const int step = config["decoder_sparse_step"].integer_or(1, 1, kMaxPositions);
  for (int layer = 0; layer < std::ssize(sparse); ++layer) sparse[layer] = (layer + 1) % step == 0;
  for (const Json& item : config["mlp_only_layers"].items()) {
    const std::int64_t layer = item.integer(0, kMaxPositions);
    if (layer < std::ssize(sparse)) sparse[layer] = false;
  }
}

void MoeDecoderConfig::read_gated_shared_expert(const ModelConfig& config) {
  moe.shared_width = read_gemm_width(config, "shared_expert_intermediate_size");
  moe.shared_name = "shared_expert";
  moe.shared_gate = true;
}

RouteLog declare_route_log(const Scope& scope, int layers, const MoeConfig& moe) {
  RouteLog log;
  log.layers = layers;
  log.choices = moe.router.choices;
  log.state = scope.context().state.declare_paged(log.words() * std::int64_t{sizeof(std::int32_t)});
  return log;
}

void MoeDecoderConfig::read_mtp(const ModelConfig& config) {
  has_mtp = states_mtp(config, "num_nextn_predict_layers", 1);
}

std::unique_ptr<MtpModule> load_deepseek_mtp(const DecoderConfig& c, const Scope& s,
                                             std::unique_ptr<Block> block) {
  // Copies of the model's own, which the module uses instead.
  for (const char* copy : {"embed_tokens.weight", "shared_head.head.weight"}) {
    s.context().weights.find((s / copy).path());
  }
  return load_mtp({s / "enorm", s / "hnorm", s / "eh_proj", s / "shared_head.norm"}, c.norm,
                  std::move(block));
}

Network moe_network(const DecoderConfig& c, const MoeDecoderConfig& experts, const Scope& root) {
  return moe_network(c, experts, root, [&](const Scope& s, const Rotary& rotary, int layer) {
    return Attention(s, c.attention_of(layer), rotary, layer);
  });
}

}  // namespace tokenmill
