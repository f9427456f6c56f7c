// ERNIE 4.5 with experts: softmax scores, and a bias that only steers the choice.

#include "models/families/moe_config.h"

namespace tokenmill::families {
namespace {

MoeConfig ernie_experts(const ModelConfig& config, const DecoderConfig& c) {
  MoeConfig experts(c, {.width = config["moe_intermediate_size"],
                        .count = config[spelling_of(config, "num_experts|moe_num_experts")],
                        .choices = config[spelling_of(config, "num_experts_per_tok|moe_k")]});
  const int period = config["moe_layer_interval"].integer_or(1, 1, kMaxPositions);
  const int first = config["moe_layer_start_index"].integer_or(1, 0, kMaxPositions);
  const int last = config["moe_layer_end_index"].integer_or(-1, -1, kMaxPositions);
  for (int layer = 0; layer < c.layers; ++layer) {
    experts.has_experts[layer] =
        (layer + 1) % period == 0 && layer >= first && (layer <= last || last == -1);
  }
  MoeSpec& moe = experts.moe;
  experts.read_shared_experts(config, "moe_num_shared_experts", 2);
  if (moe.shared) moe.shared->bias = c.mlp.bias;
  moe.router.normalise = moe.router_bias = true;
  moe.experts.names.router_bias =
      "moe_statics.e_score_correction_bias|gate.moe_statics.e_score_correction_bias";
  // It is the least divisor. Adding it to the divisor is the same only while it is negligible.
  const double least = config["moe_norm_min"].positive_or(1e-12);
  if (least > 1e-8) config["moe_norm_min"].refuse("at most 1e-8 is supported");
  moe.router.epsilon = static_cast<float>(least);
  return experts;
}

}  // namespace

ModelSpec ernie4_5_moe(const ModelConfig& config) {
  allow_only(config, {{"moe_use_aux_free", "true"}, {"moe_gate_act", R"("softmax")"}});
  DecoderConfig c(config, {.kv_heads = 4,
                           .max_positions = 131072,
                           .epsilon = 1e-5,
                           .tied = true,
                           .rope = {.theta = 5e5, .interleaved = true}});
  c.read_windows(config, false);
  c.set_biases(config["use_bias"].flag_or(false));
  const MoeConfig experts = ernie_experts(config, c);
  ModelSpec spec = experts.model(c);
  spec.vocabulary.head_bias = c.mlp.bias;
  read_mtp(spec, config, "num_nextn_predict_layers", 0, [&] {
    refuse_if_set(config["use_bias"], "MTP is supported only without it");
    return MtpSpec{.token_norm = c.norm.named("model.mtp_emb_norm.0"),
                   .state_norm = c.norm.named("model.mtp_hidden_norm.0"),
                   .projection = "model.mtp_linear_proj.0",
                   .layer_name = "model.mtp_block.0",
                   .layer = spec.layers.front(),
                   .output_norm = c.norm.named("model.norm")};
  });
  return spec;
}

}  // namespace tokenmill::families
