#include <cmath>

#include "models/towers/vision_config.h"

namespace tokenmill::towers {

TowerSpec gemma4(const ModelConfig& config) {
  constexpr int kMostSoftTokens = 1120;  // that its processor makes
  const Json vision = config["vision_config"];
  const int hidden = read_tower_width(vision["hidden_size"], 768);
  const int patch = vision["patch_size"].integer_or(16, 1, kMaxPatchSide);
  const int merge = vision["pooling_kernel_size"].integer_or(3, 1, kMaxMerge);
  const int layers = vision["num_hidden_layers"].integer_or(16, 1, kMaxLayers);
  const NormSpec norm{.epsilon = static_cast<float>(vision["rms_norm_eps"].positive_or(1e-6))};
  const EncoderAttentionSpec attention{
      .name = "self_attn",
      .heads = vision["num_attention_heads"].integer_or(12, 1, kMaxHeads),
      .kv_heads = vision["num_key_value_heads"].integer_or(12, 1, kMaxHeads),
      .head_dim = read_tower_width(vision["head_dim"], 64),
      .softmax_scale = 1,
      .names = {"q_proj.linear", "k_proj.linear", "v_proj.linear", "o_proj.linear"},
      .head_norm_epsilon = norm.epsilon};
  const MlpSpec mlp{
      .width = read_tower_width(vision["intermediate_size"], 3072),
      .activation = read_tower_activation(vision["hidden_activation"], "gelu_pytorch_tanh"),
      .names = {"gate_proj.linear", "up_proj.linear", "down_proj.linear"}};
  const LayerSpec layer{
      {norm.named("input_layernorm"), attention, norm.named("post_attention_layernorm")},
      {norm.named("pre_feedforward_layernorm"), mlp, norm.named("post_feedforward_layernorm")}};
  const int side = vision["position_embedding_size"].integer_or(10240, merge, kMaxTowerSide);
  const bool standardises = vision["standardize"].flag_or(false);
  return {
      .root = "model.vision_tower",
      .hidden = hidden,
      .merge = merge,
      .max_tokens = std::min(kMostSoftTokens, side / merge),  // so no side outgrows its table
      .patches = {.name = "patch_embedder.input_proj",
                  .shape = {std::int64_t{3} * patch * patch},
                  .side = patch,
                  .channels_last = true},
      .positions = {PositionTableSpec::kPerAxis, "patch_embedder.position_embedding_table", side},
      .rope = {read_grid_frequencies(vision, attention.head_dim, 100), /*split=*/true},
      .layers_name = "encoder.layers",
      .layers = std::vector(layers, layer),
      .clamped_linears = vision["use_clipped_linears"].flag_or(false),
      .projectors = {{.name = "model.embed_vision",
                      .layers = layers,
                      .pooling_factor = static_cast<float>(std::sqrt(hidden) / (merge * merge)),
                      .shift = standardises ? "std_bias" : "",
                      .scale = standardises ? "std_scale" : "",
                      .norm = NormSpec{.epsilon = norm.epsilon, .weightless = true},
                      .output = "embedding_projection"}}};
}

}  // namespace tokenmill::towers
