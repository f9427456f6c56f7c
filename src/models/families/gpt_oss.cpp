// gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU.

#include "models/families/moe_config.h"

namespace tokenmill::families {

ModelSpec gpt_oss(const ModelConfig& config) {
  DecoderConfig c(config, {.kv_heads = 8,
                           .head_dim = 64,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .rope = {.theta = 150000},
                           .window = 128,
                           .rope_scaling = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
                                              "original_max_position_embeddings": 4096})"});
  c.read_windows(config, true, [](int layer) { return layer % 2 == 0; });
  c.read_attention_bias(config, true);
  c.attention.sinks = true;
  if (!c.mlp.activation.is_plain_silu()) config["hidden_act"].refuse("this family has only silu");

  MoeConfig experts(config, c, "intermediate_size");
  MoeSpec& moe = experts.moe;
  moe.router.normalise = moe.router_bias = true;
  moe.router.bias = RouterBias::kLogits;
  moe.experts.activation = {.alpha = static_cast<float>(config["swiglu_alpha"].positive_or(1.702)),
                            .limit = static_cast<float>(config["swiglu_limit"].positive_or(7)),
                            .up_offset = 1};
  moe.experts.names = {.router = "router", .router_bias = "router.bias"};
  moe.experts.stacked = moe.experts.bias = true;
  moe.experts.gate_up_layout = {.transposed = true, .interleaved = true};
  moe.experts.down_layout = {.transposed = true};
  return experts.model(c);
}

}  // namespace tokenmill::families
