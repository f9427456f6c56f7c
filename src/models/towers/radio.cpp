// RADIO, as Nemotron projects it.

#include "models/towers/vision_config.h"

namespace tokenmill::towers {

// Names are as published, or as transformers holds them.
TowerSpec nemotron_h_omni(const ModelConfig& config) {
  const Json vision = config["vision_config"];
  refuse_if_set(vision["use_swiglu_ffn"]);
  if (vision["layerscale_value"].positive_or(1) != 1) {
    vision["layerscale_value"].refuse("only 1 is supported");
  }
  const Json ratio = config["downsample_ratio"];
  if (ratio.positive_or(0.5) != 0.5) ratio.refuse("only 0.5 is supported");

  const int hidden = read_tower_width(vision["hidden_size"], 1280);
  const int patch = vision["patch_size"].integer_or(16, 1, kMaxPatchSide);
  const int layers = vision["num_hidden_layers"].integer_or(32, 1, kMaxLayers);
  const NormSpec norm = tower_layer_norm(vision["layer_norm_eps"].positive_or(1e-6));
  EncoderAttentionSpec attention = read_tower_attention(vision["num_attention_heads"], 16, hidden);
  attention.name = "attn|attention";
  attention.names = {"qkv|q_proj", "qkv|k_proj", "qkv|v_proj", "proj|o_proj"};
  attention.qkv_bias = vision["qkv_bias"].flag_or(true);
  const double mlp_width = hidden * vision["mlp_ratio"].positive_or(4);
  if (mlp_width < 8 || mlp_width > kMaxWidth) vision["mlp_ratio"].refuse("it is out of range");
  const MlpSpec mlp{.width = static_cast<int>(mlp_width),
                    .activation = read_tower_activation(vision["hidden_act"], "gelu"),
                    .bias = true,
                    .names = {"", "fc1", "fc2"}};
  const LayerSpec layer{{norm.named("norm1"), attention}, {norm.named("norm2"), mlp}};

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
  const int leading = vision["num_cls_tokens"].integer_or(3, 1, 64) +  //
                      vision["num_registers"].integer_or(7, 0, 64);
  const std::string generator = "radio_model.model.patch_generator.";
  return {.root = "vision_model",
          .hidden = hidden,
          .merge = 2,
          .patches = {.name = generator + "embedder|embeddings.patch_projection",
                      .shape = {channels * patch * patch}},
          .class_token = generator + "cls_token.token|embeddings.cls_register_token",
          .class_rows = leading,
          .positions = {PositionTableSpec::kCropped,
                        generator + "pos_embed|embeddings.position_embedding",
                        vision["max_img_size"].integer_or(2048, patch, kMaxTowerSide) / patch},
          .layers_name = "radio_model.model.blocks|encoder.layer",
          .layers = std::vector(layers, layer),
          .unit_scales = {"layer_scale1.lambda1", "layer_scale2.lambda1", "ls1.gamma", "ls2.gamma"},
          .projectors = {projector}};
}

}  // namespace tokenmill::towers
