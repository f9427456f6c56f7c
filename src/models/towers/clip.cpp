// CLIP and SigLIP, and the models that project them.

#include <cmath>

#include "models/towers/vision_config.h"

namespace tokenmill::towers {
namespace {

// What transformers assumes for keys that a config leaves out.
struct ClipDefaults {
  int hidden = 768;
  int mlp_width = 3072;
  int layers = 12;
  int heads = 12;
  int image_size = 224;
  int patch_size = 16;
  double epsilon = 1e-6;
  const char* activation = "gelu_pytorch_tanh";
};

TowerSpec siglip_tower(const Json& vision, const ClipDefaults& usual) {
  const int hidden = read_tower_width(vision["hidden_size"], usual.hidden);
  const int patch = vision["patch_size"].integer_or(usual.patch_size, 1, kMaxPatchSide);
  const int side = vision["image_size"].integer_or(usual.image_size, patch, kMaxTowerSide) / patch;
  const NormSpec norm = tower_layer_norm(vision["layer_norm_eps"].positive_or(usual.epsilon));
  EncoderAttentionSpec attention =
      read_tower_attention(vision["num_attention_heads"], usual.heads, hidden);
  attention.names.output = "out_proj";
  const MlpSpec mlp{.width = vision["intermediate_size"].integer_or(usual.mlp_width, 8, kMaxWidth),
                    .activation = read_tower_activation(vision["hidden_act"], usual.activation),
                    .bias = true,
                    .names = {"", "fc1", "fc2"}};
  const LayerSpec layer{{norm.named("layer_norm1"), attention}, {norm.named("layer_norm2"), mlp}};
  const int layers = vision["num_hidden_layers"].integer_or(usual.layers, 1, kMaxLayers);
  return {.root =
              "vision_tower|vision_tower.vision_model|model.vision_tower|"
              "model.vision_tower.vision_model",
          .hidden = hidden,
          .patches = {.name = "embeddings.patch_embedding",
                      .shape = {vision["num_channels"].integer_or(3, 1, 16), patch, patch},
                      .side = patch,
                      .bias = true},
          .positions = {PositionTableSpec::kFixed, "embeddings.position_embedding.weight", side},
          .layers_name = "encoder.layers",
          .layers = std::vector(layers, layer),
          .last_norm = norm.named("post_layernorm")};
}

TowerSpec clip_tower(const Json& vision) {
  TowerSpec tower =
      siglip_tower(vision, {.patch_size = 32, .epsilon = 1e-5, .activation = "quick_gelu"});
  tower.patches.bias = false;
  tower.class_token = "embeddings.class_embedding";
  tower.first_norm = tower.last_norm.value().named("pre_layrnorm");
  return tower;
}

void set_merge(TowerSpec& tower, int merge, const Json& key) {
  if (merge < 1 || merge > kMaxMerge || tower.positions.side % merge != 0) {
    key.refuse(text("it does not suit a tower of {} patches a side", tower.positions.side));
  }
  tower.merge = merge;
}

constexpr const char* kLlavaProjector = "multi_modal_projector|model.multi_modal_projector";

}  // namespace

TowerSpec llava(const ModelConfig& config) {
  const Json vision = config["vision_config"];
  const std::string type = vision["model_type"].string_or("clip_vision_model");
  if (type != "clip_vision_model" && type != "siglip_vision_model") {
    vision["model_type"].refuse("only CLIP and SigLIP are supported here");
  }
  TowerSpec tower = type == "clip_vision_model" ? clip_tower(vision) : siglip_tower(vision, {});
  const auto depth = static_cast<int>(tower.layers.size());
  const int chosen = config["vision_feature_layer"].integer_or(-2, -depth - 1, depth);
  const int layers = chosen < 0 ? chosen + depth + 1 : chosen;
  tower.layers.resize(layers);
  tower.last_norm.reset();
  const Json strategy = config["vision_feature_select_strategy"];
  if (strategy.string_or("default") != (tower.class_token.empty() ? "full" : "default")) {
    strategy.refuse("the tokens must be the patches, so use default for CLIP and full for SigLIP");
  }
  tower.projectors = {{.name = kLlavaProjector,
                       .layers = layers,
                       .inner = "linear_1",
                       .inner_width = config["hidden_size"].integer_or(4096, 8, kMaxWidth),
                       .activation = read_tower_activation(config["projector_hidden_act"], "gelu"),
                       .output = "linear_2",
                       .bias = config["multimodal_projector_bias"].flag_or(true)}};
  return tower;
}

TowerSpec idefics3(const ModelConfig& config) {
  TowerSpec tower =
      siglip_tower(config["vision_config"], {.hidden = 1152, .heads = 16, .patch_size = 32});
  tower.root = "model.vision_model";
  set_merge(tower, config["scale_factor"].integer_or(2, 1, kMaxMerge), config["scale_factor"]);
  tower.projectors = {{.name = "model.connector",
                       .layers = static_cast<int>(tower.layers.size()),
                       .output = "modality_projection.proj"}};
  return tower;
}

TowerSpec gemma3(const ModelConfig& config) {
  TowerSpec tower = siglip_tower(config["vision_config"], {});
  const Json tokens = config["mm_tokens_per_image"];
  const auto across = static_cast<int>(std::sqrt(tokens.integer_or(256, 1, kMaxWidth)));
  set_merge(tower, tower.positions.side / across, tokens);
  tower.projectors = {{.name = kLlavaProjector,
                       .layers = static_cast<int>(tower.layers.size()),
                       .pooling_factor = 1 / static_cast<float>(tower.merge * tower.merge),
                       .norm = NormSpec{.name = "mm_soft_emb_norm",
                                        .epsilon = tower.last_norm.value().epsilon,
                                        .one_plus = true},
                       .output = "mm_input_projection_weight",
                       .bare_output = true}};
  return tower;
}

}  // namespace tokenmill::towers
