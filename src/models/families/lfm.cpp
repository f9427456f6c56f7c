// Liquid's LFM: short convolutions in most layers, and attention in the others.

#include <algorithm>

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

constexpr DecoderDefaults kLfm{.heads = 32,
                               .kv_heads = 8,
                               .vocab = 65536,
                               .max_positions = 128000,
                               .epsilon = 1e-5,
                               .tied = true,
                               .rope = {1e6},
                               .epsilon_key = "norm_eps"};

struct LfmConfig : DecoderConfig {
  // `usual_type` gives a layer's type where `layer_types` does not.
  LfmConfig(const ModelConfig& config, const DecoderDefaults& defaults, int taps,
            const std::function<const char*(int)>& usual_type)
      : DecoderConfig(config, defaults),
        convolution{.taps = config["conv_L_cache"].integer_or(taps, 1, kMostGatedTaps),
                    .bias = config["conv_bias"].flag_or(false)} {
    if (!mlp.activation.is_plain_silu()) config["hidden_act"].refuse("this family has only silu");
    attention.head_norms = norm;
    mlp.name = "feed_forward";
    mlp.names = {"w1", "w3", "w2"};
    const Json list = config["layer_types"];
    const std::vector<Json> stated = list.items();
    if (list.present() && std::ssize(stated) < layers) list.refuse("it must name every layer");
    for (int layer = 0; layer < layers; ++layer) {
      const std::string type = list.present() ? stated[layer].string() : usual_type(layer);
      const bool slides = type == "sliding_attention" && !defaults.rotary;
      if (type != "conv" && type != "full_attention" && !slides) {
        stated[layer].refuse("this family has no such layers");
      }
      convolves.push_back(type == "conv");
      if (slides) windows[layer] = config["sliding_window"].integer_or(256, 1, kMaxPositions);
    }
  }

  void read_lfm2_names(const ModelConfig& config) {
    tied = config["tie_embedding"].flag_or(tied);
    attention.names = {
        .output = "out_proj", .query_norm = "q_layernorm", .key_norm = "k_layernorm"};
  }

  ModelSpec model_with(const std::function<OpSpec(int)>& feed_forward) const {
    ModelSpec spec = model([&](int layer) -> LayerSpec {
      const OpSpec mixer = convolves[layer] ? OpSpec(convolution) : attention_of(layer);
      return {{norm.named("operator_norm"), mixer}, {norm.named("ffn_norm"), feed_forward(layer)}};
    });
    spec.vocabulary.norm.name = "embedding_norm";  // despite its name
    return spec;
  }

  ShortConvolutionSpec convolution;
  std::vector<bool> convolves;  // per layer
};

int adjusted_lfm_width(const ModelConfig& config, int width) {
  if (!config["block_auto_adjust_ff_dim"].flag_or(true)) return width;
  const Json multiplier = config["block_ffn_dim_multiplier"];
  const int two_thirds = 2 * width / 3;
  const double scaled = std::min<double>(multiplier.positive_or(1) * two_thirds, kMaxWidth);
  const int multiple = config["block_multiple_of"].integer_or(256, 1, kMaxWidth);
  const bool rounds = multiplier.present() || !multiplier.stated();
  const auto adjusted = static_cast<int>(round_up(static_cast<int>(scaled), rounds ? multiple : 1));
  if (adjusted == 0 || adjusted % 8 != 0) {
    config["block_multiple_of"].refuse("the MLP's width must come to a multiple of 8");
  }
  return adjusted;
}

}  // namespace

ModelSpec lfm2(const ModelConfig& config) {
  DecoderDefaults defaults = kLfm;
  if (config["block_ff_dim"].present()) defaults.mlp_key = "block_ff_dim";
  const Json attending = config["full_attn_idxs"];
  LfmConfig c(config, defaults, 3, [&](int layer) {
    const auto is_this = [&](const Json& item) { return item.integer(0, kMaxPositions) == layer; };
    const bool attends = !attending.present() || std::ranges::any_of(attending.items(), is_this);
    return attends ? "full_attention" : "conv";
  });
  c.read_lfm2_names(config);
  c.mlp.width = adjusted_lfm_width(config, c.mlp.width);
  return c.model_with([&](int) { return c.mlp; });
}

ModelSpec lfm2_moe(const ModelConfig& config) {
  LfmConfig c(config, kLfm, 3,
              [&](int) -> const char* { config["layer_types"].refuse("it must be stated"); });
  c.read_lfm2_names(config);
  MoeSpec moe = MoeConfig(config, c, "moe_intermediate_size").moe;
  moe.name = "feed_forward";
  moe.experts.names = {.gate = "w1", .up = "w3", .down = "w2", .router_bias = "expert_bias"};
  moe.router_bias = config["use_expert_bias"].flag_or(true);
  moe.router.sigmoid = true;
  moe.router.normalise = config["norm_topk_prob"].flag_or(true);
  moe.router.epsilon = 1e-6F;
  moe.router.scale = static_cast<float>(config["routed_scaling_factor"].positive_or(1));
  const int dense = config["num_dense_layers"].integer_or(2, 0, kMaxPositions);
  return c.model_with([&](int layer) { return layer < dense ? OpSpec(c.mlp) : moe; });
}

ModelSpec lfm3(const ModelConfig& config) {
  LfmConfig c(config,
              {.heads = 16,
               .kv_heads = 4,
               .head_dim = 128,
               .vocab = 128000,
               .max_positions = 128000,
               .epsilon = 1e-5,
               .tied = true,
               .epsilon_key = config["rms_norm_eps"].present() ? "rms_norm_eps" : "norm_eps",
               .rotary = false},
              7, [](int layer) {
                if (layer % 4 == 2) return "full_attention";
                return layer % 4 == 0 && layer > 0 ? "sliding_attention" : "conv";
              });
  if (!config["rope_parameters"].present()) config["rope_parameters"].refuse("it must be stated");
  c.read_attention_bias(config);
  if (config["use_attention_gate"].flag_or(true)) {
    c.attention.gate = {.name = "gate_proj|g_proj", .per_head = true};
  }
  ModelSpec spec = c.model_with([&](int) { return c.mlp; });
  const bool sandwich = config["use_sandwich_norm"].flag_or(true);
  for (LayerSpec& layer : spec.layers) {
    if (auto* attention = std::get_if<AttentionSpec>(&layer[0].op)) {
      const bool slides = attention->shape.visibility.window > 0;
      attention->rope = read_layer_rope(config, {slides ? "sliding_attention" : "full_attention"},
                                        attention->shape.head_dim, c.max_positions, {});
    }
    if (!sandwich) continue;
    layer[0].after = c.norm.named("post_operator_norm");
    layer[1].after = c.norm.named("post_ffn_norm");
  }
  return spec;
}

}  // namespace tokenmill::families
