// Qwen's towers, which take an image of any size.

#include <cmath>

#include "models/towers/vision_config.h"

namespace tokenmill::towers {
namespace {

constexpr double kQwenTowerEpsilon = 1e-6;

// What all generations share. The projector's layers are those of the first two.
TowerSpec qwen_tower(const Json& vision, int hidden, int usual_depth, int usual_patch,
                     const NormSpec& norm, const MlpSpec& mlp) {
  const int patch = vision["patch_size"].integer_or(usual_patch, 1, kMaxPatchSide);
  const int pictures = vision["temporal_patch_size"].integer_or(2, 1, 16);
  const int merge = vision["spatial_merge_size"].integer_or(2, 1, kMaxMerge);
  const int depth = vision["depth"].integer_or(usual_depth, 1, kMaxLayers);
  EncoderAttentionSpec attention = read_tower_attention(vision["num_heads"], 16, hidden);
  attention.name = "attn";
  attention.names = {"qkv", "qkv", "qkv", "proj"};
  const LayerSpec layer{{norm.named("norm1"), attention}, {norm.named("norm2"), mlp}};
  return {.root = "visual|model.visual",
          .hidden = hidden,
          .merge = merge,
          .patches = {.name = "patch_embed.proj",
                      .shape = {vision["in_channels"].integer_or(3, 1, 16), pictures, patch, patch},
                      .side = patch,
                      .depth = pictures,
                      .in_squares = true},
          .rope = {read_grid_frequencies(vision, attention.head_dim, 1e4)},
          .layers_name = "blocks",
          .layers = std::vector(depth, layer),
          .projectors = {{.name = "visual.merger|model.visual.merger",
                          .layers = depth,
                          .patch_norm = norm.named("ln_q"),
                          .inner = "mlp.0",
                          .inner_width = hidden * merge * merge,
                          .activation = {Activation::kGelu},
                          .output = "mlp.2",
                          .bias = true}}};
}

std::vector<int> read_block_indexes(const Json& list, std::vector<int> usual) {
  if (!list.present()) return usual;
  usual.clear();
  for (const Json& item : list.items()) usual.push_back(item.integer_or(0, 0, kMaxLayers));
  return usual;
}

}  // namespace

TowerSpec qwen2_vl(const ModelConfig& config) {
  const Json vision = config["vision_config"];
  const int hidden = read_tower_width(vision["embed_dim"], 1280);
  const MlpSpec mlp{.width = hidden * vision["mlp_ratio"].integer_or(4, 1, 16),
                    .activation = read_tower_activation(vision["hidden_act"], "quick_gelu"),
                    .bias = true,
                    .names = {"", "fc1", "fc2"}};
  return qwen_tower(vision, hidden, 32, 14, tower_layer_norm(kQwenTowerEpsilon), mlp);
}

TowerSpec qwen2_5_vl(const ModelConfig& config) {
  const Json vision = config["vision_config"];
  const MlpSpec mlp{.width = vision["intermediate_size"].integer_or(3420, 8, kMaxWidth),
                    .activation = read_tower_activation(vision["hidden_act"], "silu"),
                    .bias = true};
  TowerSpec tower = qwen_tower(vision, read_tower_width(vision["hidden_size"], 3584), 32, 14,
                               {.epsilon = static_cast<float>(kQwenTowerEpsilon)}, mlp);
  const int token_pixels = tower.merge * static_cast<int>(tower.patches.shape.back());
  tower.window =
      std::max(vision["window_size"].integer_or(112, token_pixels, kMaxWidth) / token_pixels, 1);
  tower.windowed.assign(tower.layers.size(), true);
  for (const int full : read_block_indexes(vision["fullatt_block_indexes"], {7, 15, 23, 31})) {
    if (full < std::ssize(tower.layers)) tower.windowed[full] = false;
  }
  return tower;
}

TowerSpec qwen3_5(const ModelConfig& config) {
  const Json vision = config["vision_config"];
  const NormSpec norm = tower_layer_norm(kQwenTowerEpsilon).named("norm");
  const MlpSpec mlp{.width = vision["intermediate_size"].integer_or(4304, 8, kMaxWidth),
                    .activation = read_tower_activation(vision["hidden_act"], "gelu_pytorch_tanh"),
                    .bias = true,
                    .names = {"", "linear_fc1", "linear_fc2"}};
  TowerSpec tower =
      qwen_tower(vision, read_tower_width(vision["hidden_size"], 1152), 27, 16, norm, mlp);
  tower.patches.bias = true;
  const int positions = vision["num_position_embeddings"].integer_or(2304, 1, kMaxWidth);
  tower.positions = {PositionTableSpec::kStretched, "pos_embed.weight",
                     static_cast<int>(std::sqrt(positions))};
  ProjectorSpec& merger = tower.projectors.front();
  merger.patch_norm = norm;
  merger.inner = "linear_fc1";
  merger.output = "linear_fc2";
  return tower;
}

// DeepStack's projectors norm a token, and the main one each of its patches.
TowerSpec qwen3_vl(const ModelConfig& config) {
  TowerSpec tower = qwen3_5(config);
  ProjectorSpec deep = tower.projectors.front();
  std::swap(deep.norm, deep.patch_norm);
  const std::vector<int> taken =
      read_block_indexes(config["vision_config"]["deepstack_visual_indexes"], {8, 16, 24});
  for (int layer = 0; layer < std::ssize(tower.layers); ++layer) {
    const auto found = std::ranges::find(taken, layer);
    if (found == taken.end()) continue;
    deep.name = text("visual.deepstack_merger_list.{0}|model.visual.deepstack_merger_list.{0}",
                     found - taken.begin());
    deep.layers = layer + 1;
    tower.projectors.push_back(deep);
  }
  return tower;
}

}  // namespace tokenmill::towers
