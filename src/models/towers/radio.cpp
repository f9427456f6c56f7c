// RADIO, as Nemotron projects it.

#include <algorithm>
#include <set>

#include "models/towers/vision_config.h"

namespace tokenmill::towers {
namespace {

struct RadioSize {
  const char* timm_name;
  int hidden;
  int layers;
  int heads;
};
constexpr RadioSize kRadioSizes[] = {{"vit_huge_patch16_224", 1280, 32, 16},
                                     {"vit_large_patch16_224", 1024, 24, 16},
                                     {"vit_base_patch16_224", 768, 12, 12},
                                     {"vit_small_patch16_224", 384, 12, 6}};

// NVIDIA's configs have `args`, the arguments of its training, in place of transformers' keys.
RadioSize read_radio_size(const Json& args) {
  const std::string name = args["model"].string_or(kRadioSizes[0].timm_name);
  const auto* found = std::ranges::find(kRadioSizes, name, &RadioSize::timm_name);
  if (found == std::end(kRadioSizes)) args["model"].refuse("tokenmill does not know this ViT");
  return *found;
}

// Class tokens and registers.
int count_leading_rows(const Json& vision) {
  const Json args = vision["args"];
  int classes = 3;
  int registers = 7;
  if (args.present()) {
    std::set<std::string> teachers;
    for (const Json& teacher : args["teachers"].items()) teachers.insert(teacher["name"].dump());
    const bool one_each = args["cls_token_per_teacher"].flag_or(false) && !teachers.empty();
    classes = one_each ? static_cast<int>(teachers.size()) : 1;
    const int multiple = args["register_multiple"].integer_or(0, 0, 64);
    registers = args["cpe_num_registers"].integer_or(0, 0, 64);
    if (registers == 0 && multiple > 0) registers = multiple - classes % multiple;
  }
  return vision["num_cls_tokens"].integer_or(classes, 1, 64) +
         vision["num_registers"].integer_or(registers, 0, 64);
}

void refuse_other_radios(const ModelConfig& config) {
  const Json vision = config["vision_config"];
  refuse_if_set(vision["use_swiglu_ffn"]);
  refuse_if_set(vision["args"]["model_norm"]);
  for (const char* key : {"vitdet_window_size", "feature_normalizer_config"}) {
    if (vision[key].present()) vision[key].refuse("it is not supported");
  }
  const Json ratio = config["downsample_ratio"];
  if (ratio.positive_or(0.5) != 0.5) ratio.refuse("only 0.5 is supported");
  const Json shuffle = config["ps_version"];
  if (shuffle.string_or("v2") != "v2") shuffle.refuse("only v2 is supported");
}

}  // namespace

// Names are as published, or as transformers holds them.
TowerSpec nemotron_h_omni(const ModelConfig& config) {
  refuse_other_radios(config);
  const Json vision = config["vision_config"];
  const RadioSize usual = read_radio_size(vision["args"]);
  const int hidden = read_tower_width(vision["hidden_size"], usual.hidden);
  const int patch = vision["patch_size"].integer_or(16, 1, kMaxPatchSide);
  const int layers = vision["num_hidden_layers"].integer_or(usual.layers, 1, kMaxLayers);
  const NormSpec norm = tower_layer_norm(vision["layer_norm_eps"].positive_or(1e-6));
  EncoderAttentionSpec attention =
      read_tower_attention(vision["num_attention_heads"], usual.heads, hidden);
  attention.name = "attn|attention";
  attention.names = {"qkv|q_proj", "qkv|k_proj", "qkv|v_proj", "proj|o_proj"};
  attention.qkv_bias = vision["qkv_bias"].flag_or(true);
  const double mlp_width = hidden * vision["mlp_ratio"].positive_or(4);
  if (mlp_width < 8 || mlp_width > kMaxWidth) vision["mlp_ratio"].refuse("it is out of range");
  const MlpSpec mlp{.width = static_cast<int>(mlp_width),
                    .activation = read_tower_activation(vision["hidden_act"], "gelu"),
                    .bias = true,
                    .names = {"", "fc1", "fc2"}};
  const LayerSpec layer{
      {.before = norm.named("norm1"),
       .op = attention,
       .layer_scale = "layer_scale1.lambda1|ls1.gamma"},
      {.before = norm.named("norm2"), .op = mlp, .layer_scale = "layer_scale2.lambda1|ls2.gamma"}};

  ProjectorSpec projector{.layers = layers,
                          .norm = NormSpec{"mlp1.0|multi_modal_projector.layer_norm", 1e-5F},
                          .inner = "mlp1.1|multi_modal_projector.linear_1",
                          .inner_width = read_tower_width(config["projector_hidden_size"], 4096),
                          .activation = {Activation::kSquaredRelu},
                          .output = "mlp1.3|multi_modal_projector.linear_2"};
  if (config["num_nextn_predict_layers"].integer_or(0, 0, kMaxLayers) > 0) {
    projector.patch_norm =
        norm.named("vision_projector.vision_final_layernorm|vision_final_layernorm");
  }
  const std::int64_t channels = vision["num_channels"].integer_or(3, 1, 16);
  const int widest = vision["args"]["cpe_max_size"].integer_or(2048, patch, kMaxTowerSide);
  const std::string generator = "radio_model.model.patch_generator.";
  return {.root = "vision_model",
          .hidden = hidden,
          .merge = 2,
          .patches = {.name = generator + "embedder|embeddings.patch_projection",
                      .shape = {channels * patch * patch},
                      .side = patch},
          .class_token = generator + "cls_token.token|embeddings.cls_register_token",
          .class_rows = count_leading_rows(vision),
          .positions = {PositionTableSpec::kCropped,
                        generator + "pos_embed|embeddings.position_embedding",
                        vision["max_img_size"].integer_or(widest, patch, kMaxTowerSide) / patch},
          .layers_name = "radio_model.model.blocks|encoder.layer",
          .layers = std::vector(layers, layer),
          .optional_scales = vision["layerscale_value"].positive_or(1) == 1,
          .projectors = {projector}};
}

}  // namespace tokenmill::towers
