// Granite 3's models with experts, and with or without a shared one.

#include "models/families/granite_config.h"
#include "models/families/moe_config.h"

namespace tokenmill {

MoeSpec read_granite_experts(const ModelConfig& config, const DecoderConfig& c) {
  MoeSpec moe = MoeConfig(config, c, "intermediate_size").moe;
  moe.router.normalise = true;
  moe.name = "";  // its two parts lie directly under the layer
  // As published, and as transformers 5 saves them.
  moe.experts.names = {
      .router = "block_sparse_moe.router.layer|block_sparse_moe.router",
      .experts = "block_sparse_moe.experts",
      .stacked_gate_up =
          "block_sparse_moe.input_linear.weight|block_sparse_moe.experts.gate_up_proj",
      .stacked_down = "block_sparse_moe.output_linear.weight|block_sparse_moe.experts.down_proj"};
  moe.experts.stacked = true;
  if (config["shared_intermediate_size"].integer_or(0, 0, kMaxWidth) > 0) {
    moe.shared = {.name = "shared_mlp",
                  .width = read_gemm_width(config, "shared_intermediate_size"),
                  .activation = c.mlp.activation,
                  .names = {"input_linear", "input_linear", "output_linear"}};
  }
  return moe;
}

namespace families {

ModelSpec granitemoe(const ModelConfig& config) {
  DecoderConfig c(config, {.max_positions = 2048});
  read_granite_attention(c, config);
  LayerSpec layer = c.layer(c.attention, read_granite_experts(config, c));
  return with_granite_multipliers(c.model([&](int) { return layer; }), config);
}

ModelSpec granitemoe_swa(const ModelConfig& config) {
  const DecoderConfig c = granite_swa_config(config, {.max_positions = 2048});
  const MoeSpec moe = read_granite_experts(config, c);
  const auto layer = [&](int i) { return c.layer(granite_swa_attention(config, c, i), moe); };
  return with_granite_multipliers(c.model(layer), config);
}

}  // namespace families
}  // namespace tokenmill
