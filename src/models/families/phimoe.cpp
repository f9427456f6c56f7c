// Phi-3.5-MoE: Mixtral with LayerNorm, biases and the SparseMixer router.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

// Any scaled RoPE has its attention factor stated twice. The length chooses, as in LongRoPE.
void read_phimoe_mscale(DecoderConfig& c, const ModelConfig& config) {
  const Json scaling = config["rope_scaling"];
  if (scaling["rope_type"].string_or(scaling["type"].string_or("default")) == "default") return;
  const std::int64_t original =
      scaling["original_max_position_embeddings"].integer(1, kMaxPositions);
  RopeSpec& rope = c.attention.rope;
  rope.factor = static_cast<float>(scaling["short_mscale"].positive());
  rope.when_long = {static_cast<int>(original),
                    rope.when_long ? rope.when_long->frequencies : rope.frequencies,
                    static_cast<float>(scaling["long_mscale"].positive())};
}

}  // namespace

ModelSpec phimoe(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 8,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .rope = {.theta = 1e6, .reads_mscales = true}});
  read_phimoe_mscale(c, config);
  c.use_layer_norm();
  c.read_attention_bias(config);
  c.read_windows(config, config["sliding_window"].present());
  MoeConfig experts(config, c, "intermediate_size");
  MoeSpec& moe = experts.moe;
  if (moe.router.choices != 2) config["num_experts_per_tok"].refuse("SparseMixer takes two");
  moe.name = "block_sparse_moe|mlp";  // as published, and as transformers 5 saves it
  moe.experts.names = {.gate = "w1", .up = "w3", .down = "w2", .router = "gate|router"};
  moe.router.sparse_mixer = true;
  const Json jitter = config["router_jitter_noise"];
  moe.router.jitter = static_cast<float>(jitter.present() ? jitter.bound() : 0.01);
  ModelSpec spec = experts.model(c);
  spec.vocabulary.head_bias = config["lm_head_bias"].flag_or(false);
  return spec;
}

}  // namespace tokenmill::families
