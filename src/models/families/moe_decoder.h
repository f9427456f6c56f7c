#pragma once

#include <algorithm>

#include "layers/moe/moe.h"
#include "models/families/decoder_config.h"
#include "models/network.h"

// What the families with mixtures of experts share.

namespace tokenmill {

struct MoeDecoderConfig {
  // Reads the number of experts, under any of its names, and how many of them a token takes. Every
  // layer is sparse, and routes by a plain softmax.
  MoeDecoderConfig(const ModelConfig& config, const DecoderConfig& decoder, const char* width_key);

  // Reads `n_group` and `topk_group`, with these defaults.
  void read_groups(const ModelConfig& config, int groups, int kept_groups);
  // Reads the keys that DeepSeek introduced, with these defaults: leading dense layers, shared
  // experts and a scale.
  void read_deepseek_keys(const ModelConfig& config, int dense_layers, int shared, double scale);
  // DeepSeek-V3's rule: sigmoids, with a bias that only steers the choice.
  void read_biased_router(const ModelConfig& config, int groups, int kept_groups);
  // Reads `decoder_sparse_step` and `mlp_only_layers`.
  void read_qwen_layers(const ModelConfig& config);
  void read_gated_shared_expert(const ModelConfig& config);
  void read_mtp(const ModelConfig& config);

  MoeConfig moe;
  const char* module = "mlp";
  bool has_mtp = false;      // as DeepSeek-V3 stores it: one more layer after the last
  std::vector<bool> sparse;  // per layer; the others have a gated MLP
};

// The pages in which this many layers note their routes.
RouteLog declare_route_log(const Scope& scope, int layers, const MoeConfig& moe);

template <class Mixer, class Mlp>
struct DecoderBlock final : Block {
  DecoderBlock(const DecoderConfig& c, const Scope& s, Mixer mixer, Mlp feed_forward)
      : attention_norm(s / "input_layernorm", c.norm),
        attention(std::move(mixer)),
        mlp_norm(s / "post_attention_layernorm", c.norm),
        mlp(std::move(feed_forward)) {}

  void operator()(Step& step, Residual& x) const override {
    x += attention(step, attention_norm(x));
    x += mlp(step, mlp_norm(x));
  }

  RmsNorm attention_norm;
  Mixer attention;
  RmsNorm mlp_norm;
  Mlp mlp;
};

std::unique_ptr<MtpModule> load_deepseek_mtp(const DecoderConfig& c, const Scope& s,
                                             std::unique_ptr<Block> block);

// `make_attention(scope, rotary, layer)` builds one layer's attention.
template <class MakeAttention>
Network moe_network(const DecoderConfig& c, const MoeDecoderConfig& experts, const Scope& root,
                    const MakeAttention& make_attention) {
  const Scope s = root / "model";
  const Rotary rotary(s, c.rope);
  Network network{.vocabulary = {{s / "embed_tokens", s / "norm", root / "lm_head"}, c.vocabulary},
                  .max_positions = c.rope.max_positions};
  const RouteLog log = network.routes = declare_route_log(
      root, static_cast<int>(std::ranges::count(experts.sparse, true)), experts.moe);
  for (int layer = 0, log_layer = 0; layer < c.layers; ++layer) {
    const StagePart part(s, layer, c.layers);
    const Scope block = s / "layers" / layer;
    const auto attention = make_attention(block / "self_attn", rotary, layer);
    const auto add = [&](const auto& mlp) {
      network.blocks.emplace_back(new DecoderBlock(c, block, attention, mlp));
    };
    if (experts.sparse[layer]) {
      add(Moe(block / experts.module, experts.moe, log, log_layer++));
    } else {
      add(GatedMlp(block / "mlp", c.mlp));
    }
  }
  if (experts.has_mtp && root.context().wants_mtp) {
    const StagePart part(s, s.context().placement.is_last());
    const Scope extra = s / "layers" / c.layers;
    const auto attention = make_attention(extra / "self_attn", rotary, c.layers - 1);
    const Moe mlp(extra / experts.module, experts.moe, {}, 0);
    network.mtp = load_deepseek_mtp(
        c, extra, std::unique_ptr<Block>(new DecoderBlock(c, extra, attention, mlp)));
  }
  return network;
}

// With grouped-query attention.
Network moe_network(const DecoderConfig& c, const MoeDecoderConfig& experts, const Scope& root);

}  // namespace tokenmill
